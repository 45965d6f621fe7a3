"""Tests that are inputs and their outputs, as in APPS, TACO and LiveCodeBench. All judging is done here."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_MAX_TESTS = 1000
_WHOLE = re.compile(r"[-+]?\d+", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)


@dataclass(frozen=True)
class Example:
    """One test. It has a text for standard input, or else a function's arguments."""

    accepted: list[Any]
    """The words of each line that must be printed, or what the function must return, in each form."""
    standard_input: str = ""
    arguments: list[Any] | None = None


@dataclass(frozen=True)
class Examples:
    each: list[Example]
    function: str | None

    def is_right(self, example: Example, answer: Any, tolerance: float) -> bool:
        same = _same_value if self.function else _same_output
        return any(same(right, answer, tolerance) for right in example.accepted)


def read_examples(reference: dict[str, Any], output_bytes: int) -> Examples:
    """Raises ValueError, also for tests that an idle program would pass, or that no program could."""
    given = {key: value for key, value in reference.items() if value is not None}
    if unknown := sorted(given.keys() - {"inputs", "outputs", "fn_name"}):
        raise ValueError(f"it has the unknown key {unknown[0]!r:.60}")
    inputs, outputs, function = given.get("inputs"), given.get("outputs"), given.get("fn_name") or None
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise ValueError("inputs and outputs must be lists of one length")
    if not 0 < len(inputs) <= _MAX_TESTS:
        raise ValueError(f"it must have 1 to {_MAX_TESTS} tests, and has {len(inputs)}")
    if function is not None and not (isinstance(function, str) and function.isidentifier()):
        raise ValueError("fn_name must be a function's name")
    if max(len(each if isinstance(each, str) else json.dumps(each)) for each in outputs) > output_bytes:
        raise ValueError(f"an output is longer than max_output_bytes, which is {output_bytes}")
    examples = _calls(inputs, outputs) if function else [*map(_program_run, inputs, outputs)]
    if all((None if function else []) in example.accepted for example in examples):
        raise ValueError("every output is empty, so a solution that does nothing would pass")
    return Examples(examples, function)


def words_by_line(printed: str) -> list[list[str]]:
    return [words for line in printed.split("\n") if (words := line.split())]


def _program_run(given: Any, output: Any) -> Example:
    text = _text(given).replace("\r\n", "\n")
    return Example([words_by_line(_text(output))], text if text.endswith("\n") else f"{text}\n")


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise ValueError("without fn_name, each input and output must be a text or a list of lines")
    return "\n".join(map(str, lines))


def _calls(inputs: list[Any], outputs: list[Any]) -> list[Example]:
    """Reads APPS's lists of arguments, or LiveCodeBench's texts with a line of JSON for each argument."""
    if all(isinstance(each, str) for each in inputs):
        try:
            inputs = [[json.loads(line) for line in each.split("\n") if line.strip()] for each in inputs]
            outputs = [json.loads(each) if isinstance(each, str) else each for each in outputs]
        except ValueError as error:
            raise ValueError(
                f"with fn_name, texts must be JSON, one line for each argument ({error})"
            ) from None
    if not all(isinstance(each, list) for each in inputs):
        raise ValueError("with fn_name, the inputs must all be lists of arguments, or all be texts")
    # Many of APPS's problems wrap each result in a list, and nothing says which do.
    may_be_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)
    return [
        Example([output, *(output if may_be_wrapped else [])], arguments=arguments)
        for arguments, output in zip(inputs, outputs, strict=True)
    ]


def _same_output(right: list[list[str]], printed: list[list[str]], tolerance: float) -> bool:
    return [*map(len, right)] == [*map(len, printed)] and all(
        _same_word(wanted, word, tolerance)
        for lines in zip(right, printed, strict=True)
        for wanted, word in zip(*lines, strict=True)
    )


def _same_word(right: str, word: str, tolerance: float) -> bool:
    if right == word or not (_NUMBER.fullmatch(right) and _NUMBER.fullmatch(word)):
        return right == word
    if _WHOLE.fullmatch(right):  # `2.0` is 2, but `011` may be a string of bits.
        return not _WHOLE.fullmatch(word) and Decimal(right) == Decimal(word)
    return _is_close(float(right), float(word), tolerance)


def _same_value(right: Any, value: Any, tolerance: float) -> bool:
    if isinstance(right, list) and isinstance(value, list):
        return len(right) == len(value) and all(
            _same_value(a, b, tolerance) for a, b in zip(right, value, strict=True)
        )
    if isinstance(right, dict) and isinstance(value, dict):
        return right.keys() == value.keys() and all(
            _same_value(right[key], value[key], tolerance) for key in right
        )
    is_inexact = type(right) is float and type(value) in (int, float) and abs(value) < 1e308
    return bool(right == value) or (is_inexact and _is_close(right, value, tolerance))


def _is_close(right: float, value: float, tolerance: float) -> bool:
    return math.isfinite(right) and math.isclose(right, value, rel_tol=tolerance, abs_tol=tolerance)

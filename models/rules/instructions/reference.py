"""Reads IFEval's `instruction_id_list` and `kwargs`, also as the Hub and Parquet files store them."""

from dataclasses import dataclass
from inspect import signature
from typing import Any

from rewardserve.models.core.records import Must
from rewardserve.models.rules.instructions.checks import CHECKS
from rewardserve.models.rules.instructions.language import known_languages

_MAX_INSTRUCTIONS = 100
_MAX_WORDS = 1000


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


_BY_TYPE: dict[Any, Must] = {
    int: Must("a whole number of at least 0", lambda value: type(value) is int and value >= 0),
    str: Must("some text", _is_text),
    list[str]: Must(
        f"a list of 1 to {_MAX_WORDS} texts",
        lambda value: isinstance(value, list) and 0 < len(value) <= _MAX_WORDS and all(map(_is_text, value)),
    ),
}
_RELATION = Must("'less than' or 'at least'", lambda value: value in ("less than", "at least"))
_BY_NAME = {
    **dict.fromkeys(("relation", "let_relation", "capital_relation"), _RELATION),
    "letter": Must("one character", lambda value: _is_text(value) and len(value) == 1),
    "language": Must(
        "the ISO 639-1 code of a language that can be detected",
        lambda value: _is_text(value) and value in known_languages(),
    ),
}


@dataclass(frozen=True)
class Instruction:
    id: str
    arguments: dict[str, Any]

    def is_followed(self, text: str) -> bool:
        return CHECKS[self.id](text, **self.arguments)


def read_instructions(reference: Any) -> list[Instruction]:
    """Raises ValueError, also for a missing argument, where IFEval's checker would draw one at random."""
    ids = reference.get("instruction_id_list") if isinstance(reference, dict) else None
    if not (isinstance(ids, list) and 0 < len(ids) <= _MAX_INSTRUCTIONS):
        raise ValueError(f"instruction_id_list must be a list of 1 to {_MAX_INSTRUCTIONS} ids")
    kwargs = reference.get("kwargs") or [None] * len(ids)
    if not (isinstance(kwargs, list) and len(kwargs) == len(ids)):
        raise ValueError(f"kwargs must be a list with one object for each of the {len(ids)} ids")
    return [_instruction(*each) for each in zip(ids, kwargs, strict=True)]


def _instruction(name: Any, given: Any) -> Instruction:
    if not (isinstance(name, str) and name in CHECKS):
        raise ValueError(f"{name!r:.60} is not one of IFEval's {len(CHECKS)} instruction ids")
    if not isinstance(given, dict | None):
        raise ValueError(f"the kwargs of {name} must be an object")
    arguments = {key: _whole(value) for key, value in (given or {}).items() if value is not None}
    _, *parameters = signature(CHECKS[name]).parameters.values()
    for each in parameters:
        must = _BY_NAME.get(each.name) or _BY_TYPE[each.annotation]
        if not must.holds(value := arguments.get(each.name)):
            raise ValueError(f"{name} needs {each.name} to be {must.be}, not {value!r:.60}")
    if unknown := sorted(arguments.keys() - {each.name for each in parameters}):
        raise ValueError(f"{name} takes no {unknown[0]:.60}")
    if "nth_paragraph" in arguments and not 0 < arguments["nth_paragraph"] <= arguments["num_paragraphs"]:
        raise ValueError(f"{name} needs nth_paragraph to be from 1 to num_paragraphs")
    return Instruction(name, arguments)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value

"""Reads out of a judge's reply which criteria it found to be met."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

VERSION = 1
"""This is in a rubric model's fingerprint. Raise it when any reply is read differently."""

_MET_KEYS = ("criteria_met", "criterion_met", "met")
_NUMBER_KEYS = ("number", "criterion_number", "index", "id", "criterion_id", "criterion")
_WORDS = {"true": True, "false": False}
_JSON_START = re.compile(r"[{\[]")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')
_VERDICT_LINE = re.compile(
    r"(?:(?:criterion)?(?P<number>[0-9]{1,4}))?(?:criteri(?:a|on)met|met|(?:final)?(?:verdict|answer))?"
    r"(?P<word>true|false)"
)
"""Matches a `_skeleton`, such as that of `2. **True**` or of `"criteria_met": false`."""


class _Verdict(NamedTuple):
    number: int | None
    """The criterion's place in the question, from 1, if the judge gave it."""
    met: bool


def read_checklist(conclusion: str, count: int, responses: str) -> list[bool]:
    """Returns a verdict for each of `count` criteria, from JSON or from lines that say true or false.

    Raises ValueError unless the reply can mean only one thing, and is no quotation of the `responses`.
    """
    conclusion = _ESCAPE.sub(lambda found: found[0] if found[1] else "\\\\", conclusion)  # LaTeX, in JSON.
    passages = [(text, verdicts) for text, value in _passages(conclusion) if (verdicts := _verdicts(value))]
    if not passages:
        raise ValueError("the judge wrote no true or false, as JSON or on a line of its own")
    if _may_be_quoted([text for text, _ in passages], conclusion, responses):
        raise ValueError("the response itself has such a verdict, which may be quoted")
    if _is_in_passing([text for text, _ in passages], conclusion):
        raise ValueError("the judge wrote true or false only within its explanation")
    return _in_order([verdict for _, verdicts in passages for verdict in verdicts], count)


def _passages(text: str) -> Iterator[tuple[str, Any]]:
    """Yields each outermost JSON value, and each line of verdict between them, as text and as a value."""
    decoder, unread, position = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats), 0, 0
    while start := _JSON_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (json.JSONDecodeError, RecursionError):
            position = start.end()
            continue
        if _verdicts(value) or isinstance(value, dict):  # A number in brackets is a part of its line.
            yield from _lines(text[unread : start.start()])
            yield text[start.start() : position], value
            unread = position
    yield from _lines(text[unread:])


def _lines(text: str) -> Iterator[tuple[str, Any]]:
    for line in text.splitlines():
        if not line.lstrip().startswith(">") and (found := _VERDICT_LINE.fullmatch(_skeleton(line))):
            yield line, {"number": found["number"], "met": found["word"]}


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(decoded := dict(items)) < len(items):
        raise ValueError("the judge's JSON repeats a key")
    return decoded


def _verdicts(value: Any, number: int | None = None) -> list[_Verdict]:
    if isinstance(value, bool | str):
        met = _WORDS.get(str(value).lower())
        return [] if met is None else [_Verdict(number, met)]
    if isinstance(value, list):
        return [verdict for each in value for verdict in _verdicts(each, number)]
    if not isinstance(value, Mapping):
        return []
    if keys := [key for key in _MET_KEYS if key in value]:
        numbers = (_number(value.get(key)) for key in _NUMBER_KEYS)
        number = next((each for each in numbers if each is not None), number)
        return [verdict for key in keys for verdict in _verdicts(value[key], number)]
    return [
        verdict
        for key, each in value.items()
        if _number(key) is not None or (isinstance(each, list) and len(value) == 1) or key == "criteria"
        for verdict in _verdicts(each, _number(key))
    ]


def _number(value: object) -> int | None:
    found = re.fullmatch(r"(?:criterion[ _]?|#)?([0-9]{1,4})[.)]?", str(value), re.IGNORECASE)
    return int(found[1]) if found else None


def _in_order(verdicts: list[_Verdict], count: int) -> list[bool]:
    if count == 1:
        verdicts = [verdict._replace(number=1) for verdict in verdicts]
    if all(verdict.number is None for verdict in verdicts):
        if len(verdicts) != count:
            raise ValueError(f"the judge gave {len(verdicts)} verdicts for {count} criteria")
        return [verdict.met for verdict in verdicts]
    by_number = dict(verdicts)
    if len(by_number) < len(set(verdicts)):
        raise ValueError("the judge wrote verdicts that disagree")
    if by_number.keys() != set(range(1, count + 1)):
        raise ValueError(f"the judge's verdicts are not numbered from 1 to {count}")
    return [by_number[number] for number in range(1, count + 1)]


def _is_in_passing(passages: list[str], conclusion: str) -> bool:
    """Tells whether the verdicts are bare words amid other text, as a program's output would be."""
    reply, verdicts = _skeleton(conclusion).removeprefix("json"), _skeleton("".join(passages))
    is_bare = re.fullmatch("(true|false)+", verdicts) is not None
    return is_bare and not (reply.startswith(verdicts) or reply.endswith(verdicts))


def _may_be_quoted(passages: list[str], conclusion: str, responses: str) -> bool:
    """Tells whether verdicts could be the response's own. A reply of one word never counts as a quotation."""
    said, reply, verdicts = _skeleton(responses), _skeleton(conclusion), [*map(_skeleton, passages)]
    if reply in _WORDS:
        return False
    is_whole_reply = reply.removeprefix("json") == "".join(verdicts)
    if not is_whole_reply and re.search("criteri(a|on)met(true|false)", said):
        return True
    lines = set(map(_skeleton, responses.splitlines()))
    return any(
        verdict in (lines if verdict in _WORDS and "[" not in passage else said)
        for passage, verdict in zip(passages, verdicts, strict=True)
    )


def _skeleton(text: str) -> str:
    """Keeps only the letters and digits, in lower case, since a judge may quote in a style of its own."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text)).lower()

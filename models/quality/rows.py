"""Reads pairs to score from a JSON Lines file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rewardserve.models.errors import ItemError, RewardError
from rewardserve.models.pairs import Pair

_RESPONSE_FORMS = (["response"], ["responses"], ["chosen", "rejected"])
_FORMS_IN_WORDS = "prompt with response, responses, steps, or chosen and rejected; or messages"
_SHARED_FIELDS = ("tools", "reference", "principle", "context", "task", "finished")


class DataError(RewardError):
    """A file of rows cannot be used. The message names the file and the line."""


@dataclass(frozen=True)
class Example:
    pair: dict[str, Any]
    group: str
    """Equal for rival responses to one prompt, whether or not they stood in one row."""
    where: str


def read_examples(path: Path, max_rows: int | None = None) -> list[Example]:
    rows = islice(_rows(path), max_rows)
    if examples := [example for where, row in rows for example in examples_of(row, where)]:
        return examples
    raise DataError(f"{path} has no rows")


def examples_of(row: Any, where: str) -> list[Example]:
    if not isinstance(row, dict):
        raise DataError(f"{where}: a row must be one JSON object on one line, not {type(row).__name__}")
    given = {name: value for name, value in row.items() if value is not None}
    shared = {name: given[name] for name in _SHARED_FIELDS if name in given}
    if not isinstance(shared.get("context", ""), str):  # Some data sets keep their conversations there.
        del shared["context"]
    if "steps" in given and not any(name in given for form in _RESPONSE_FORMS for name in form):
        return [
            _example(
                {"prompt": given.get("prompt", given.get("messages")), "steps": given["steps"], **shared},
                where,
            )
        ]
    responses = _responses(given, where)
    if not responses:
        return [_example({"messages": given["messages"], **shared}, where)]
    return [
        _example({**_pair(given, response, where), **shared}, f"{where}, {name}")
        for name, response in responses.items()
    ]


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    where = f"{path}, line {number}"
                    yield where, _parse(line, where)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None


def _parse(line: bytes, where: str) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise DataError(f"{where} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg}, at character {error.pos + 1}"
        raise DataError(f"{where} is not JSON ({problem}); each line must be one whole JSON object") from None


def _responses(row: dict[str, Any], where: str) -> dict[str, Any]:
    """By the field that each came from. Empty for a row that is one whole conversation."""
    names = [name for form in _RESPONSE_FORMS for name in form if name in row]
    if not names and "messages" in row:
        return {}
    if names not in _RESPONSE_FORMS:
        raise DataError(
            f"{where}: a row needs {_FORMS_IN_WORDS}. This one has {', '.join(row) or 'no fields'}"
        )
    if names != ["responses"]:
        return {name: row[name] for name in names}
    if not isinstance(row["responses"], list) or not row["responses"]:
        raise DataError(f"{where}: responses must be a list that is not empty")
    return {f"responses[{index}]": response for index, response in enumerate(row["responses"])}


def _pair(row: dict[str, Any], response: Any, where: str) -> dict[str, Any]:
    if _is_whole_conversation(response):
        return {"messages": response}
    if "prompt" in row and "messages" in row:
        raise DataError(f"{where} has both prompt and messages; keep the one that the responses answer")
    return {"prompt": row.get("prompt", row.get("messages")), "response": response}


def _is_whole_conversation(response: Any) -> bool:
    """Many preference sets repeat the prompt's turns in chosen and rejected."""
    first = response[0] if isinstance(response, list) and response else None
    return isinstance(first, dict) and first.get("role") in ("system", "developer", "user")


def _example(pair: dict[str, Any], where: str) -> Example:
    try:
        parsed = Pair.parse(pair)
    except ItemError as error:
        raise DataError(f"{where}: {error}") from None
    return Example(pair, json.dumps([parsed.prompt, parsed.tools], sort_keys=True), where)

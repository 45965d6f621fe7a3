"""Finds a pair's fields in a row of a trainer's data set."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rewardserve.clients._encoding import native
from rewardserve.clients.schemas import SharedFields

PAIR_FIELDS = "pair_fields"
"""The key under which a row, or an agent's own code, can give any of a pair's fields."""
WHOLE_FORMS = ("messages", "text", "token_ids")
"""Each of these fields takes the place of a prompt and its response."""

Columns = Mapping[str, str | None]
"""The column that holds each pair field, or None for a field that is not to be sent."""

_SET_BY_ADAPTER = ("prompt", "id", "group", "finished")
_MAPPABLE = [name for name in SharedFields.model_fields if name not in _SET_BY_ADAPTER]
_TAKEN_AS_GIVEN = ("reference", "principle", "context", "metadata")
"""Other fields may be stored as JSON text, or padded with nulls."""


def check_columns(columns: Columns) -> None:
    if unknown := [field for field in columns if field not in _MAPPABLE]:
        raise ValueError(f"columns can supply {', '.join(_MAPPABLE)}, but not {unknown[0]!r}")


def fields_in(row: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """Takes a `rubric` that lists criteria, then the mapped `columns`, and then `pair_fields`."""
    rubric = _field("rubric", row.get("rubric"))
    fields = {"rubric": rubric} if _lists_criteria(rubric) else {}
    for field, column in columns.items():
        if column is not None and column not in row:
            raise ValueError(f"the data set has no column {column!r}; the trainer passed {', '.join(row)}")
        fields[field] = None if column is None else _field(field, row[column])
    return fields | given_fields(row.get(PAIR_FIELDS))


def given_fields(value: Any) -> dict[str, Any]:
    """Reads a `pair_fields`, which is an object or its JSON text. A null in it counts as absent."""
    if (value := cell(value)) is None or value == "":
        return {}
    if not isinstance(decoded := _decoded(value), Mapping):
        raise ValueError(f"{PAIR_FIELDS} must be an object, or the JSON text of one, not {value!r:.60}")
    fields = decoded if isinstance(value, str) else {name: _field(name, decoded[name]) for name in decoded}
    return {name: each for name, each in fields.items() if each is not None}


def label_fields(label: Any) -> dict[str, Any]:
    """Reads a trainer's label, which is the reference unless it is `{"pair_fields": ...}` or its text."""
    if isinstance(label, str) and label.lstrip("{ \t\r\n").startswith(f'"{PAIR_FIELDS}"'):
        if not isinstance(label := _decoded(label), Mapping):
            raise ValueError(f"the label begins with {PAIR_FIELDS}, but is not valid JSON")
    elif not isinstance(label, Mapping) or PAIR_FIELDS not in label:
        return {} if label in (None, "") else {"reference": label}
    if others := [key for key, value in label.items() if key != PAIR_FIELDS and value is not None]:
        raise ValueError(f"the label has {others[0]!r:.60} beside {PAIR_FIELDS}; move it inside")
    return given_fields(label[PAIR_FIELDS])


def with_fields(pair: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Adds fields to a rollout's pair. A whole conversation, or its ids, replaces the rollout's text."""
    merged = {**pair, **fields}
    if any(name in fields for name in WHOLE_FORMS):
        replaced = ("prompt", "response") if "messages" in fields else ("prompt", "response", "tools")
        return {name: value for name, value in merged.items() if name not in replaced}
    return merged


def cell(value: Any) -> Any:
    """Converts a data set's value to plain Python, and a data frame's NaN for a missing one to None."""
    value = native(value)
    return None if isinstance(value, float) and math.isnan(value) else value


def task_of(value: Any) -> str | None:
    return None if (value := cell(value)) is None else str(value)


def _field(name: str, value: Any) -> Any:
    if name == "task":
        return task_of(value)
    if name in _TAKEN_AS_GIVEN or name not in _MAPPABLE:
        return cell(value)
    value = _decoded(value) if isinstance(value, str) else _unpadded(cell(value))
    if name == "tools" and isinstance(value, list):
        value = [*map(_decoded, value)]
    return None if value in ("", []) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "null")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _unpadded(value: Any) -> Any:
    """Undoes the padding by which Arrow gives each object the keys of all the others, as nulls or NaNs."""
    if isinstance(value := native(value), Mapping):
        return {key: _unpadded(each) for key, each in value.items() if cell(each) is not None}
    return [*map(_unpadded, value)] if isinstance(value, list | tuple) else value


def _lists_criteria(value: Any) -> bool:
    """Tells a rubric from whatever else a data set keeps under that name."""
    if isinstance(value, str):  # JSON that could not be decoded.
        return value.lstrip().startswith(('["', '[{"criterion"'))
    return isinstance(value, list) and any(
        isinstance(each, str) or (isinstance(each, Mapping) and "criterion" in each) for each in value
    )

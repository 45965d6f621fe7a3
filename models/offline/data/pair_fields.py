"""Sorts a pair's fields by how a file's columns fill them. A new field is placed by its type alone."""

import json
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from rewardserve.models.core.pairs import Pair

_KIND_FIELDS = json.loads(Path(__file__).with_name("kind_fields.json").read_bytes())
"""The JSON types of the fields that kinds declare. `make generate` writes them, as kinds need torch."""
FIELD_TYPES: dict[str, Any] = {
    **{name: hint for name, hint in get_type_hints(Pair).items() if name != "for_kind"},
    **{
        name: list if "array" in types else str if "string" in types else object
        for name, types in _KIND_FIELDS.items()
    },
}


def _fields_of_type(*wanted: Any, without: tuple[str, ...] = ()) -> tuple[str, ...]:
    def matches(hint: Any) -> bool:
        origin = get_origin(hint) or hint
        return any(map(matches, get_args(hint))) if origin in (Union, UnionType) else origin in wanted

    return tuple(name for name, hint in FIELD_TYPES.items() if matches(hint) and name not in without)


RESPONSE_COLUMNS = ("response", "responses", "chosen", "rejected")
"""The fields of a row that hold its responses."""
COLUMN_FIELDS = tuple(name for name in FIELD_TYPES if name != "text")
"""The fields that `--columns` can map. A file cannot give text that is already templated."""
TEXT_FIELDS = _fields_of_type(str, Any, without=("metadata",))
"""The fields whose CSV cells stay text, even if they look like numbers or JSON."""
LIST_FIELDS = _fields_of_type(tuple, list, without=("prompt", "response"))
"""The fields whose CSV cells must hold a list."""
OPTIONAL_LISTS = ("token_ids", *_KIND_FIELDS)
"""Few models read these, and a column may have the name by chance. A cell that is no list stays text."""
RESPONSE_FIELDS = _fields_of_type(float)
"""The fields that measure one response, and so are read only from a row that has just one."""
_READ_SEPARATELY = ("prompt", "response", "steps", "token_ids", "id", "group", "metadata", *RESPONSE_FIELDS)
SHARED_FIELDS = tuple(name for name in COLUMN_FIELDS if name not in _READ_SEPARATELY)
"""The fields that are copied from a row to the pair of each of its responses."""

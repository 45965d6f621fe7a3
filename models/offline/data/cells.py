"""Decodes the text of CSV cells into numbers, lists and objects, and guards cells against formulas."""

import json
import re
import sys
import unicodedata
from decimal import Decimal
from typing import Any, cast

from rewardserve.models.offline.data.messages import is_chat
from rewardserve.models.offline.data.pair_fields import LIST_FIELDS, OPTIONAL_LISTS, TEXT_FIELDS
from rewardserve.models.offline.data.paths import decoded, parse_structure
from rewardserve.models.offline.data.record import DataError

FINGERPRINT_ENDING = "_model_fingerprint"
"""Every scored file has a column with this ending. In CSV it tells the reader that cells were guarded."""

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"-?(0,[0-9]+|[1-9][0-9]*,([0-9]{1,2}|[0-9]{4,}))")  # 1,234 could be either.
_LOOSE_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?|[0-9]*\.[0-9]+)\s*")  # Such as +1 and .5, which JSON lacks.
_FORMULA = re.compile(r"'*[\t\r]|['\s]*[-=+@\uff0b\uff0d\uff1d\uff20]")
_NUMPY_CHAT = re.compile(r"\[\{'(role|content|from)': .*\}\n \{'")
_TURN_COLUMNS = ("prompt", "response", "chosen", "rejected")
_LIST_COLUMNS = ("responses", "messages", *LIST_FIELDS)
_TOTALS = ("total", "totals", "grand total", "sum", "average")
_TEXT_COLUMNS = ("subset", "system", "input", *TEXT_FIELDS)


def guard(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def known_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: fields[name] for name in (*_TURN_COLUMNS, *_LIST_COLUMNS) if isinstance(fields.get(name), list)
    }


def decode_lists(fields: dict[str, Any], where: str) -> None:
    """Decodes in place the lists that a file of any format holds as JSON text."""
    for name in _LIST_COLUMNS:
        if isinstance(fields.get(name), str) and isinstance(value := decoded(fields[name]), list):
            fields[name] = value
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = [*map(decoded, tools)]
    elif isinstance(tools, str) and tools.strip() in ("", "null"):
        del fields["tools"]
    elif isinstance(tools, str):
        raise DataError(f"{where}: tools must be a list, or the JSON text of one, not {tools!r:.60}")


def as_number(value: object) -> float | None:
    """Returns the value as a finite number, also if it is written as text, or else None."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-")
        value = float(text) if _LOOSE_NUMBER.fullmatch(text) else decode_cell("", text, "")
    finite = isinstance(value, int | float | Decimal) and -sys.float_info.max <= value <= sys.float_info.max
    return float(cast(float, value)) if finite else None


class CellDecoder:
    """Decodes the cells of one CSV file, a row at a time."""

    def __init__(self) -> None:
        self._sides_are_lists: bool | None = None

    def decode(self, cells: dict[str, str], where: str, has_response: bool) -> dict[str, Any]:
        """Decodes the cells by their fields. `has_response` is true if other cells hold a response."""
        has_response = has_response or any(map(cells.get, _TURN_COLUMNS[1:] + _LIST_COLUMNS))
        if cells.get("prompt", "").strip().lower() in _TOTALS and not has_response:
            raise DataError(f"{where} is a total, with no response; delete it")
        fields = {name: decode_cell(name, cell, where) for name, cell in cells.items()}
        return fields | self._listed_sides(cells, where)

    def _listed_sides(self, cells: dict[str, str], where: str) -> dict[str, Any]:
        """Reads chosen and rejected as lists if the first row has them so, as some benchmarks do."""
        if self._sides_are_lists is False:
            return {}
        sides = {name: parse_structure(cells.get(name, "")) for name in ("chosen", "rejected")}
        are_lists = all(isinstance(side, list) and not is_chat(side) for side in sides.values())
        if self._sides_are_lists and not are_lists:
            raise DataError(
                f"{where}: chosen and rejected are lists in the first row but not here, so it is unclear "
                "whether a cell is one response or several; save the file as JSON Lines"
            )
        self._sides_are_lists = are_lists
        return sides if are_lists else {}


def decode_cell(name: str, cell: str, where: str) -> Any:
    if name in _TURN_COLUMNS:
        if is_chat(turns := parse_structure(cell)):
            return turns
        if turns is None and _NUMPY_CHAT.match(cell):
            raise DataError(
                f"{where}: {name} is a list of messages as NumPy prints it, which may leave some out; "
                "save the file as JSON Lines or Parquet"
            )
        return cell if cell or name != "prompt" else None  # An empty response is a real one.
    if not (text := cell.strip()):
        return None
    if name in _TEXT_COLUMNS:
        return cell
    if (value := parse_structure(text)) is not None:
        return value
    if name in OPTIONAL_LISTS and name in LIST_FIELDS:
        return cell
    if name in _LIST_COLUMNS:
        raise DataError(f'{where}: {name} must be a JSON list, such as ["one", "two"], not {cell!r:.60}')
    if _NUMBER.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text):
        return json.loads(text.replace(",", "."))
    return {"true": True, "false": False}.get(text.lower(), cell)

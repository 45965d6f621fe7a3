"""Reads a file or a hub data set into records with canonical field names."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import islice
from types import MappingProxyType
from typing import Any

from rewardserve.models.core.constraints import CONSTRAINT_KEYS
from rewardserve.models.offline.data.cells import CellDecoder, decode_lists, known_lists
from rewardserve.models.offline.data.columns import RESPONSE_FORMS, UNREAD, Columns, Sources
from rewardserve.models.offline.data.conversations import tidy
from rewardserve.models.offline.data.formats.files import read_file
from rewardserve.models.offline.data.formats.hub import is_hub_name, read_hub
from rewardserve.models.offline.data.nested import (
    as_finished,
    check_batch_output,
    fill,
    find,
    is_serialised,
    is_wrapped,
    verl_reference,
    was_cut_off,
)
from rewardserve.models.offline.data.paths import Found, decoded
from rewardserve.models.offline.data.record import DataError, RawRow, Record, place

log = logging.getLogger(__name__)


def read_records(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] = MappingProxyType({}),
    *,
    rows: int | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> Iterator[Record]:
    """Streams the first `rows` rows, or all. It raises DataError for a bad row, and if there is none.

    `columns` gives the file's column, or a path into one, for a canonical name: `{"prompt": "Frage"}`.
    What is passed over, such as a title, is logged unless `quiet`.
    """
    source, names, cells = os.fspath(path), Columns(columns), CellDecoder()
    note = log.debug if quiet else log.warning
    found = read_hub(source, note) if is_hub_name(source) else read_file(source, names, encoding, note)
    note_once = cache(lambda warning: note(f"{source}: {warning}"))
    record = None
    for row in islice(found, rows):
        record = _record(row, place(source, row.number), names, cells, note_once)
        for warning in _warnings(record, names):
            note_once(warning)
        yield record
    if record is None:
        raise DataError(f"{source} has no rows")


def _warnings(record: Record, names: Columns) -> Iterator[str]:
    """Yields a warning for each column that may be read otherwise than the file's author meant."""
    if record.fields.get("system"):
        yield "its system column is read as the system prompt (--columns system= stops that)"
    for field in {"response", "responses"} & {*names.fallbacks} & record.columns.keys():
        column = record.columns[field][0]
        yield f"its {column} column is read as the {field} (--columns {field}=NAME reads another)"
    for name in filter(record.fields.get, UNREAD):
        yield f"its {name} column is not shown to the model; to be read, it must be in the prompt's messages"
    for field in ("prompt", "response", "chosen", "rejected"):
        if field in record.columns and is_serialised(record.fields.get(field)):
            column = record.columns[field][0]
            yield (
                f"its {column} column holds messages as JSON text, which the model reads as plain text "
                f"(--columns '{field}={column}.*' decodes it)"
            )


def _record(
    row: RawRow, where: str, names: Columns, cells: CellDecoder, note: Callable[[str], None]
) -> Record:
    if not isinstance(row.values, dict):
        raise DataError(f"{where}: a row must be one JSON object, not {type(row.values).__name__}")
    sources = names.sources(list(row.values), where)
    if (
        "reference" not in sources
        and not names.is_mapped("reference")
        and (path := verl_reference(row.values))
    ):
        note("its reward_model.ground_truth is read as the reference (--columns reference= stops that)")
        sources = {**sources, "reference": (path,)}
    fields = {
        name: value for name, value in _values(row, sources, cells, where).items() if not _is_null(value)
    }
    decode_lists(fields, where)
    if fields.keys() >= CONSTRAINT_KEYS and "reference" not in sources and not names.is_mapped("reference"):
        note("its instruction_id_list and kwargs are read as the reference (--columns reference= stops that)")
        fields["reference"] = {name: decoded(fields[name]) for name in sorted(CONSTRAINT_KEYS)}
    if isinstance(group := fields.get("group"), float) and group.is_integer():
        fields["group"] = int(group)  # Groups are compared as text, and 1.0 is the same one as 1.
    if "finished" in fields:
        fields["finished"] = as_finished(fields["finished"])
    elif was_cut_off(Found(fields.get("response", fields.get("messages")), "")) and not fields.keys() & {
        "chosen",
        "responses",
    }:
        fields["finished"] = False
    tidy(fields, sources, where, note)
    check_batch_output(fields, row.values, where)
    columns = {field: tuple(path.column for path in paths) for field, paths in sources.items()}
    return Record(fields, row.values, where, columns)


def _values(row: RawRow, sources: Sources, cells: CellDecoder, where: str) -> dict[str, Any]:
    """Returns the value of each field, from a whole column or from inside one or more."""
    stored = row.unpadded or row.values
    whole = {
        field: paths[0].column for field, paths in sources.items() if len(paths) == 1 and not paths[0].steps
    }
    values = {field: stored[column] for field, column in whole.items()}
    found = {
        field: find(field, paths, stored, where, row.untyped)
        for field, paths in sources.items()
        if field not in whole
    }
    if row.untyped:
        has_response = any(each.value for field in RESPONSE_FORMS for each in found.get(field, ()))
        values = cells.decode(values, where, has_response)
        row.values.update({whole[field]: value for field, value in known_lists(values).items()})
    for field in [field for field, value in values.items() if is_wrapped(field, value)]:
        found[field] = [Found(values.pop(field), whole[field])]
    for field, each in found.items():
        filled = fill(field, each, where)
        values |= {name: value for name, value in filled.items() if name == field or values.get(name) is None}
    return values


def _is_null(value: object) -> bool:
    """Counts NaN as null too, since pandas writes it for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))

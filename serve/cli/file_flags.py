"""The flags of every command that reads a file of rows."""

import io
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

from rewardserve.models.core.options import OnDropped, Truncation
from rewardserve.models.offline.data import Record, read_records
from rewardserve.models.offline.data.columns import mistyped

FILE_HELP = "JSON Lines, JSON, CSV, TSV or Parquet, or the name of a hub data set"
_OPTIONS = ("truncation", "on_dropped", "per_turn", "per_token")


def add_file_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--columns",
        type=_columns,
        default={},
        metavar="FIELD=COLUMN,...",
        help="which columns to read, such as prompt=Frage, reference=extra.answer or responses=left+right",
    )
    add("--rows", type=count, metavar="N", help="read only the first N rows")
    add("--encoding", type=_encoding, help="of a file that is not UTF-8 or UTF-16, such as cp1252")
    add("--truncation", choices=get_args(Truncation), help="what to do with a pair that is too long")


def add_trajectory_flags(parser: ArgumentParser) -> None:
    """Adds the scoring options for trajectories and token ids."""
    add = partial(parser.add_argument, default=None)
    add("--on-dropped", choices=get_args(OnDropped), help="for content that the chat template leaves out")
    add("--per-turn", action="store_true", help="also score each assistant turn; implies --details")
    add("--per-token", action="store_true", help="also give a value for each token; implies --details")


def records_from(arguments: Namespace, file: str | None = None, quiet: bool = False) -> Iterator[Record]:
    """Reads `file`, or else the FILE argument, as the flags say."""
    return read_records(
        file or arguments.file,
        arguments.columns,
        rows=arguments.rows,
        encoding=arguments.encoding,
        quiet=quiet,
    )


def options_from(arguments: Namespace) -> dict[str, Any]:
    """Returns the scoring options that the flags set."""
    return {name: value for name in _OPTIONS if (value := getattr(arguments, name, None))}


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number of at least 1, not {text}")
    return int(text)


def within(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    """Makes an argparse type for a finite number from `least` to `most`."""

    def number(text: str) -> float:
        if not (least <= (value := kind(text)) <= most and math.isfinite(value)):
            wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    return number


def _columns(text: str) -> dict[str, str]:
    parts = [part.partition("=") for part in text.split(",")]
    columns = {field.strip(): column.strip() for field, equals, column in parts if equals and field.strip()}
    if len(columns) < len(parts):
        raise ArgumentTypeError(f"must name each field once, as in prompt=Frage,response=Antwort, not {text}")
    if message := mistyped(columns):
        raise ArgumentTypeError(message)
    return columns


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ArgumentTypeError(f"{name} is not a known text encoding") from None
    return name

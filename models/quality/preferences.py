"""Files of preferences: JSON Lines with `prompt`, `chosen` and `rejected`, and perhaps `subset`."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewardserve.models.errors import LoadError


@dataclass(frozen=True)
class PreferenceRow:
    prompt: str
    chosen: str
    rejected: str
    subset: str = ""


def read_preferences(file: Path, subsets: Collection[str] = ()) -> list[PreferenceRow]:
    """All rows, or those of the subsets named."""
    try:
        with file.open("rb") as lines:
            rows = [_row(line, f"{file}:{at}") for at, line in enumerate(lines, 1) if line.strip()]
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from error
    if absent := set(subsets) - {row.subset for row in rows}:
        raise LoadError(f"{file} has no rows in the subset {', '.join(sorted(absent))}")
    if not rows:
        raise LoadError(f"{file} has no rows")
    return [row for row in rows if not subsets or row.subset in subsets]


def accuracy(margins: Sequence[float]) -> float:
    """The share of margins (chosen less rejected) above zero. A tie earns half, as a coin would."""
    return sum(0.5 if margin == 0 else margin > 0 for margin in margins) / len(margins)


def longer_wins(rows: Sequence[PreferenceRow]) -> float:
    """The accuracy of always picking the response with more characters."""
    return accuracy([len(row.chosen) - len(row.rejected) for row in rows])


def _row(line: bytes, where: str) -> PreferenceRow:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise LoadError(f"{where} is not JSON: {error}") from error
    for key in ("prompt", "chosen", "rejected"):
        if not isinstance(record, dict) or not isinstance(record.get(key), str):
            raise LoadError(f"{where} needs a string as its {key}")
    return PreferenceRow(
        record["prompt"], record["chosen"], record["rejected"], str(record.get("subset", ""))
    )

"""Keeps each group of a file whole, for a model that grades the responses of a group against each other."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from rewardserve.models.core.groups import group_key, places_by_key
from rewardserve.models.core.pairs import Pair
from rewardserve.models.offline.score.shaping import InputRow
from rewardserve.models.offline.target import BatchingTarget, Scored


@dataclass(frozen=True)
class FileGroups:
    """The group of each row of a file. A group's rows can be anywhere in it."""

    numbers: Sequence[int]
    """Each row's group, which goes by the place of its last row."""

    @classmethod
    def of(cls, rows: Iterable[InputRow]) -> "FileGroups":
        keys = [_key(place, row) for place, row in enumerate(rows)]
        last_place = {key: place for place, key in enumerate(keys)}
        return cls([last_place[key] for key in keys])

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.numbers).encode()).hexdigest()

    def breaks(self) -> set[int]:
        """Finds the counts of rows after which no group is left unfinished."""
        return {0} | {place + 1 for place, last in enumerate(accumulate(self.numbers, max)) if last == place}

    def score(self, target: BatchingTarget, rows: Sequence[InputRow], start: int) -> list[list[Scored]]:
        """Scores the rows between two breaks, of which the first is at `start`, in calls of whole groups."""
        numbers = self.numbers[start : start + len(rows)]
        scored: dict[int, list[Scored]] = {}
        for places in _calls(rows, places_by_key(numbers), target.batch_pairs):
            pairs = [{**example.pair, "group": numbers[at]} for at in places for example in rows[at].examples]
            results = iter(target.score(pairs))
            scored |= {at: [*islice(results, len(rows[at].examples))] for at in places}
        return [scored[at] for at in range(len(rows))]


def _key(place: int, row: InputRow) -> bytes:
    """Goes by the `group` column. Without one, a row that lists its responses is a group by itself."""
    if (named := row.record.fields.get("group")) not in (None, ""):
        key = f"group {named}"
    else:
        key = group_key(Pair.parse(row.examples[0].pair)) if row.is_single else f"row {place}"
    return hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=16).digest()


def _calls(rows: Sequence[InputRow], groups: Iterable[list[int]], pairs: int) -> Iterator[list[int]]:
    places, size = list[int](), 0
    for group in groups:
        places += group
        if (size := size + sum(len(rows[at].examples) for at in group)) >= pairs:
            yield places
            places, size = [], 0
    if places:
        yield places

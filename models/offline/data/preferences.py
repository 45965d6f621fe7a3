"""Reads which responses were preferred to which, from pairs, rankings or graded ratings."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from rewardserve.models.config.transforms import response_characters
from rewardserve.models.core.pairs import Pair
from rewardserve.models.offline.data.cells import as_number
from rewardserve.models.offline.data.examples import Example, candidate_set_key, examples_of
from rewardserve.models.offline.data.paths import normalised
from rewardserve.models.offline.data.record import DataError, Record
from rewardserve.models.offline.data.winners import has_winner, winner_grades

REWARD = "reward"
"""The name of the objective, where there is only one."""

Grades = dict[str, list[float | None]]
"""Each objective's grade for each response. Higher is better, and None is not graded."""


@dataclass(frozen=True)
class Grading:
    """Names the columns that say which responses are better, in rows without chosen and rejected."""

    ratings: Sequence[str] = ()
    """Columns in which higher is better."""
    ranks: Sequence[str] = ()
    """Columns in which lower is better."""
    best_first: bool = False


@dataclass
class Preferences:
    """Responses and the (better, worse) pairs among them, as training data for a head."""

    responses: list[Example] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)
    subsets: list[str] = field(default_factory=list)
    """`prompts` and `subsets` have an entry for each of `responses`."""
    pairs: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """Each objective's pairs, as the indices of a better response and a worse one."""
    rows: int = 0
    unused: int = 0
    """The number of responses in no pair, because they had no grade or tied with all the other candidates."""

    def length_margins(self, pairs: Iterable[tuple[int, int]]) -> list[int]:
        lengths = [response_characters(Pair.parse(each.pair)) for each in self.responses]
        return [lengths[better] - lengths[worse] for better, worse in pairs]


@dataclass
class _CandidateSet:
    responses: list[Example] = field(default_factory=list)
    subsets: list[str] = field(default_factory=list)
    grades: dict[str, dict[int, float]] = field(default_factory=dict)

    def add(self, responses: Sequence[Example], subset: str, grades: Grades) -> None:
        for name, values in grades.items():
            given = {at: value for at, value in enumerate(values, len(self.responses)) if value is not None}
            self.grades.setdefault(name, {}).update(given)
        self.responses += responses
        self.subsets += [subset] * len(responses)

    def pairs(self, name: str) -> list[tuple[int, int]]:
        grades = self.grades[name]
        return [
            (better, worse) for better, worse in permutations(grades, 2) if grades[better] > grades[worse]
        ]


def read_preferences(
    records: Iterable[Record], grading: Grading, subsets: Collection[str] = ()
) -> Preferences:
    """Reads all rows, or the named subsets. Single-response rows are compared if they share a prompt."""
    candidate_sets: dict[object, _CandidateSet] = defaultdict(_CandidateSet)
    found, seen = Preferences(), set()
    for record in records:
        seen.add(subset := str(record.fields.get("subset", "")))
        if subsets and subset not in subsets:
            continue
        responses = examples_of(record.fields, record.where)
        if len({each.group for each in responses}) > 1:
            raise DataError(f"{record.where}: its responses do not answer the same prompt")
        key = candidate_set_key(responses[0], record.fields) if len(responses) == 1 else found.rows
        candidate_sets[key].add(responses, subset, _grades(record, responses, grading))
        found.rows += 1
    if absent := set(subsets) - seen:
        raise DataError(
            f"no row is in the subset {', '.join(sorted(absent))}; there are {', '.join(sorted(seen))}"
        )
    for candidates in candidate_sets.values():
        _add_pairs(candidates, found)
    if not found.responses:
        raise DataError(f"in {found.rows} row(s), no response is preferred to another for the same prompt")
    return found


def accuracy(margins: Sequence[float]) -> float:
    """Returns the share of margins (chosen less rejected) above zero. A tie counts as half."""
    return sum(0.5 if margin == 0 else margin > 0 for margin in margins) / len(margins)


def _add_pairs(candidates: _CandidateSet, found: Preferences) -> None:
    pairs = {name: candidates.pairs(name) for name in candidates.grades}
    used = sorted({at for each in pairs.values() for pair in each for at in pair})
    places = {at: place for place, at in enumerate(used, len(found.responses))}
    for name, each in pairs.items():
        found.pairs.setdefault(name, []).extend((places[better], places[worse]) for better, worse in each)
    found.responses += [candidates.responses[at] for at in used]
    found.subsets += [candidates.subsets[at] for at in used]
    found.prompts += [prompt_key(candidates.responses[0])] * len(used)
    found.unused += len(candidates.responses) - len(used)


def prompt_key(example: Example) -> str:
    """Ignores case and spacing, so that near-identical prompts never fall on both sides of a split."""
    turns = Pair.parse(example.pair).prompt
    return " ".join(word for turn in turns for word in turn["content"].casefold().split())


def _grades(record: Record, responses: Sequence[Example], grading: Grading) -> Grades:
    directions = {**dict.fromkeys(grading.ratings, 1), **dict.fromkeys(grading.ranks, -1)}
    if not directions and responses[0].field == "chosen":
        return {REWARD: [float(each.field == "chosen") for each in responses]}
    if grading.best_first and responses[0].field == "responses":
        return {REWARD: [-float(place) for place in range(len(responses))]}
    if not directions and has_winner(record):
        return {REWARD: [*winner_grades(record)]}
    if not directions:
        raise DataError(
            f"{record.where} has no chosen and rejected, so say which responses are better: "
            f"--ratings COLUMN, --ranks COLUMN, or for a list --best-first. "
            f"Its columns are {', '.join(record.fields)}"
        )
    grades = {}
    for column, direction in directions.items():
        for name, values in _by_objective(record, column.strip().lower(), len(responses)).items():
            if name in grades:
                raise DataError(f"{record.where} has the objective {name} in two columns")
            numbers = [_number(value, f"{record.where}: {name}") for value in values]
            grades[name] = [None if number is None else direction * number for number in numbers]
    return grades


def _by_objective(record: Record, column: str, count: int) -> dict[str, list[Any]]:
    """Reads a column that holds a grade for each response, such lists by objective, or a list of objects."""
    field = column if column in record.columns else normalised(column)
    if field not in record.columns and field not in record.fields:
        raise DataError(f"{record.where} has no column {column}; it has {', '.join(record.fields)}")
    if (value := record.fields.get(field)) is None:
        return {}
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {name: [each.get(name) for each in value] for grades in value for name in grades}
    named = value if isinstance(value, dict) else {column: value}
    listed = {
        name: each if isinstance(each, list) else [each] for name, each in named.items() if each is not None
    }
    for name, grades in listed.items():
        if len(grades) != count:
            raise DataError(f"{record.where}: {name} has {len(grades)} grade(s) for {count} response(s)")
    return listed


def _number(value: object, what: str) -> float | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if (number := as_number(value)) is None:
        raise DataError(f"{what} must be a number, or empty, not {value!r:.60}")
    return number

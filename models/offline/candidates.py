"""Finds the candidate responses to a prompt in a record, and scores them with any kind of model."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from rewardserve.models.core.errors import ScoringError
from rewardserve.models.core.pairs import last_turn_start
from rewardserve.models.offline.data import DataError, Record
from rewardserve.models.offline.data.examples import Example, examples_of
from rewardserve.models.offline.data.pair_fields import RESPONSE_COLUMNS
from rewardserve.models.offline.stats.estimates import Floats
from rewardserve.models.offline.target import BatchingTarget, Compared, Scored, map_concurrently

Group = Sequence[Mapping[str, Any]]
"""The pairs of the candidates for one prompt."""


@dataclass(frozen=True)
class ScoringFailure:
    """The reason why a group of candidates could not be scored."""

    code: str
    message: str


@dataclass(frozen=True)
class Unscored:
    """A count of the rows that failed with one error code, and the first of them."""

    code: str
    rows: int
    first: str
    message: str

    def __str__(self) -> str:
        return f"{self.rows} not scored ({self.code}), the first at {self.first}: {self.message}"


Outcome = list[Scored] | ScoringFailure


def is_response_list(value: Any) -> bool:
    """Tells a list of responses from a list of messages, which is one response."""
    return isinstance(value, list) and not any(isinstance(each, Mapping) for each in value)


def sides_of(record: Record) -> tuple[list[Example], list[Example]]:
    """Returns the chosen and the rejected examples. Each column may hold one response or a list."""
    shared = {name: value for name, value in record.fields.items() if name not in RESPONSE_COLUMNS}

    def side(name: str) -> list[Example]:
        if (given := record.fields.get(name)) in (None, []):
            raise DataError(f"{record.where} has no {name}")
        form = "responses" if is_response_list(given) else "response"
        return examples_of({**shared, form: given}, f"{record.where}, {name}")

    return side("chosen"), side("rejected")


def sample_groups(groups: Sequence[str], count: int | None, seed: int) -> set[str]:
    """Draws `count` of the distinct groups at random, or takes them all if it is None."""
    distinct = list(dict.fromkeys(groups))
    return set(distinct if count is None else random.Random(seed).sample(distinct, min(count, len(distinct))))


def score_groups(target: BatchingTarget, groups: Sequence[Group]) -> list[Outcome]:
    """Scores each group, which fails if any pair does. A comparator's scores hold only within a group."""
    if not target.is_comparator:
        scored = iter(target.score([pair for group in groups for pair in group]))
        return [all_or_failure([*islice(scored, len(group))]) for group in groups]

    def rerank(group: Group) -> Outcome:
        request = _as_candidates(group)
        return request if isinstance(request, ScoringFailure) else all_or_failure(target.rerank(*request))

    target.progress.expect(sum(map(len, groups)))
    return list(map_concurrently(rerank, groups))


def compare_groups(target: BatchingTarget, groups: Sequence[Group]) -> list[Compared | ScoringFailure]:
    """Compares the two candidates of each group."""

    def compare(group: Group) -> Compared | ScoringFailure:
        if isinstance(request := _as_candidates(group), ScoringFailure):
            return request
        prompt, (a, b) = request
        try:
            return target.compare(prompt, a, b)
        except ScoringError as error:
            first = next(iter(error.items.values()))
            return ScoringFailure(first.code, first.message)

    target.progress.expect(2 * len(groups))
    return list(map_concurrently(compare, groups))


def all_or_failure(group: list[Scored]) -> Outcome:
    error = next((each.details["error"] for each in group if each.score is None), None)
    return ScoringFailure(error["code"], error["message"]) if error else group


def scores_in(group: Sequence[Scored]) -> Floats:
    return np.array([each.score for each in group], dtype=np.float64)


def was_truncated(group: Sequence[Scored]) -> bool:
    return any(each.details.get("truncated_tokens") for each in group)


def unscored(places: Sequence[str], outcomes: Sequence[object]) -> list[Unscored]:
    first: dict[str, tuple[str, str]] = {}
    for place, each in zip(places, outcomes, strict=True):
        if isinstance(each, ScoringFailure):
            first.setdefault(each.code, (place, each.message))
    counts = Counter(each.code for each in outcomes if isinstance(each, ScoringFailure))
    return [Unscored(code, count, *first[code]) for code, count in counts.most_common()]


def as_candidate(pair: Mapping[str, Any]) -> dict[str, Any]:
    """Splits a pair that is one whole conversation into its `prompt` and `response`."""
    if "messages" not in pair:
        return dict(pair)
    others = {name: value for name, value in pair.items() if name != "messages"}
    start = last_turn_start(pair["messages"])
    return {"prompt": pair["messages"][:start], "response": pair["messages"][start:], **others}


def _as_candidates(group: Group) -> tuple[Any, list[dict[str, Any]]] | ScoringFailure:
    candidates = [as_candidate(pair) for pair in group]
    if len({examples_of(each, "")[0].group for each in candidates}) > 1:
        message = "a comparator needs one prompt, and these responses follow different ones"
        return ScoringFailure("invalid_pair", message)
    prompts = [each.pop("prompt") for each in candidates]
    return prompts[0], candidates

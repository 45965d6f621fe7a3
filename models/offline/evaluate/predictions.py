"""Has a model score the labelled rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np

from rewardserve.models.config.transforms import response_characters, sigmoid
from rewardserve.models.core.errors import RewardError
from rewardserve.models.core.novelty import novelty_in
from rewardserve.models.core.pairs import Pair
from rewardserve.models.offline.candidates import (
    Outcome,
    ScoringFailure,
    Unscored,
    compare_groups,
    score_groups,
    scores_in,
    unscored,
    was_truncated,
)
from rewardserve.models.offline.evaluate.labelled import LabelledRow
from rewardserve.models.offline.stats.estimates import Floats
from rewardserve.models.offline.target import BatchingTarget, Compared, Scored

SAVED_SCORES_VERSION = 1
CLEAN = -1
"""This stands for the first error of a solution that has none."""
_LEAST_PROBABILITY = 1e-6
"""A judge's verdict is 0 or 1, whose log loss would be infinite."""
_EMPTY: Floats = np.empty(0)


@dataclass(frozen=True)
class Prediction:
    """A model's scores for one row."""

    scores: Floats
    """A score for each response or step. It is empty if a comparator only judged the row's comparisons."""
    margins: Floats
    """The lead of the better response in each of the row's comparisons."""
    saved: dict[str, Any]
    """The model's own numbers, which `--save-scores` writes."""
    log_odds: Floats | None = None
    """The log odds that `/compare` would give in each comparison."""
    is_absolute: bool = True
    """True if the scores can be compared with those of other prompts."""
    truncated: bool = False
    first_faulty_step: int | None = None
    """The first faulty step or CLEAN, from a model that has a threshold of its own."""
    by_prefix: bool = False

    @property
    def novelty(self) -> float | None:
        """The novelty of the row's most unusual response, if the model gives any."""
        return max((each for each in self.saved.get("novelty", ()) if each is not None), default=None)


RowOutcome = Prediction | ScoringFailure


@dataclass(frozen=True)
class Coverage:
    """Counts the rows that a model scored, truncated and could not score."""

    scored: int
    share: float
    truncated: int
    unscored: list[Unscored]


@dataclass(frozen=True)
class ModelPredictions:
    """One model's predictions for all the rows."""

    name: str
    fingerprint: str
    kind: str
    predictions: Sequence[RowOutcome]
    coverage: Coverage

    @classmethod
    def of(
        cls,
        target: BatchingTarget,
        rows: Sequence[LabelledRow],
        predictions: Sequence[RowOutcome],
    ) -> "ModelPredictions":
        scored = [each for each in predictions if isinstance(each, Prediction)]
        failures = unscored([row.where[0] for row in rows], predictions)
        if not scored:
            raise RewardError(f"{target.name} could score no row: {failures[0]}")
        truncated = sum(each.truncated for each in scored)
        coverage = Coverage(len(scored), len(scored) / len(rows), truncated, failures)
        return cls(target.name, target.fingerprint, target.kind, predictions, coverage)

    def saved_scores(self, rows: Sequence[LabelledRow]) -> Iterator[dict[str, Any]]:
        head = {"version": SAVED_SCORES_VERSION, "model": self.name, "fingerprint": self.fingerprint}
        for row, each in zip(rows, self.predictions, strict=True):
            found = {"error": asdict(each)} if isinstance(each, ScoringFailure) else each.saved
            yield (
                head | {"where": row.where, "id": row.id, "subset": row.subset, "labels": row.labels} | found
            )


def predict_candidates(
    target: BatchingTarget, rows: Sequence[LabelledRow], needs_ranking: bool
) -> list[RowOutcome]:
    if target.is_comparator and not needs_ranking:
        return _predict_comparisons(target, rows)
    return [
        found if isinstance(found, ScoringFailure) else _from_scores(row, found, not target.is_comparator)
        for row, found in zip(rows, score_groups(target, [row.pairs for row in rows]), strict=True)
    ]


def predict_steps(target: BatchingTarget, rows: Sequence[LabelledRow]) -> list[RowOutcome]:
    """Scores each step. A model that gives no step scores is shown the solution up to each step."""
    if target.is_comparator:
        raise RewardError(f"{target.name} only compares responses, so it cannot judge the steps of one")
    wholes = score_groups(target, [row.pairs for row in rows])
    prefixes = [
        []
        if isinstance(whole, ScoringFailure) or "step_scores" in whole[0].details
        else _prefixes(row.pairs[0])
        for row, whole in zip(rows, wholes, strict=True)
    ]
    return [*map(_from_steps, rows, score_groups(target, prefixes), wholes)]


def predict_by_length(row: LabelledRow) -> Prediction:
    lengths = np.array([response_characters(Pair.parse(pair)) for pair in row.pairs], dtype=np.float64)
    return Prediction(lengths, row.margins(lengths), {})


def _from_scores(row: LabelledRow, found: Sequence[Scored], is_absolute: bool) -> Prediction:
    served = scores_in(found)
    raw = np.array([each.details.get("raw", each.score) for each in found], dtype=np.float64)
    # Undoing a sigmoid keeps the order, and gives back the margins that it squashed. Transforms stay.
    is_squashed = all(math.isclose(sigmoid(before), after) for before, after in zip(raw, served, strict=True))
    scores = raw if is_squashed else served
    return Prediction(
        scores,
        row.margins(scores),
        {"scores": served.tolist()}
        | ({"raw": raw.tolist()} if (raw != served).any() else {})
        | _novelties(found),
        log_odds=row.margins(raw) if is_absolute else None,
        is_absolute=is_absolute,
        truncated=was_truncated(found),
    )


def _novelties(found: Sequence[Scored]) -> dict[str, Any]:
    novelties = [novelty_in(each.details) for each in found]
    return {"novelty": novelties} if any(each is not None for each in novelties) else {}


def _predict_comparisons(target: BatchingTarget, rows: Sequence[LabelledRow]) -> list[RowOutcome]:
    comparisons = [
        (row.pairs[better], row.pairs[worse])
        for row in rows
        for better, worse in zip(*row.comparisons, strict=True)
    ]
    results = iter(compare_groups(target, comparisons))
    return [_from_probabilities([*islice(results, len(row.comparisons[0]))]) for row in rows]


def _from_probabilities(found: Sequence[Compared | ScoringFailure]) -> RowOutcome:
    if failure := next((each for each in found if isinstance(each, ScoringFailure)), None):
        return failure
    comparisons = [each for each in found if isinstance(each, Compared)]
    saved = [each.prob_a for each in comparisons]
    probabilities = np.clip(np.array(saved, dtype=np.float64), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    log_odds = np.log(probabilities / (1 - probabilities))
    truncated = any(each.truncated for each in comparisons)
    return Prediction(
        _EMPTY, log_odds, {"prob_chosen": saved}, log_odds, is_absolute=False, truncated=truncated
    )


def _prefixes(pair: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the solution cut after each step but the last."""
    return [{**pair, "steps": pair["steps"][:end]} for end in range(1, len(pair["steps"]))]


def _from_steps(row: LabelledRow, prefixes: Outcome, solution: Outcome) -> RowOutcome:
    if isinstance(solution, ScoringFailure):
        return solution
    if isinstance(prefixes, ScoringFailure):
        return prefixes
    (whole,) = solution
    by_prefix = "step_scores" not in whole.details
    scores = scores_in([*prefixes, whole]) if by_prefix else np.array(whole.details["step_scores"])
    if len(scores) != (steps := len(row.pairs[0]["steps"])):
        return ScoringFailure("unaligned", f"the model scored {len(scores)} of the {steps} steps")
    saved: dict[str, Any] = {"step_scores": scores.tolist(), **_novelties([whole])}
    verdict = None
    if "first_faulty_step" in whole.details:
        saved["first_faulty_step"] = faulty = whole.details["first_faulty_step"]
        verdict = CLEAN if faulty is None else faulty
    return Prediction(
        scores,
        _EMPTY,
        saved,
        truncated=was_truncated([whole]),
        first_faulty_step=verdict,
        by_prefix=by_prefix,
    )

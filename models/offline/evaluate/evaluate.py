"""Computes the figures from models' predictions, all on the rows that every model could score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import cast

import numpy as np

from rewardserve.models.core.errors import RewardError
from rewardserve.models.offline.evaluate.calibration import Calibration, calibration_of
from rewardserve.models.offline.evaluate.labelled import LabelledRow
from rewardserve.models.offline.evaluate.novelty import NoveltyBin, accuracy_by_novelty
from rewardserve.models.offline.evaluate.predictions import (
    Coverage,
    ModelPredictions,
    Prediction,
    predict_by_length,
)
from rewardserve.models.offline.evaluate.shapes.base import Shape, ShapeStatistics
from rewardserve.models.offline.stats.best_of_n import best_of, sizes_to_draw
from rewardserve.models.offline.stats.estimates import (
    Estimate,
    Floats,
    clusters_of,
    mean,
    paired_difference,
    paired_p_value,
)

LONGER_WINS = "longer wins"


@dataclass(frozen=True)
class ScorerMetrics:
    """The figures of one way of scoring: a model, or the baseline that picks the longer response."""

    name: str
    figures: dict[str, Estimate]
    subsets: dict[str, dict[str, Estimate]]
    best_of_n: list[Estimate]


@dataclass(frozen=True)
class ModelMetrics(ScorerMetrics):
    """A model's figures, with its identity, coverage and calibration."""

    fingerprint: str
    kind: str
    coverage: Coverage
    calibration: Calibration | None
    step_threshold: float | None
    ties: int
    by_novelty: list[NoveltyBin]
    notes: list[str]


@dataclass(frozen=True)
class PairedTest:
    """A test of whether two scorers differ on the same rows."""

    first: str
    second: str
    difference: Estimate
    """The first's headline figure less the second's."""
    p_value: float | None


@dataclass(frozen=True)
class BestOfNBounds:
    """The results of a random pick and of a perfect one, which best-of-N is drawn against."""

    n: list[int]
    random: Estimate
    oracle: list[Estimate]


@dataclass(frozen=True)
class Evaluation:
    """Everything that `eval` reports. Its fields are the keys of the JSON report."""

    shape: str
    rows: int
    compared_rows: int
    prompts: int
    subsets: dict[str, int]
    headline: str
    chance: dict[str, float | None]
    """The value of each figure that guessing would get on these rows."""
    chance_by_subset: dict[str, dict[str, float | None]]
    models: list[ModelMetrics]
    longer_wins: ScorerMetrics | None
    best_of_n: BestOfNBounds | None
    comparisons: list[PairedTest]
    notes: list[str]


def evaluate(shape: Shape, rows: Sequence[LabelledRow], models: Sequence[ModelPredictions]) -> Evaluation:
    by_row = zip(*(model.predictions for model in models), strict=True)
    common = [at for at, row in enumerate(by_row) if all(isinstance(each, Prediction) for each in row)]
    if not common:
        counts = ", ".join(f"{model.name} {model.coverage.scored}" for model in models)
        raise RewardError(f"no row was scored by all the models (of {len(rows)}: {counts})")
    shared = _SharedRows(shape, [rows[at] for at in common])
    predictions = [[cast(Prediction, model.predictions[at]) for at in common] for model in models]
    measured = [shape.measure(shared.rows, each) for each in predictions]
    metrics = [*map(shared.model_metrics, models, predictions, measured)]
    names, longer_wins = [model.name for model in models], None
    if shape.has_candidates:
        lengths = [predict_by_length(row) for row in shared.rows]
        names.append(LONGER_WINS)
        measured.append(shape.measure(shared.rows, lengths))
        longer_wins = shared.metrics(LONGER_WINS, lengths, measured[-1])
    # Some rows define too little for the usual headline, as F1 without clean rows.
    figures = measured[0].figures
    headline = next((name for name, each in figures.items() if each.value is not None), "accuracy")
    headlines = zip(names, (each.figures[headline] for each in measured), strict=True)
    clusters = shared.clusters
    comparisons = [
        PairedTest(a, b, paired_difference(first, second, clusters), paired_p_value(first, second, clusters))
        for (a, first), (b, second) in combinations(headlines, 2)
    ]
    return Evaluation(
        shape=shape.name,
        rows=len(rows),
        compared_rows=len(common),
        prompts=int(clusters.max()) + 1,
        subsets=shared.subsets,
        headline=headline,
        chance={figure: shape.chance(shared.rows, figure) for figure in figures},
        chance_by_subset={subset: shared.chance_in(subset) for subset in shared.subsets},
        models=metrics,
        longer_wins=longer_wins,
        best_of_n=shared.bounds(),
        comparisons=comparisons,
        notes=shared.notes(),
    )


class _SharedRows:
    """The rows on which the models are compared."""

    def __init__(self, shape: Shape, rows: Sequence[LabelledRow]) -> None:
        self.rows = rows
        self.clusters = clusters_of(row.group for row in rows)
        counts = Counter(row.subset for row in rows)
        self.subsets = dict(sorted(counts.items())) if any(counts) else {}
        self._shape = shape
        self._labels: list[Floats] = [np.array(row.labels, dtype=np.float64) for row in rows]
        sizes = sizes_to_draw([len(row.labels) for row in rows]) if shape.best_of_n else []
        self._sizes = sizes if len(sizes) > 1 else []

    def metrics(
        self, name: str, predictions: Sequence[Prediction], statistics: ShapeStatistics
    ) -> ScorerMetrics:
        figures = statistics.figures
        subset_of = np.array([row.subset for row in self.rows])
        subsets = {
            subset: {
                figure: figures[figure].among(subset_of == subset).estimate(self.clusters)
                for figure in self._shape.by_subset
            }
            for subset in self.subsets
        }
        overall = {figure: each.estimate(self.clusters) for figure, each in figures.items()}
        return ScorerMetrics(name, overall, subsets, self._curve([each.scores for each in predictions]))

    def model_metrics(
        self, model: ModelPredictions, predictions: Sequence[Prediction], statistics: ShapeStatistics
    ) -> ModelMetrics:
        log_odds = [each.log_odds for each in predictions if each.log_odds is not None]
        notes = list(statistics.notes)
        if ties := sum(int((each.margins == 0).sum()) for each in predictions):
            total = sum(len(each.margins) for each in predictions)
            notes.append(f"{ties} of its {total} comparisons are ties.")
        if self._shape.needs_ranking and not predictions[0].is_absolute:
            notes.append("Its scores come from a tournament within each row, and have no calibration.")
        if log_odds and all(0 <= raw <= 1 for each in predictions for raw in each.saved.get("raw", [-1])):
            notes.append(
                "Its raw scores all lie from 0 to 1. If they are probabilities, its calibration is not that "
                "of /compare; evaluate it without transforms."
            )
        novelties, accuracy = [each.novelty for each in predictions], statistics.figures["accuracy"]
        return ModelMetrics(
            **vars(self.metrics(model.name, predictions, statistics)),
            fingerprint=model.fingerprint,
            kind=model.kind,
            coverage=model.coverage,
            calibration=calibration_of(log_odds, self.clusters),
            step_threshold=statistics.step_threshold,
            ties=ties,
            by_novelty=accuracy_by_novelty(self._shape, self.rows, novelties, accuracy, self.clusters),
            notes=notes,
        )

    def chance_in(self, subset: str) -> dict[str, float | None]:
        rows = [row for row in self.rows if row.subset == subset]
        return {figure: self._shape.chance(rows, figure) for figure in self._shape.by_subset}

    def bounds(self) -> BestOfNBounds | None:
        oracle = self._curve(self._labels)
        return BestOfNBounds(self._sizes, oracle[0], oracle) if oracle else None

    def notes(self) -> list[str]:
        notes = self._shape.caveats(self.rows)
        if (records := sum(len(row.where) for row in self.rows)) > len(self.rows):
            notes.append(f"{records} records were gathered by prompt into these {len(self.rows)} rows.")
        if self._shape.has_candidates and (tied := sum(not len(row.comparisons[0]) for row in self.rows)):
            notes.append(f"In {tied} row(s) no response is labelled above another, so accuracy omits them.")
        if self._sizes and (few := sum(len(row.labels) < self._sizes[-1] for row in self.rows)):
            notes.append(f"Best-of-N leaves out {few} row(s) with under {self._sizes[-1]} responses.")
        return notes

    def _curve(self, scores: Sequence[Floats]) -> list[Estimate]:
        def picked(n: int) -> list[float]:
            return [
                best_of(n, each, labels) if len(labels) >= self._sizes[-1] else np.nan
                for each, labels in zip(scores, self._labels, strict=True)
            ]

        is_share = self._shape.best_of_n == "accuracy"
        return [mean(picked(n), is_share=is_share).estimate(self.clusters) for n in self._sizes]

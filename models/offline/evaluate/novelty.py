"""Measures how a model's accuracy changes as the rows grow less like its reference data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from rewardserve.models.offline.evaluate.labelled import LabelledRow
from rewardserve.models.offline.evaluate.shapes.base import Shape
from rewardserve.models.offline.stats.estimates import Clusters, Estimate, Statistic

_EDGES = (0.0, 0.5, 0.8, 0.95, 1.0)


@dataclass(frozen=True)
class NoveltyBin:
    """The rows whose most unusual response has a novelty in one range, and the model's accuracy on them."""

    low: float
    high: float
    rows: int
    accuracy: Estimate
    chance: float | None


def accuracy_by_novelty(
    shape: Shape,
    rows: Sequence[LabelledRow],
    novelties: Sequence[float | None],
    accuracy: Statistic,
    clusters: Clusters,
) -> list[NoveltyBin]:
    """Leaves out the rows that have no novelty, and the ranges that have no rows."""
    place = np.array([-1 if each is None else np.digitize(each, _EDGES[1:-1]) for each in novelties])
    bins = []
    for at in np.unique(place[place >= 0]):
        inside = place == at
        estimate = accuracy.among(inside).estimate(clusters)
        chance = shape.chance([*compress(rows, inside)], "accuracy")
        bins.append(NoveltyBin(_EDGES[at], _EDGES[at + 1], int(inside.sum()), estimate, chance))
    return bins

"""Measures how unusual a hidden state is, beside the states of reference data.

Some usual data, such as short answers, lies far more thinly than the rest. A plain distance would call all of
it novel. So, as in the local outlier factor, a distance counts only as far as it exceeds its neighbours' own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

NEIGHBOURS = 10
_LEAST_SPREAD = 1e-3
"""As a share of the mean spread. A coordinate that hardly varies would otherwise magnify rounding."""


@dataclass(frozen=True)
class Landmarks:
    """A sample of the reference states, with each coordinate standardised by `mean` and `spread`."""

    mean: Tensor
    spread: Tensor
    points: Tensor
    spacing: Tensor
    """Each point's mean distance from its nearest neighbours among those of other prompts."""

    @classmethod
    def of(cls, states: Tensor, prompts: Tensor) -> "Landmarks":
        """`states` is [count, width], and `prompts` has a number for the prompt of each."""
        spread, mean = torch.std_mean(states, 0, correction=0)
        spread = spread.clamp(min=_LEAST_SPREAD * float(spread.mean()) or 1)
        points = (states - mean) / spread
        distances = torch.cdist(points, points).masked_fill(prompts[:, None] == prompts, torch.nan)
        nearest = distances.sort().values[:, :NEIGHBOURS]  # NaNs are sorted last.
        return cls(mean, spread, points, nearest.nanmean(1).nan_to_num())

    def measure(self, device: torch.device | str = "cpu") -> Callable[[Tensor], Tensor]:
        """Returns a function that gives the excess distances of states [rows, width], as [rows, 1]."""
        tensors = self.mean, self.spread, self.points, self.points.square().sum(1), self.spacing
        return partial(_excess_distances, *(each.to(device) for each in tensors))


def _excess_distances(
    mean: Tensor, spread: Tensor, points: Tensor, squared_lengths: Tensor, spacing: Tensor, states: Tensor
) -> Tensor:
    """Gives each state's mean distance from its nearest points, less the mean of their own spacing."""
    states = (states - mean) / spread
    # torch.cdist would copy all the points at each call.
    squares = torch.addmm(squared_lengths, states, points.T, alpha=-2) + states.square().sum(1, keepdim=True)
    nearest, which = squares.topk(min(NEIGHBOURS, len(points)), largest=False)
    return (nearest.clamp(min=0).sqrt() - spacing[which]).mean(1, keepdim=True)


@dataclass(frozen=True)
class StateSummary:
    """Where the reference states lie, and how unusual those of held-out prompts are beside them."""

    landmarks: Landmarks
    held_out: Tensor
    """The held-out states' excess distances, in rising order."""

    def novelty(self, excess: float) -> float:
        """Gives the share of the held-out excess distances that are below this one, interpolated."""
        return float(np.interp(excess, *self._curve, left=0, right=1))

    @cached_property
    def _curve(self) -> tuple[Any, Any]:
        count = len(self.held_out)
        return self.held_out.double().numpy(), (np.arange(count) + 0.5) / count

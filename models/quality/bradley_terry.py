"""Fits a linear reward to preferences between feature vectors."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rewardserve.models.errors import LoadError
from rewardserve.models.quality.preferences import accuracy

FOLDS = 5
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


@dataclass(frozen=True)
class Fit:
    weight: Tensor
    """[width], for features as they are. The training responses' mean reward is zero."""
    penalty: float
    held_out_accuracy: float


def fit_reward(chosen: Tensor, rejected: Tensor, prompts: Sequence[str], seed: int = 0) -> Fit:
    """Picks the L2 penalty with the least loss on held-out prompts, then fits on all the pairs."""
    responses = torch.cat([chosen, rejected]).double()
    spread = responses.std(0).clamp_min(1e-6)
    gaps = (chosen.double() - rejected.double()) / spread
    # A weight at right angles to the mean response centres the rewards with no need of a bias.
    mean = torch.nn.functional.normalize(responses.mean(0) / spread, dim=0)
    gaps -= torch.outer(gaps @ mean, mean)

    folds = assign_folds(prompts, seed)
    margins = {penalty: _held_out_margins(gaps, folds, penalty) for penalty in PENALTIES}
    best = min(PENALTIES, key=lambda penalty: float(softplus(-margins[penalty]).mean()))
    return Fit((_minimise(gaps, best) / spread).float(), best, accuracy(margins[best].tolist()))


def assign_folds(prompts: Sequence[str], seed: int) -> Tensor:
    """By prompt: pairs of one prompt share responses, so splitting them would leak the answers."""
    distinct = sorted(set(prompts))
    if len(distinct) < FOLDS:
        raise LoadError(f"fitting needs at least {FOLDS} different prompts, and there are {len(distinct)}")
    random.Random(seed).shuffle(distinct)
    fold_of = {prompt: index % FOLDS for index, prompt in enumerate(distinct)}
    return torch.tensor([fold_of[prompt] for prompt in prompts])


def _held_out_margins(gaps: Tensor, folds: Tensor, penalty: float) -> Tensor:
    margins = gaps.new_empty(len(gaps))
    for fold in range(FOLDS):
        held_out = folds == fold
        margins[held_out] = gaps[held_out] @ _minimise(gaps[~held_out], penalty)
    return margins


def _minimise(gaps: Tensor, penalty: float) -> Tensor:
    """The mean of -log sigmoid(gap . weight), plus penalty / 2 times the weight's squared length."""
    weight = gaps.new_zeros(gaps.shape[1])
    optimiser = torch.optim.LBFGS([weight], max_iter=300, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        margins = gaps @ weight
        weight.grad = penalty * weight - torch.sigmoid(-margins) @ gaps / len(gaps)
        return softplus(-margins).mean() + penalty / 2 * weight.square().sum()

    optimiser.step(loss)
    return weight

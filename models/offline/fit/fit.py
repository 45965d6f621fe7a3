"""Fits Bradley-Terry heads on a frozen backbone, and records how in the head's model card."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewardserve.models.checkpoints.fitted_head import FittedHead
from rewardserve.models.offline.data import DataError
from rewardserve.models.offline.data.examples import Example
from rewardserve.models.offline.data.preferences import REWARD, Preferences, accuracy
from rewardserve.models.offline.fit.bradley_terry import FOLDS, fit_reward, margins_of


@dataclass(frozen=True)
class FitJob:
    """The data and options of one fit. Making it raises DataError if the data cannot be fitted."""

    data: Preferences
    test: Preferences | None = None
    ensemble: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        names = ", ".join(self.data.pairs)
        if self.ensemble and len(self.data.pairs) > 1:
            raise DataError(f"an ensemble is fitted for one objective, and the data has {names}")
        for name, pairs in self.data.pairs.items():
            if (count := len({self.data.prompts[better] for better, _ in pairs})) < FOLDS:
                raise DataError(f"fitting needs pairs for at least {FOLDS} prompts, and {name} has {count}")
        if self.test is None:
            return
        if leaked := set(self.data.prompts) & set(self.test.prompts):
            raise DataError(f"{len(leaked)} prompt(s) of the test data are also in the training data")
        if {name for name, pairs in self.test.pairs.items() if pairs} != self.data.pairs.keys():
            raise DataError(f"the test data must have pairs for the same objectives: {names}")

    @property
    def examples(self) -> list[Example]:
        """The training responses, and then any test responses."""
        return self.data.responses + (self.test.responses if self.test else [])

    def run(self, states: Tensor) -> FittedHead:
        """Fits the heads to the examples' states. Their card has `training`, and any test's `evaluation`."""
        count = len(self.data.responses)
        weights, training, evaluation = [], {}, {}
        for name in self.data.pairs:
            weight, training[name] = self._fit(name, states[:count])
            weights.append(weight)
            if self.test:
                evaluation[name] = _evaluate(states[count:] @ weight.mean(0), self.test, name)
        used = {"rows": self.data.rows, "responses": count, "unused_responses": self.data.unused}
        made = {"subsets": sorted(set(self.data.subsets)), "seed": self.seed}
        card = {**self._outputs(), "training": {**used, **_summarised(training), **made}}
        return FittedHead(
            torch.cat(weights), card | ({"evaluation": _summarised(evaluation)} if self.test else {})
        )

    def _fit(self, name: str, states: Tensor) -> tuple[Tensor, dict[str, Any]]:
        pairs = self.data.pairs[name]
        prompts = [self.data.prompts[better] for better, _ in pairs]
        fit = fit_reward(states, torch.tensor(pairs), prompts, self.seed, self.ensemble)
        return fit.weight, {
            "pairs": len(pairs),
            "prompts": len(set(prompts)),
            "penalty": fit.penalty,
            "held_out_accuracy": fit.held_out_accuracy,
            "longer_wins": accuracy(self.data.length_margins(pairs)),
        }

    def _outputs(self) -> dict[str, Any]:
        if self.ensemble:
            return {"heads": "bootstrap", "labels": [f"head_{number}" for number in range(self.ensemble)]}
        if len(self.data.pairs) > 1:
            return {"heads": "objectives", "labels": list(self.data.pairs)}
        return {"heads": "single", "labels": [REWARD]}


def _summarised(by_objective: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Nests the figures by objective, unless there is only one."""
    first, *others = by_objective.values()
    return {"objectives": by_objective} if others else first


def _evaluate(rewards: Tensor, test: Preferences, name: str) -> dict[str, Any]:
    pairs = test.pairs[name]
    margins, lengths = margins_of(rewards, torch.tensor(pairs)).tolist(), test.length_margins(pairs)
    subsets = [test.subsets[better] for better, _ in pairs]

    def measure(subset: str | None) -> dict[str, float]:
        kept = [at for at, each in enumerate(subsets) if subset in (None, each)]
        return {
            "pairs": len(kept),
            "accuracy": accuracy([margins[at] for at in kept]),
            "longer_wins": accuracy([lengths[at] for at in kept]),
        }

    return {**measure(None), "subsets": {subset: measure(subset) for subset in sorted(set(subsets))}}

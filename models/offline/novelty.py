"""Summarises the hidden states of reference data, for a novelty file."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewardserve.models.checkpoints.novelty.measure import Landmarks, StateSummary
from rewardserve.models.core.pairs import Pair
from rewardserve.models.engine.inputs import HeadOutput
from rewardserve.models.offline.data import DataError
from rewardserve.models.offline.data.examples import Example
from rewardserve.models.offline.data.preferences import prompt_key
from rewardserve.models.offline.data.writing import to_json

FEWEST_PROMPTS = 5
ENOUGH_PROMPTS = 200
HELD_OUT_SHARE = 0.25
MOST_LANDMARKS = 1024
MOST_HELD_OUT = 4096


@dataclass(frozen=True)
class StateRecorder:
    """Reports the state itself, as `details["state"]`."""

    columns: int

    def load(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        return torch.nn.Identity()

    def details(self, row: HeadOutput) -> dict[str, Any]:
        return {"state": torch.tensor(row)}


@dataclass(frozen=True)
class ReferenceSplit:
    """Two samples of the distinct examples, by index, that have no prompt in common."""

    summarised: Mapping[int, int]
    """The number of each one's prompt."""
    held_out: Sequence[int]
    prompts: int

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "ReferenceSplit":
        """Holds out whole prompts, as a response lies close to the others to its prompt."""
        groups, rng = _distinct_by_prompt(examples), random.Random(0)
        if len(groups) < FEWEST_PROMPTS:
            raise DataError(f"novelty needs at least {FEWEST_PROMPTS} prompts, and there are {len(groups)}")
        groups = rng.sample(groups, len(groups))
        cut = round(len(groups) * HELD_OUT_SHARE)
        held_out = [at for group in groups[:cut] for at in group]
        others = [(at, prompt) for prompt, group in enumerate(groups[cut:]) for at in group]
        return cls(
            dict(rng.sample(others, min(len(others), MOST_LANDMARKS))),
            rng.sample(held_out, min(len(held_out), MOST_HELD_OUT)),
            len(groups),
        )

    def summarise(self, states: Tensor | Sequence[Tensor]) -> StateSummary:
        """`states` has a row for each of the examples."""
        summarised, held_out = (
            torch.stack([states[at] for at in part]) for part in (self.summarised, self.held_out)
        )
        landmarks = Landmarks.of(summarised, torch.tensor([*self.summarised.values()]))
        return StateSummary(landmarks, landmarks.measure()(held_out)[:, 0].sort().values)

    def notes(self) -> list[str]:
        made = f"For novelty, {len(self.summarised)} pairs were summarised and {len(self.held_out)} held out."
        rough = f"With {self.prompts} prompts, novelty is rough; {ENOUGH_PROMPTS} or more are better."
        return [made] if self.prompts >= ENOUGH_PROMPTS else [made, rough]


def _distinct_by_prompt(examples: Sequence[Example]) -> list[list[int]]:
    """Returns the indices of each prompt's distinct examples, whatever the order of the prompts."""
    by_prompt: dict[tuple[str, tuple[bytes, ...]], dict[str, int]] = {}
    for at, example in enumerate(examples):
        images = tuple(image.file for image in Pair.parse(example.pair).images)
        by_prompt.setdefault((prompt_key(example), images), {}).setdefault(_content(example), at)
    return [[*by_prompt[prompt].values()] for prompt in sorted(by_prompt)]


def _content(example: Example) -> str:
    return to_json({name: value for name, value in example.pair.items() if name not in ("id", "metadata")})

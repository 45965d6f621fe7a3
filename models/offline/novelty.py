"""Summarises the hidden states of reference data, for a novelty file."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rewardserve.models.checkpoints.novelty_file import StateSummary, nearest_distances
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
    """The indices of the distinct examples that are summarised, and of those of other prompts."""

    summarised: list[int]
    held_out: list[int]
    prompts: int

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "ReferenceSplit":
        """Holds out whole prompts, as a response lies close to the others to its prompt."""
        by_prompt: dict[tuple[str, tuple[bytes, ...]], dict[str, int]] = {}
        for at, example in enumerate(examples):
            images = tuple(image.file for image in Pair.parse(example.pair).images)
            by_prompt.setdefault((prompt_key(example), images), {}).setdefault(_content(example), at)
        if len(by_prompt) < FEWEST_PROMPTS:
            raise DataError(
                f"novelty needs at least {FEWEST_PROMPTS} prompts, and there are {len(by_prompt)}"
            )
        groups = [by_prompt[prompt] for prompt in random.Random(0).sample(sorted(by_prompt), len(by_prompt))]
        cut = round(len(groups) * HELD_OUT_SHARE)
        held_out, summarised = (
            [at for each in part for at in each.values()] for part in (groups[:cut], groups[cut:])
        )
        return cls(summarised, held_out, len(groups))

    def summarise(self, states: Tensor) -> StateSummary:
        """`states` has a row for each of the examples."""
        landmarks = choose_landmarks(states[self.summarised])
        return StateSummary(
            landmarks, nearest_distances(landmarks, states[self.held_out])[:, 0].sort().values
        )

    def notes(self) -> list[str]:
        made = f"For novelty, {len(self.summarised)} pairs were summarised and {len(self.held_out)} held out."
        rough = f"With {self.prompts} prompts it is rough; {ENOUGH_PROMPTS} or more are better."
        return [made] if self.prompts >= ENOUGH_PROMPTS else [made, rough]


def choose_landmarks(states: Tensor, most: int = MOST_LANDMARKS) -> Tensor:
    """Keeps all the states if it may. Otherwise it takes, each time, the one farthest from those taken."""
    units = normalize(states)
    if len(units) <= most:
        return units
    chosen, closeness = [0], units @ units[0]
    while len(chosen) < most:
        chosen.append(int(closeness.argmin()))
        closeness = torch.maximum(closeness, units @ units[chosen[-1]])
    return units[chosen]


def _content(example: Example) -> str:
    return to_json({name: value for name, value in example.pair.items() if name not in ("id", "metadata")})

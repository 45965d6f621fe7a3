"""Compares a fast path with plain transformers before it serves anything."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rewardserve.models.engine.reads import Read
from rewardserve.models.engine.scheduler import Runner
from rewardserve.models.engine.settings import EngineSettings

_STEM, _BRANCH = 20, 6


class SelfCheck:
    """Two passes over three sequences with a common stem: one shares it in the tree, one through the cache."""

    def __init__(self, model: PreTrainedModel, settings: EngineSettings, max_length: int) -> None:
        ids = np.random.default_rng(0).integers(model.config.vocab_size, size=_STEM + 3 * _BRANCH)
        sequences = [np.append(ids[:_STEM], branch)[:max_length] for branch in np.split(ids[_STEM:], 3)]
        self._reads = [Read(ids, range(max(len(ids) - _BRANCH, 0), len(ids))) for ids in sequences]
        self._expected = np.concatenate([_plain_states(model, read) for read in self._reads])
        self.tolerance = _tolerance(settings)

    def error_of(self, runner: Runner) -> float:
        """The mean relative distance between the runner's final states and the plain ones."""
        passes: list[Sequence[Read]] = [self._reads[:2], self._reads[2:]]
        states = np.concatenate([output for reads in passes for output in runner.start(reads).outputs()])
        runner.recover()
        distances = np.linalg.norm(states - self._expected, axis=1) / np.linalg.norm(self._expected, axis=1)
        return float(distances.mean())


@torch.inference_mode()
def _plain_states(model: PreTrainedModel, read: Read) -> np.ndarray:
    ids = torch.from_numpy(read.token_ids).long().to(model.device)
    states: Tensor = model(input_ids=ids[None], use_cache=False).last_hidden_state[0]
    return states.float().cpu().numpy()[read.positions]


def _tolerance(settings: EngineSettings) -> float:
    """Where activations are rounded, two right answers differ by about as much as the rounding does."""
    if settings.quantization in ("int8", "fp8"):
        return 0.3
    return 1e-3 if settings.dtype == "float32" else 0.1

"""Compares a prefix-tree backend with plain transformers before it serves anything."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.runners.base import Runner

_STEM, _BRANCH = 72, 6  # longer than the kernels' blocks of keys
_LOOSEST = 0.8  # unrelated states are about 1.4 apart


class SelfCheck:
    """Runs three sequences in two batches, so that their prefix is shared in the tree and then the cache."""

    def __init__(self, model: Any, settings: EngineSettings, max_length: int) -> None:
        random = np.random.default_rng(0)
        ids = random.integers(
            model.config.get_text_config().vocab_size, size=_STEM + 3 * _BRANCH, dtype=np.int32
        )
        branches = [np.append(ids[:_STEM], branch)[:max_length] for branch in np.split(ids[_STEM:], 3)]
        self._sequences = [EngineInput(ids, range(max(len(ids) - _BRANCH, 0), len(ids))) for ids in branches]
        self._expected = self._plain_states(model)
        self.tolerance = 1e-3 if settings.dtype == "float32" else 0.1
        if settings.quantization in ("int8", "fp8"):
            self.tolerance = min(0.1 + 1.5 * self._drift(model), _LOOSEST)

    def error_of(self, runner: Runner) -> float:
        batches = (self._sequences[:2], self._sequences[2:])
        states = np.concatenate([output for batch in batches for output in runner.start(batch).outputs()])
        runner.recover()
        return self._distance(states)

    def _distance(self, states: np.ndarray) -> float:
        distances = np.linalg.norm(states - self._expected, axis=1)
        return float((distances / np.linalg.norm(self._expected, axis=1)).mean())

    @torch.inference_mode()
    def _plain_states(self, model: Any) -> np.ndarray:
        """Runs transformers on all the sequences at once, as they are equally long."""
        ids = torch.from_numpy(np.stack([each.token_ids for each in self._sequences])).long().to(model.device)
        states = model(input_ids=ids, use_cache=False).last_hidden_state.float().cpu().numpy()
        return np.concatenate(states[:, self._sequences[0].positions])

    def _drift(self, model: Any) -> float:
        """Measures how far the plain model moves from itself when its embeddings change in their last bit.

        Eight-bit activations magnify any such change, layer by layer, so correct backends differ this much.
        """

        def nudge(_module: Any, _ids: Any, rows: Tensor) -> Tensor:
            signs = torch.randint(2, rows.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            return (rows * (1 + signs.to(rows.device) * 2**-7)).to(rows.dtype)

        with model.get_input_embeddings().register_forward_hook(nudge):
            return self._distance(self._plain_states(model))

"""Compares a backend that shares prefixes with plain transformers before it serves anything."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.prefix.stems import with_stems
from rewardserve.models.engine.runners.base import Runner

Prepare = Callable[[Sequence[EngineInput]], Sequence[EngineInput]]
"""Marks a call's inputs with what a runner has to know of the whole call. Any thread may call it."""

_STEM, _BRANCH = 72, 6  # longer than the kernels' blocks of keys
_LOOSEST = 0.8  # unrelated states are about 1.4 apart


class SelfCheck:
    """Runs three sequences in two batches, so that their prefix is shared in a batch and then the cache."""

    def __init__(
        self, model: Any, settings: EngineSettings, max_length: int, narrow_tolerance: float
    ) -> None:
        """`narrow_tolerance` is the distance that is allowed in 16 bits, however steady the model is."""
        random = np.random.default_rng(0)
        ids = random.integers(
            model.config.get_text_config().vocab_size, size=_STEM + 3 * _BRANCH, dtype=np.int32
        )
        stem = ids[: min(max(max_length - _BRANCH, 0), _STEM)]
        self._ids = np.stack([np.append(stem, branch)[:max_length] for branch in np.split(ids[_STEM:], 3)])
        rows = [self._ids[0], self._ids[1, : max(self._ids.shape[1] - 2, 1)], self._ids[2]]  # One is padded.
        self._sequences = [EngineInput(row, range(len(stem), len(row)), reusable=len(stem)) for row in rows]
        self._expected = self._plain_states(model)
        self.tolerance = 1e-3
        if settings.quantization in ("int8", "fp8", "w8a8"):
            self.tolerance = min(0.1 + 1.5 * self._drift(model), _LOOSEST)
        elif settings.dtype != "float32":
            self.tolerance = min(max(narrow_tolerance, 2 * self._drift(model)), _LOOSEST)

    def error_of(self, runner: Runner, prepare: Prepare) -> float:
        sequences = with_stems(prepare(self._sequences), least_saving=1)  # However little a fork saves.
        batches = (sequences[:2], sequences[2:])
        states = np.concatenate([output for batch in batches for output in runner.start(batch).outputs()])
        runner.recover()
        return self._distance(states)

    def _distance(self, states: np.ndarray) -> float:
        distances = np.linalg.norm(states - self._expected, axis=1)
        return float((distances / np.linalg.norm(self._expected, axis=1)).mean())

    @torch.inference_mode()
    def _plain_states(self, model: Any) -> np.ndarray:
        """Runs transformers on all the sequences at once, each followed by any tokens that it lacks."""
        ids = torch.from_numpy(self._ids).long().to(model.device)
        states = model(input_ids=ids, use_cache=False).last_hidden_state.float().cpu().numpy()
        return np.concatenate(
            [row[each.positions] for row, each in zip(states, self._sequences, strict=True)]
        )

    def _drift(self, model: Any) -> float:
        """Measures how far the plain model moves from itself when its embeddings change in their last bit.

        Eight-bit activations and the choice among experts magnify any such change, layer by layer, so
        correct backends differ this much.
        """

        def nudge(_module: Any, _ids: Any, rows: Tensor) -> Tensor:
            signs = torch.randint(2, rows.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            return (rows * (1 + signs.to(rows.device) * 2**-7)).to(rows.dtype)

        with model.get_input_embeddings().register_forward_hook(nudge):
            return self._distance(self._plain_states(model))

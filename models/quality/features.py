"""A frozen backbone's states, read where a stock classifier would read them."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.checkpoints.layouts.base import Layout, last_unpadded
from rewardserve.models.engine.hardware import settle
from rewardserve.models.engine.reads import Read
from rewardserve.models.engine.settings import EngineSettings
from rewardserve.models.errors import ModelFault
from rewardserve.models.options import Options
from rewardserve.models.pairs import Pair
from rewardserve.models.resources import Resources

_CACHE_VERSION = 1
_READS_BETWEEN_SAVES = 64
log = logging.getLogger(__name__)


class Features:
    def __init__(self, base: Layout, engine: EngineSettings, cache: Path | None = None) -> None:
        """With a `cache` folder, states are computed once, and an interrupted run carries on."""
        self._base = base
        self.engine = settle(engine, base.config)
        origin = digest_of([base.checkpoint.digest, self.engine.dtype, self.engine.quantization])[:16]
        self._cache = cache / f"v{_CACHE_VERSION}-{origin}" if cache else None
        self._states: dict[str, Tensor] = {}
        for part in self._cache.glob("*.safetensors") if self._cache else ():
            self._states.update(load_file(part))

    def of(self, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """[pairs, width]"""
        limit = self._base.max_length()
        encoder = self._base.make_encoder(limit)
        inputs = [encoder.encode(Pair.parse(pair), Options()).token_ids for pair in pairs]
        missing = sorted({tuple(ids) for ids in inputs if digest_of(ids) not in self._states})
        if missing:
            asyncio.run(self._compute(missing, limit))
        return torch.stack([self._states[digest_of(ids)] for ids in inputs])

    async def _compute(self, inputs: Sequence[Sequence[int]], limit: int) -> None:
        resources = Resources()
        backbone = resources.acquire(self._base, self.engine, limit)
        try:
            for start in range(0, len(inputs), _READS_BETWEEN_SAVES):
                batch = inputs[start : start + _READS_BETWEEN_SAVES]
                reads = [Read(ids, [last_unpadded(ids, self._base.pad_id)], reusable=0) for ids in batch]
                states = {}
                for ids, output in zip(batch, (await backbone.read(reads)).outputs, strict=True):
                    if isinstance(output, ModelFault):
                        raise output
                    states[digest_of(ids)] = torch.tensor(output[0])
                self._keep(states)
                log.info("read %d of %d responses", start + len(batch), len(inputs))
        finally:
            resources.release(backbone)

    def _keep(self, states: dict[str, Tensor]) -> None:
        self._states.update(states)
        if self._cache:
            self._cache.mkdir(parents=True, exist_ok=True)
            partial = self._cache / f"{digest_of(list(states))[:16]}.partial"
            save_file(states, partial)
            partial.replace(partial.with_suffix(".safetensors"))

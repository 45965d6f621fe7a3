"""Runs a batch as a prefix tree, and keeps recent prefixes for later batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import (
    Pack,
    QuerySpan,
    TreeBudget,
    build_pack,
    usable_from_cache,
)
from rewardserve.models.engine.prefix.pieces import Hold
from rewardserve.models.engine.prefix.pool import KeyValuePool
from rewardserve.models.engine.runners.base import StartedBatch
from rewardserve.models.engine.runners.heads import apply_heads, apply_heads_apart

TreeDecoder = Callable[[Pack], Tensor]
"""Returns the final states of a pack's `output_rows`, which other rows may follow."""

_BATCHES_BEFORE_SHRINKING = 16  # in which another call may come for a long prefix that was held
_CHEAP_SHARE = 0.125  # of a batch, for a prefix that is not worth a hold


class TreeSplitter:
    """Holds prefixes in the cache's own slots, and keeps the pools as large as that needs."""

    def __init__(self, cache: PrefixCache, budget: int, pools: Iterable[KeyValuePool]) -> None:
        self._cache = cache
        self._budget = budget
        self._pools = list(pools)
        self._batches_since_needed = 0

    def reach(self, sequence: EngineInput) -> int:
        if not self._budget < len(sequence) <= self._cache.most_held:
            return len(sequence)
        return usable_from_cache(sequence, self._cache) + self._budget

    def reserve(self, hold: Hold) -> bool:
        return self._cache.reserve(hold)

    def release(self, hold: Hold) -> None:
        self._cache.release(hold)

    def would_lose(self, tokens: int) -> bool:
        return max(self._cache.capacity, _CHEAP_SHARE * self._budget) < tokens <= self._cache.most_held

    def rest(self) -> None:
        if self._cache.size > self._cache.capacity:
            self._cache.shrink()
        self.fit_pools()

    def fit_pools(self) -> None:
        for pool in self._pools:
            pool.resize(self._cache.size)

    def shrink_if_unused(self, pack: Pack) -> None:
        longest_reused = int(pack.spans[:, QuerySpan._fields.index("cached")].max())
        needed = self._cache.holds or self.would_lose(longest_reused)
        self._batches_since_needed = 0 if needed else self._batches_since_needed + 1
        if self._batches_since_needed == _BATCHES_BEFORE_SHRINKING:
            self.rest()


@dataclass(frozen=True)
class TreeRunner:
    """The runner of the `fused` and `packed` backends."""

    decoder: TreeDecoder
    cache: PrefixCache
    budget: int
    round_rows: Callable[[int], int] = int
    """Rounds a row count up to one that the matmul kernels are ready for."""
    splitter: TreeSplitter | None = None
    heads_apart: bool = False
    """True if the heads' outputs have to be the same, bit for bit, in any batch."""

    def new_budget(self) -> TreeBudget:
        return TreeBudget(self.cache, self.budget)

    @torch.inference_mode()
    def start(self, sequences: Sequence[EngineInput]) -> StartedBatch:
        if any(sequence.model_kwargs for sequence in sequences):
            raise ValueError("a prefix tree takes token ids only")
        pack = build_pack(sequences, self.cache)
        if self.splitter:
            self.splitter.fit_pools()
        states = self.decoder(pack.padded(self.round_rows(len(pack.token_ids))))
        heads = apply_heads_apart if self.heads_apart else apply_heads
        started = heads(sequences, states, pack.outputs, pack.computed, pack.cached_tokens)
        self.cache.commit()
        if self.splitter:
            self.splitter.shrink_if_unused(pack)
        return started

    def recover(self) -> None:
        self.cache.clear()
        torch.cuda.empty_cache()

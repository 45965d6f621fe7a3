"""Cuts spans into equal tiles of work, for the attention kernels that take those."""

import logging
from contextlib import suppress
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels.agreement import agrees
from rewardserve.models.engine.kernels.portable import AttentionSpec, Kernels, KeyTables

logger = logging.getLogger(__name__)

LONG_RUN_PAIRS = 2048 * 2048
_TOLERANCE_ON_REAL_INPUTS = 0.05  # Their logits can be huge, which magnifies rounding.
Problem = tuple[Tensor, Tensor, Tensor, KeyTables, AttentionSpec]
"""The arguments of `Kernels.attend`."""


def cut_tiles(spans: Ints, group: int, columns: int) -> Ints:
    """Returns a row for each tile, the longest-running first: five fields of its span, then its first column.

    A span has one column for each query in each of the `group` heads that share a key head.
    """
    _, queries, position, *_ = spans.T
    counts = -(-queries * group // columns)
    owner = np.repeat(np.arange(len(spans)), counts)
    first_column = (np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]) * columns
    longest_first = np.argsort(-(position[owner] + first_column // group), kind="stable")
    return np.column_stack([spans[owner, :5], first_column])[longest_first].astype(np.int32)


class LongRunAttention(Protocol):
    """Another way to attend, for batches that have long runs of keys."""

    name: str
    least_pairs: int
    """The pairs of a query and a key above which a run counts as long."""

    def takes(self, spans: Ints) -> bool: ...

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor | None:
        """Returns None for a batch or a layer that it does not serve."""


class TiledKernels(Kernels):
    """Kernels whose attention goes tile by tile, unless a trial has found a faster way for long runs."""

    long_runs: LongRunAttention | None = None
    _confirmed: frozenset[tuple[int, ...]] = frozenset()

    def replays(self, spans: Ints) -> bool:
        return self.recordable and not (self.long_runs and self.long_runs.takes(spans))

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor:
        problem = (queries, keys_values, cache, tables, spec)
        faster = self._attend_to_long_runs(problem)
        if faster is not None and _size_class(tables.spans) in self._confirmed:
            return faster
        attended = queries.new_empty(queries.shape)
        self.attend_tiles(*problem, attended)
        if faster is not None and self._confirm(faster, attended, tables.spans):
            return faster
        return attended

    def _attend_to_long_runs(self, problem: Problem) -> Tensor | None:
        if not self.long_runs:
            return None
        try:
            return self.long_runs.attend(*problem)
        except torch.OutOfMemoryError:  # The tiles need no copy of the keys.
            logger.debug("%s ran out of memory", self.long_runs.name)
        except Exception:  # A library or a compiler may refuse a shape that the trial did not have.
            logger.warning("%s failed, and is no longer used", self.long_runs.name, exc_info=True)
            self.long_runs = None
        return None

    def _confirm(self, found: Tensor, expected: Tensor, spans: Ints) -> bool:
        """Compares the first result of each size with the tiles', as a library picks its kernel by size."""
        with suppress(torch.OutOfMemoryError):
            if agrees(found, expected, _TOLERANCE_ON_REAL_INPUTS):
                self._confirmed |= {_size_class(spans)}
                return True
            if self.long_runs and expected.isfinite().all():
                logger.warning("%s gave other results, and is no longer used", self.long_runs.name)
                self.long_runs = None
        return False

    def attend_tiles(
        self,
        queries: Tensor,
        keys_values: Tensor,
        cache: Tensor,
        tables: KeyTables,
        spec: AttentionSpec,
        attended: Tensor,
        log_sums: Tensor | None = None,
    ) -> None:
        """Fills the tiles' rows of `attended`, and of `log_sums` [rows, heads], the log-sum-exp."""
        raise NotImplementedError

    def own_long_runs(self) -> list[LongRunAttention]:
        """Returns these kernels' own candidates for `long_runs`."""
        return []


def _size_class(spans: Ints) -> tuple[int, ...]:
    _, queries, position, *_ = spans.max(0).tolist()
    return queries.bit_length(), position.bit_length(), len(spans) > 1

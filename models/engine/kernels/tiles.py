"""Cuts spans into equal tiles of work, for the attention kernels that take those."""

import logging
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels.portable import AttentionSpec, Kernels, KeyTables

logger = logging.getLogger(__name__)

LONG_RUN_PAIRS = 2048 * 2048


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

    def replays(self, spans: Ints) -> bool:
        return self.recordable and not (self.long_runs and self.long_runs.takes(spans))

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor:
        if self.long_runs:
            try:
                if (attended := self.long_runs.attend(queries, keys_values, cache, tables, spec)) is not None:
                    return attended
            except torch.OutOfMemoryError:  # The tiles need no copy of the keys.
                logger.debug("%s ran out of memory", self.long_runs.name)
            except RuntimeError:  # A library may refuse a shape that its trial did not have.
                logger.warning("%s failed, and is no longer used", self.long_runs.name, exc_info=True)
                self.long_runs = None
        attended = queries.new_empty(queries.shape)
        self.attend_tiles(queries, keys_values, cache, tables, spec, attended)
        return attended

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

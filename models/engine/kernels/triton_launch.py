"""Launches the kernels of triton_source.py."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels import triton_source
from rewardserve.models.engine.kernels.agreement import agrees
from rewardserve.models.engine.kernels.int8.triton_launch import narrow_by_row
from rewardserve.models.engine.kernels.portable import (
    FP8,
    AttentionSpec,
    Kernels,
    KeyTables,
    Norm,
    Rotation,
    Rows,
    ScaledRows,
)
from rewardserve.models.engine.kernels.tiles import LONG_RUN_PAIRS, LongRunAttention, TiledKernels, cut_tiles
from rewardserve.models.engine.kernels.triton_matmul import launch as matmuls
from rewardserve.models.engine.prefix.packing import QuerySpan

_HEADS_A_PROGRAM = 8


class Tiling(NamedTuple):
    """The launch parameters of the attention kernel."""

    columns: int
    keys: int
    warps: int
    stages: int


_WIDE_TILINGS = (Tiling(128, 64, 8, 3), Tiling(128, 128, 8, 2))


def _tiling_for(dtype: torch.dtype, head_width: int) -> Tiling:
    """Picks small tiles, for a tree's short branches. Wide rows leave no shared memory for prefetching."""
    if head_width > 256:
        return Tiling(16, 16, 4, 1)
    return Tiling(32, 32, 4, 1) if dtype == torch.float32 or head_width > 128 else Tiling(64, 32, 4, 3)


def _has_tensor_cores(device: torch.device) -> bool:
    """Triton uses none before Ampere, and then takes half a minute or more to compile a large tile."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


class TritonKernels(TiledKernels):
    """The Triton kernels for GPUs. One is run at once, so that a failure to compile shows at start."""

    name = "Triton"
    recordable = True
    narrows_to_int8 = True

    def __init__(self, device: torch.device, dtype: torch.dtype, *head_widths: int) -> None:
        self.tiling = _tiling_for(dtype, max(head_widths))
        self._takes_large_tiles = _has_tensor_cores(device) and dtype != torch.float32
        self.fused_matmuls = matmuls.TILINGS_TO_TRY if self._takes_large_tiles else ()
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self.gate(torch.zeros(1, 32, dtype=dtype, device=device), dtype)

    def downcast(self, rows: Tensor, dtype: torch.dtype) -> Rows:
        return _by_row(triton_source.downcast, (rows,), rows.shape[1], dtype)

    def add_and_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> Rows:
        return _by_row(triton_source.add_and_norm, (residual, update, *norm), residual.shape[1], dtype)

    def gate(self, gate_up: Tensor, dtype: torch.dtype) -> Rows:
        return _by_row(triton_source.gate, (gate_up,), gate_up.shape[1] // 2, dtype)

    def rotate(
        self, heads: Tensor, query_heads: int, key_heads: int, by: Rotation, norms: tuple[Norm, Norm] | None
    ) -> None:
        rows, _, width = heads.shape
        norming = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        grid = (rows, -(-(query_heads + key_heads) // _HEADS_A_PROGRAM))
        sizes = (query_heads, key_heads, width // 2, _HEADS_A_PROGRAM, _block(width // 2))
        triton_source.rotate[grid](heads, *by, *norming, *sizes, num_warps=2)

    def arrange(self, spans: Ints, group: int) -> Ints:
        return cut_tiles(spans, group, self.tiling.columns)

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
        _attend(self.tiling, self.fixed_order, queries, keys_values, cache, tables, spec, attended, log_sums)

    def own_long_runs(self) -> list[LongRunAttention]:
        has_room = self._takes_large_tiles and self.tiling.stages > 1  # in shared memory
        return [WideTiles(self.tiling, wide) for wide in _WIDE_TILINGS if has_room]


class FixedOrderTritonKernels(TritonKernels):
    """The Triton kernels with a matmul of their own, in which no row's bits depend on the batch."""

    name = "Triton, in a fixed order"
    fixed_order = True

    def __init__(self, device: torch.device, dtype: torch.dtype, *head_widths: int) -> None:
        if not _has_tensor_cores(device):
            raise ValueError("they need compute capability 8.0")
        super().__init__(device, dtype, *head_widths)

    def confirm(self, device: torch.device, dtype: torch.dtype, head_width: int) -> None:
        """Raises unless the matmul and the attention compile, and give torch's results."""
        generator = torch.Generator(device).manual_seed(0)
        random = partial(torch.randn, generator=generator, dtype=dtype, device=device)
        rows, cached = 70, 45
        inputs, weight = random(rows, 256), random(192, 256)
        spans = np.array([QuerySpan(0, rows, cached, 0, cached)], np.int32)
        mapping = np.concatenate([np.arange(cached), np.arange(rows)]).astype(np.int32)
        tables = KeyTables(spans, upload(self.arrange(spans, 2), device), upload(mapping, device))
        tensors = (
            random(rows, 2, head_width),
            random(rows, 2, 1, head_width),
            random(cached, 2, 1, head_width),
        )
        problem = (*tensors, tables, AttentionSpec(head_width**-0.5))
        with torch.cuda.device(device if device.type == "cuda" else -1):
            found = self.linear(weight, None)(inputs), self.attend(*problem)
        expected = inputs @ weight.T, Kernels().attend(*problem)
        if not all(map(partial(agrees, tolerance=0.03), found, expected)):
            raise ValueError("their results differ from torch's")

    def final_norm(self, states: Tensor, norm: Norm) -> Tensor:
        with torch.cuda.device(states.device if states.is_cuda else -1):
            return cast(Tensor, self.add_and_norm(states, None, norm, torch.float32))

    def can_multiply(self, weight: Tensor) -> bool:
        return True

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return partial(matmuls.linear, weight=weight, bias=bias)


class WideTiles:
    """Attends in large tiles where a span has many queries and keys, and in the usual ones elsewhere."""

    def __init__(self, usual: Tiling, wide: Tiling) -> None:
        self.name = f"Triton, in tiles of {wide.columns} by {wide.keys}"
        self.least_pairs = LONG_RUN_PAIRS
        self._usual, self._wide = usual, wide
        self._planned: tuple[Tensor, list[tuple[Tiling, Tensor]]] | None = None

    def takes(self, spans: Ints) -> bool:
        _, queries, position, *_ = spans[self._are_long(spans)].T.astype(np.int64)
        return bool(queries @ (position + queries) > self.least_pairs)

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor | None:
        if not self._planned or self._planned[0] is not tables.arranged:  # Layers share a batch's tables.
            self._planned = tables.arranged, self._plan(tables, queries.shape[1] // keys_values.shape[2])
        if not self._planned[1] or spec.window or spec.softcap or spec.sinks is not None:
            return None  # Those would be compiled apart, and the trial has not checked them.
        attended = queries.new_empty(queries.shape)
        for tiling, tiles in self._planned[1]:
            _attend(
                tiling, False, queries, keys_values, cache, replace(tables, arranged=tiles), spec, attended
            )
        return attended

    def _plan(self, tables: KeyTables, group: int) -> list[tuple[Tiling, Tensor]]:
        if not self.takes(tables.spans):
            return []
        are_long = self._are_long(tables.spans)
        return [
            (tiling, upload(cut_tiles(spans, group, tiling.columns), tables.arranged.device))
            for tiling, spans in (
                (self._wide, tables.spans[are_long]),
                (self._usual, tables.spans[~are_long]),
            )
            if len(spans)
        ]

    def _are_long(self, spans: Ints) -> NDArray[np.bool_]:
        _, queries, position, *_ = spans.T
        fills_tiles, has_many_keys = (
            2 * queries >= self._wide.columns,
            position + queries >= 8 * self._wide.keys,
        )
        return np.asarray(fills_tiles & has_many_keys)


def _attend(
    tiling: Tiling,
    fixed_order: bool,
    queries: Tensor,
    keys_values: Tensor,
    cache: Tensor,
    tables: KeyTables,
    spec: AttentionSpec,
    attended: Tensor,
    log_sums: Tensor | None = None,
) -> None:
    key_heads, width = keys_values.shape[2:]
    triton_source.attend[(len(tables.arranged) * key_heads,)](
        *(queries, keys_values, cache, spec.sinks, attended, log_sums, tables.arranged, tables.slot_mappings),
        *(queries.stride(0), keys_values.stride(0), spec.scale, fixed_order),
        *(queries.shape[1] // key_heads, key_heads, spec.window, spec.softcap),
        *(width, _block(width), tiling.columns, tiling.keys),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _block(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


def _by_row(kernel: Any, inputs: tuple[Any, ...], width: int, dtype: torch.dtype) -> Rows:
    if dtype == torch.int8:
        return narrow_by_row(kernel, inputs, width)
    rows = len(inputs[0])
    values = inputs[0].new_empty(rows, width, dtype=dtype)
    scales = inputs[0].new_empty(rows, 1, dtype=torch.float32) if dtype == FP8 else None
    block = _block(width)
    kernel[(rows,)](*inputs, values, scales, width, block, num_warps=min(max(block // 512, 1), 16))
    return values if scales is None else ScaledRows(values, scales)

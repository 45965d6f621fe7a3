"""Launches the kernels of triton_source.py."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels import triton_source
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
from rewardserve.models.engine.kernels.tiles import cut_tiles

_HEADS_A_PROGRAM = 8


class Tiling(NamedTuple):
    """The launch parameters of the attention kernel."""

    columns: int
    keys: int
    warps: int
    stages: int


def _tiling_for(dtype: torch.dtype, head_width: int) -> Tiling:
    """Picks small tiles, for a tree's short branches. Wide rows leave no shared memory for prefetching."""
    if head_width > 256:
        return Tiling(16, 16, 4, 1)
    return Tiling(32, 32, 4, 1) if dtype == torch.float32 or head_width > 128 else Tiling(64, 32, 4, 3)


class TritonKernels(Kernels):
    """The Triton kernels for GPUs. One is run at once, so that a failure to compile shows at start."""

    name = "Triton"
    recordable = True
    narrows_to_int8 = True

    def __init__(self, device: torch.device, dtype: torch.dtype, *head_widths: int) -> None:
        self.tiling = _tiling_for(dtype, max(head_widths))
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

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor:
        attended = queries.new_empty(queries.shape)
        key_heads, width = keys_values.shape[2:]
        triton_source.attend[(len(tables.arranged) * key_heads,)](
            *(queries, keys_values, cache, spec.sinks, attended, tables.arranged, tables.slot_mappings),
            *(queries.stride(0), keys_values.stride(0), spec.scale),
            *(queries.shape[1] // key_heads, key_heads, spec.window, spec.softcap),
            *(width, _block(width), self.tiling.columns, self.tiling.keys),
            num_warps=self.tiling.warps,
            num_stages=self.tiling.stages,
        )
        return attended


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

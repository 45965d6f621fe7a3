"""Launches the w8a8 kernels of triton_source.py."""

from typing import Any

import torch
from torch import Tensor

from rewardserve.models.engine.kernels.int8 import triton_source
from rewardserve.models.engine.kernels.int8.portable import Int8Matmul
from rewardserve.models.engine.kernels.int8.rotation import block_for, padded_width
from rewardserve.models.engine.kernels.portable import Rows, ScaledRows

_TILE_ROWS, _MOST_TILE_TERMS = 128, 128
_AMPLE_SHARED_MEMORY = ((8, 0), (9, 0), (10, 0))


class TritonInt8Matmul(Int8Matmul):
    """Scales the sums while they are in registers, where cuBLAS would write them out in 32 bits first."""

    name = "int8, Triton"
    narrows_as_kernels_do = True

    def __init__(self, device: torch.device) -> None:
        ample = device.type == "cuda" and torch.cuda.get_device_capability(device) in _AMPLE_SHARED_MEMORY
        self._tile_outputs = 256 if ample else 128

    def __call__(self, inputs: Rows, weight: ScaledRows, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        outputs, width = weight.values.shape
        with torch.cuda.device(weight.values.device if weight.values.is_cuda else -1):
            if not isinstance(inputs, ScaledRows):
                inputs = narrow_by_row(triton_source.narrow, (inputs.contiguous(),), inputs.shape[1])
            rows = len(inputs.values)
            results = inputs.values.new_empty(rows, outputs, dtype=dtype)
            tiles = -(-rows // _TILE_ROWS) * -(-outputs // self._tile_outputs)
            tiling = (_TILE_ROWS, self._tile_outputs, min(block_for(width), _MOST_TILE_TERMS))
            triton_source.matmul[(tiles,)](
                *inputs, *weight, bias, results, rows, width, outputs, *tiling, num_warps=8, num_stages=3
            )
        return results


def narrow_by_row(kernel: Any, inputs: tuple[Any, ...], width: int) -> ScaledRows:
    """Launches a kernel that computes one row in each program, and ends in `store_rotated`."""
    rows, padded = len(inputs[0]), padded_width(width)
    values = inputs[0].new_empty(rows, padded, dtype=torch.int8)
    scales = inputs[0].new_empty(rows, 1, dtype=torch.float32)
    block = 1 << (padded - 1).bit_length()
    kernel[(rows,)](*inputs, values, scales, width, block, num_warps=min(max(block // 512, 1), 16))
    return ScaledRows(values, scales)

"""Narrows rows to int8 after a Hadamard rotation, which spreads each large value over its whole block.

Inputs and weights are rotated alike, so their product is unchanged. Rotating twice multiplies by the block's
size, which the weights' scales take out again.
"""

import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.models.engine.kernels.portable import ScaledRows

INT8_MAX = 127.0
SMALLEST_BLOCK = 64
LARGEST_BLOCK = 512


def padded_width(width: int) -> int:
    """Rounds a width up to whole blocks. The added columns are zero before the rotation."""
    return -(-width // SMALLEST_BLOCK) * SMALLEST_BLOCK


def block_for(width: int) -> int:
    """Returns the largest block that needs no more padding than the smallest."""
    padded = padded_width(width)
    return min(padded & -padded, LARGEST_BLOCK)


def hadamard(rows: Tensor, block: int) -> Tensor:
    """Rotates each block by sums and differences, whose order no other row can change."""
    blocks = rows.reshape(-1, block)
    for _ in range(block.bit_length() - 1):
        even, odd = blocks[:, 0::2], blocks[:, 1::2]
        blocks = torch.cat([even + odd, even - odd], dim=1)
    return blocks.view(rows.shape)


def narrow_inputs(rows: Tensor) -> ScaledRows:
    return _rounded(hadamard(_padded(rows), block_for(rows.shape[1])))


def narrow_weight(weight: Tensor) -> ScaledRows:
    padded, block = _padded(weight), block_for(weight.shape[1])
    matrix = hadamard(torch.eye(block, device=weight.device), block) / block
    return _rounded((padded.reshape(-1, block) @ matrix).view(padded.shape))


def restore_inputs(rows: ScaledRows, width: int) -> Tensor:
    """Undoes `narrow_inputs`, except for its rounding."""
    block = block_for(width)
    return hadamard(rows.values * (rows.scales / block), block)[:, :width]


def _padded(rows: Tensor) -> Tensor:
    return functional.pad(rows.float(), (0, padded_width(rows.shape[1]) - rows.shape[1]))


def _rounded(rows: Tensor) -> ScaledRows:
    scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-12) / INT8_MAX
    return ScaledRows((rows * (1 / scales)).round_().to(torch.int8), scales)

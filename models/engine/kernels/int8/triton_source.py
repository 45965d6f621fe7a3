"""The GPU kernels of w8a8. See rotation.py and portable.py for what they compute."""

import triton
import triton.language as tl

from rewardserve.models.engine.kernels.int8 import rotation

INT8_MAX = tl.constexpr(rotation.INT8_MAX)
SMALLEST_BLOCK = tl.constexpr(rotation.SMALLEST_BLOCK)
MOST_STAGES = tl.constexpr(rotation.LARGEST_BLOCK.bit_length() - 1)
TILES_A_GROUP = tl.constexpr(8)


@triton.jit
def _butterfly(values, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """Turns each pair that lies STRIDE apart into its sum and difference. Reductions need no new layout."""
    pairs = tl.reshape(values, (BLOCK // (2 * STRIDE), 2, STRIDE))
    sums = tl.sum(pairs, 1, keep_dims=True)
    second = tl.arange(0, 2)[None, :, None] == 1
    return tl.reshape(tl.where(second, sums - 2 * pairs, sums), (BLOCK,))


@triton.jit
def store_rotated(out, scales, row, values, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Rotates and narrows a row that is in registers, and is zero beyond WIDTH."""
    PADDED: tl.constexpr = (WIDTH + SMALLEST_BLOCK - 1) // SMALLEST_BLOCK * SMALLEST_BLOCK
    for stage in tl.static_range(MOST_STAGES):
        if PADDED % (2 << stage) == 0:
            values = _butterfly(values, 1 << stage, BLOCK)
    nan_if_not_finite = tl.sum(values * 0.0, 0)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-12) / INT8_MAX + nan_if_not_finite
    tl.store(scales + row, scale)
    columns = tl.arange(0, BLOCK)
    steps = tl.floor(values * (1.0 / scale) + 0.5)
    tl.store(out + row * PADDED + columns, steps.to(tl.int8), columns < PADDED)


@triton.jit
def narrow(rows, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(rows + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    store_rotated(out, scales, row, values, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["row_count"])
def matmul(
    rows, row_scales, weight, weight_scales, bias, out, row_count,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_TERMS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    tile = tl.program_id(0)
    # Tiles that run together share their inputs in the second-level cache.
    down, right = tl.swizzle2d(
        tile // across, tile % across, tl.cdiv(row_count, TILE_ROWS), across, TILES_A_GROUP
    )
    row = down.to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = right.to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    read_row, read_output = tl.minimum(row, row_count - 1), tl.minimum(output, OUTPUTS - 1)
    term = tl.arange(0, TILE_TERMS)
    inputs = rows + read_row[:, None] * WIDTH + term[None, :]
    weights = weight + read_output[None, :] * WIDTH + term[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.int32)
    for _ in range(WIDTH // TILE_TERMS):
        sums = tl.dot(tl.load(inputs), tl.load(weights), sums, out_dtype=tl.int32)
        inputs += TILE_TERMS
        weights += TILE_TERMS
    results = sums.to(tl.float32) * tl.load(row_scales + read_row)[:, None]
    results *= tl.load(weight_scales + read_output)[None, :]
    if bias is not None:
        results += tl.load(bias + read_output)[None, :]
    real = (row < row_count)[:, None] & (output < OUTPUTS)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + output[None, :], results.to(out.dtype.element_ty), real)

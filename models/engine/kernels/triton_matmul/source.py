"""GPU matmuls of `inputs @ weight.T + bias`. One program sums all of an output's terms, in a fixed order."""

import triton
import triton.language as tl

_ROW_TILES_TOGETHER = tl.constexpr(8)  # Neighbouring programs then find each other's weights in the cache.


@triton.jit
def _tile(row_count, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr):
    """Returns this program's rows, and the number of its tile of columns."""
    band = tl.program_id(0) // (_ROW_TILES_TOGETHER * COLUMN_TILES)
    within = tl.program_id(0) % (_ROW_TILES_TOGETHER * COLUMN_TILES)
    height = tl.minimum(tl.cdiv(row_count, ROWS) - band * _ROW_TILES_TOGETHER, _ROW_TILES_TOGETHER)
    first_row = (band * _ROW_TILES_TOGETHER + within % height) * ROWS
    return (first_row + tl.arange(0, ROWS)).to(tl.int64), within // height


@triton.jit
def _products(
    inputs, squares, eps, PARTS: tl.constexpr, weight, bias, rows, outputs,
    WIDTH: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """If `squares` is given, it has PARTS sums for each row, with which the row's norm is finished."""
    terms = tl.arange(0, TERMS)
    left = inputs + rows[:, None] * WIDTH + terms[None, :]
    right = weight + outputs.to(tl.int64)[None, :] * WIDTH + terms[:, None]
    sums = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for first in range(0, WIDTH, TERMS):
        if WIDTH % TERMS == 0:
            a, b = tl.load(left + first), tl.load(right + first)
        else:
            a = tl.load(left + first, terms[None, :] < WIDTH - first, 0.0)
            b = tl.load(right + first, terms[:, None] < WIDTH - first, 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if squares is not None:
        total = tl.zeros((rows.shape[0],), tl.float32)
        for part in range(PARTS):
            total += tl.load(squares + rows * PARTS + part)
        sums *= tl.rsqrt(total / WIDTH + eps)[:, None]
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)[None, :]
    return sums


@triton.jit
def _paired_products(
    inputs, squares, eps, PARTS: tl.constexpr, weight, bias, rows, first, last, APART: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Returns the COLUMNS / 2 outputs from `first` on, and those that are APART further.

    They are multiplied side by side, so that each pair comes out in one thread's registers.
    """
    column = tl.arange(0, COLUMNS)
    outputs = tl.minimum(first + column // 2, last) + column % 2 * APART
    sums = _products(inputs, squares, eps, PARTS, weight, bias, rows, outputs, WIDTH, TERMS)
    return tl.split(tl.reshape(sums, (rows.shape[0], COLUMNS // 2, 2)))


@triton.jit(do_not_specialize=["row_count"])
def linear(
    inputs, squares, eps, PARTS: tl.constexpr, weight, bias, out, row_count,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    rows, tile = _tile(row_count, (OUTPUTS + COLUMNS - 1) // COLUMNS, ROWS)
    outputs = tile * COLUMNS + tl.arange(0, COLUMNS)
    read_rows, read_outputs = tl.minimum(rows, row_count - 1), tl.minimum(outputs, OUTPUTS - 1)
    sums = _products(inputs, squares, eps, PARTS, weight, bias, read_rows, read_outputs, WIDTH, TERMS)
    real = (rows < row_count)[:, None] & (outputs < OUTPUTS)[None, :]
    tl.store(out + rows[:, None] * OUTPUTS + outputs[None, :], sums.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["row_count"])
def added(
    inputs, squares, eps, PARTS: tl.constexpr, weight, bias, out, row_count, residual, norm, new_squares,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Adds the product to the residual, and stores that times the norm's weight, and the tile's squares."""
    TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    rows, tile = _tile(row_count, TILES, ROWS)
    outputs = tile * COLUMNS + tl.arange(0, COLUMNS)
    read_rows, read_outputs = tl.minimum(rows, row_count - 1), tl.minimum(outputs, OUTPUTS - 1)
    sums = _products(inputs, squares, eps, PARTS, weight, bias, read_rows, read_outputs, WIDTH, TERMS)
    places = rows[:, None] * OUTPUTS + outputs[None, :]
    real = (rows < row_count)[:, None] & (outputs < OUTPUTS)[None, :]
    sums = tl.where(real, sums + tl.load(residual + places, real, 0.0), 0.0)
    tl.store(residual + places, sums, real)
    tl.store(new_squares + rows * TILES + tile, tl.sum(sums * sums, 1), rows < row_count)
    tl.store(out + places, (sums * tl.load(norm + read_outputs)[None, :]).to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["row_count"])
def gated(
    inputs, squares, eps, PARTS: tl.constexpr, weight, bias, out, row_count,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Multiplies by the joined gate and up weights, and stores only the gated product."""
    HALF: tl.constexpr = COLUMNS // 2
    rows, tile = _tile(row_count, (OUTPUTS + HALF - 1) // HALF, ROWS)
    gates, ups = _paired_products(
        inputs, squares, eps, PARTS, weight, bias, tl.minimum(rows, row_count - 1), tile * HALF,
        OUTPUTS - 1, OUTPUTS, WIDTH, COLUMNS, TERMS,
    )  # fmt: skip
    outputs = tile * HALF + tl.arange(0, HALF)
    real = (rows < row_count)[:, None] & (outputs < OUTPUTS)[None, :]
    results = (gates * tl.sigmoid(gates) * ups).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * OUTPUTS + outputs[None, :], results, real)


@triton.jit(do_not_specialize=["row_count"])
def rotated(
    inputs, squares, eps, PARTS: tl.constexpr, weight, bias, out, row_count,
    cos, sin, query_norm, key_norm, head_eps,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Multiplies by the joined query, key and value weights, a head to a tile, and norms and rotates it."""
    HEADS: tl.constexpr = QUERY_HEADS + 2 * KEY_HEADS
    HALF: tl.constexpr = COLUMNS // 2
    rows, head = _tile(row_count, HEADS, ROWS)
    read_rows, element = tl.minimum(rows, row_count - 1), tl.arange(0, HALF)[None, :]
    first, second = _paired_products(
        inputs, squares, eps, PARTS, weight, bias, read_rows, head * COLUMNS, HEADS * COLUMNS, HALF,
        WIDTH, COLUMNS, TERMS,
    )  # fmt: skip
    if head < QUERY_HEADS + KEY_HEADS:
        if query_norm is not None:
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / COLUMNS + head_eps)
            first *= scale * _either(head < QUERY_HEADS, query_norm + element, key_norm + element)
            second *= scale * _either(
                head < QUERY_HEADS, query_norm + HALF + element, key_norm + HALF + element
            )
        angles = read_rows[:, None] * COLUMNS + element
        cosine, sine = tl.load(cos + angles), tl.load(sin + angles)
        first, second = first * cosine - second * sine, second * cosine + first * sine
    places, real = out + (rows[:, None] * HEADS + head) * COLUMNS + element, (rows < row_count)[:, None]
    tl.store(places, first.to(out.dtype.element_ty), real)
    tl.store(places + HALF, second.to(out.dtype.element_ty), real)


@triton.jit
def _either(choose_a, a, b):
    return tl.where(choose_a, tl.load(a), tl.load(b))

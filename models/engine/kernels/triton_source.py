"""GPU kernels. See portable.py for what each one computes.

Row counts are never arguments, so that no size of batch makes Triton compile again.
"""

import triton
import triton.language as tl

from rewardserve.models.engine.kernels.int8.triton_source import store_rotated

HIDDEN = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _store_row(out, scales, row, values, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    if out.dtype.element_ty == tl.int8:
        store_rotated(out, scales, row, values, WIDTH, BLOCK)
    else:
        if scales is not None:
            scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-12) / FP8_MAX
            tl.store(scales + row, scale)
            values = values * (1.0 / scale)
        columns = tl.arange(0, BLOCK)
        tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), columns < WIDTH)


@triton.jit
def _load_row(start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return tl.load(start + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def downcast(rows, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    _store_row(out, scales, row, _load_row(rows + row * WIDTH, WIDTH, BLOCK), WIDTH, BLOCK)


@triton.jit
def add_and_norm(residual, update, weight, eps, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    values = _load_row(residual + row * WIDTH, WIDTH, BLOCK)
    if update is not None:
        values += _load_row(update + row * WIDTH, WIDTH, BLOCK)
        _store_row(residual, None, row, values, WIDTH, BLOCK)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    _store_row(out, scales, row, values * scale * _load_row(weight, WIDTH, BLOCK), WIDTH, BLOCK)


@triton.jit
def gate(gate_up, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    gates = _load_row(gate_up + 2 * row * WIDTH, WIDTH, BLOCK)
    ups = _load_row(gate_up + (2 * row + 1) * WIDTH, WIDTH, BLOCK)
    _store_row(out, scales, row, gates * tl.sigmoid(gates) * ups, WIDTH, BLOCK)


@triton.jit
def rotate(
    heads, cos, sin, query_norm, key_norm, eps,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    element = tl.arange(0, BLOCK)[None, :]
    real = (head < QUERY_HEADS + KEY_HEADS) & (element < HALF)
    places = heads + (row * (QUERY_HEADS + 2 * KEY_HEADS) + head) * 2 * HALF + element
    first = tl.load(places, real, 0.0).to(tl.float32)
    second = tl.load(places + HALF, real, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        is_query = head < QUERY_HEADS
        first *= scale * _either_row(is_query, query_norm, key_norm, HALF, BLOCK)
        second *= scale * _either_row(is_query, query_norm + HALF, key_norm + HALF, HALF, BLOCK)
    cosine = _load_row(cos + row * 2 * HALF, HALF, BLOCK)[None, :]
    sine = _load_row(sin + row * 2 * HALF, HALF, BLOCK)[None, :]
    tl.store(places, (first * cosine - second * sine).to(heads.dtype.element_ty), real)
    tl.store(places + HALF, (second * cosine + first * sine).to(heads.dtype.element_ty), real)


@triton.jit
def _either_row(choose_a, a, b, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return tl.where(choose_a, _load_row(a, WIDTH, BLOCK)[None, :], _load_row(b, WIDTH, BLOCK)[None, :])


@triton.jit
def _absorb(
    sums, total, largest, queries, positions, start, end, source, stride, mapping, scale,
    WHOLE_BLOCKS: tl.constexpr, VALUES: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, stored=None, cached=None,
):  # fmt: skip
    """Folds the keys at positions [start, end) into a running softmax, in base 2.

    A key's row of `source` is its entry in `mapping`, or with no mapping its position. WHOLE_BLOCKS
    promises that the range is a multiple of KEYS, and lies before every query. If `stored` is given, it
    has the rows of the keys before position `cached`.
    """
    element = tl.arange(0, BLOCK)[None, :]
    for first in range(start, end, KEYS):
        key_positions = first + tl.arange(0, KEYS)
        rows = key_positions
        if not WHOLE_BLOCKS:
            rows = tl.minimum(rows, end - 1)
        if stored is not None:
            mapped = tl.load(mapping + rows).to(tl.int64)
            starts = tl.where(rows < cached, stored + mapped * (2 * VALUES), source + mapped * stride)
            if (
                WIDTH % 16 == 0
            ):  # The choice hides the alignment, without which keys load one value at a time.
                starts = tl.multiple_of(starts, 16)
            places = starts[:, None] + element
        else:
            if mapping is not None:
                rows = tl.load(mapping + rows)
            places = source + rows.to(tl.int64)[:, None] * stride + element
        if WIDTH == BLOCK:
            keys, values = tl.load(places), tl.load(places + VALUES)
        else:
            keys, values = (
                tl.load(places, element < WIDTH, 0.0),
                tl.load(places + VALUES, element < WIDTH, 0.0),
            )

        logits = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if SOFTCAP > 0:
            logits = SOFTCAP * LOG2_E * (2.0 * tl.sigmoid(logits * (2.0 * scale / SOFTCAP)) - 1.0)
        else:
            logits *= scale * LOG2_E
        if not WHOLE_BLOCKS:
            logits = tl.where(
                key_positions[None, :] <= tl.minimum(positions, end - 1)[:, None], logits, HIDDEN
            )
        if WINDOW > 0:
            logits = tl.where(key_positions[None, :] > positions[:, None] - WINDOW, logits, HIDDEN)

        peak = tl.maximum(largest, tl.max(logits, 1))
        weights = tl.exp2(logits - peak[:, None])
        carry = tl.exp2(largest - peak)
        total = total * carry + tl.sum(weights, 1)
        sums = tl.dot(weights.to(values.dtype), values, sums * carry[:, None], input_precision="ieee")
        largest = peak
    return sums, total, largest


@triton.jit(do_not_specialize_on_alignment=["tiles", "slot_mappings"])
def attend(
    all_queries, keys_values, store, sinks, out, log_sums, tiles, slot_mappings, query_stride, key_stride,
    scale, FIXED_ORDER: tl.constexpr,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Attends one tile (see tiles.py) in one key head for each program.

    With FIXED_ORDER, blocks of keys begin at fixed positions wherever the keys lie, and one loop runs them
    all. Hidden keys add nothing, so a query's sums are then the same in any tile.
    """
    tile = tiles + tl.program_id(0) // KEY_HEADS * 6
    key_head = tl.program_id(0) % KEY_HEADS
    row, count, position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    mapping, cached, first_column = slot_mappings + tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    if count == 0:
        return

    columns = first_column + tl.arange(0, COLUMNS)
    query = tl.minimum(columns // GROUP, count - 1)
    query_row = (row + query).to(tl.int64)[:, None]
    element = tl.arange(0, BLOCK)[None, :]
    within_row = (key_head * GROUP + columns % GROUP)[:, None] * WIDTH + element
    queries = tl.load(all_queries + query_row * query_stride + within_row, element < WIDTH, 0.0)
    positions = position + query

    earliest = position + first_column // GROUP
    end = position + tl.minimum((first_column + COLUMNS - 1) // GROUP + 1, count)
    start = tl.maximum(earliest - WINDOW + 1, 0) if WINDOW > 0 else 0
    uncached, own_start = tl.maximum(start, cached), tl.maximum(start, position)
    diagonal = own_start + (earliest - own_start) // KEYS * KEYS
    stored, fresh = store + key_head * WIDTH, keys_values + key_head * WIDTH
    own = fresh + (tl.load(mapping + position) - position).to(tl.int64) * key_stride

    sums = tl.zeros((COLUMNS, BLOCK), tl.float32)
    total = tl.zeros((COLUMNS,), tl.float32)
    largest = tl.full((COLUMNS,), HIDDEN / 2, tl.float32)  # above HIDDEN, so that hidden keys always weigh 0
    if sinks is not None:  # a sink is a first key with no value
        total += 1.0
        largest = tl.maximum(
            largest, tl.load(sinks + key_head * GROUP + columns % GROUP).to(tl.float32) * LOG2_E
        )
    VALUES: tl.constexpr = KEY_HEADS * WIDTH
    if FIXED_ORDER:
        sums, total, largest = _absorb(
            sums, total, largest, queries, positions, start // KEYS * KEYS, end, fresh, key_stride, mapping,
            scale, False, VALUES, WINDOW, SOFTCAP, WIDTH, BLOCK, KEYS, stored, cached,
        )  # fmt: skip
    else:
        sums, total, largest = _absorb(
            sums, total, largest, queries, positions, start, cached, stored, 2 * VALUES, mapping, scale,
            False, VALUES, WINDOW, SOFTCAP, WIDTH, BLOCK, KEYS,
        )  # fmt: skip
        sums, total, largest = _absorb(
            sums, total, largest, queries, positions, uncached, position, fresh, key_stride, mapping, scale,
            False, VALUES, WINDOW, SOFTCAP, WIDTH, BLOCK, KEYS,
        )  # fmt: skip
        sums, total, largest = _absorb(
            sums, total, largest, queries, positions, own_start, diagonal, own, key_stride, None, scale,
            True, VALUES, WINDOW, SOFTCAP, WIDTH, BLOCK, KEYS,
        )  # fmt: skip
        sums, total, largest = _absorb(
            sums, total, largest, queries, positions, diagonal, end, own, key_stride, None, scale,
            False, VALUES, WINDOW, SOFTCAP, WIDTH, BLOCK, KEYS,
        )  # fmt: skip

    real = (columns < count * GROUP)[:, None] & (element < WIDTH)
    results = (sums / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + query_row * (GROUP * VALUES) + within_row, results, real)
    if log_sums is not None:
        heads = (row + query).to(tl.int64) * (GROUP * KEY_HEADS) + key_head * GROUP + columns % GROUP
        tl.store(log_sums + heads, (largest + tl.log2(total)) * LN_2, columns < count * GROUP)

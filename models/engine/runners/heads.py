"""Applies the heads to a batch's final states, and copies each sequence's outputs to the host."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import EngineInput, Head, HeadOutput, Ints
from rewardserve.models.engine.prefix.pieces import Piece
from rewardserve.models.engine.runners.base import StartedBatch

_MOST_BLOCK_ROWS = 256


def apply_heads(
    sequences: Sequence[EngineInput], states: Tensor, rows: Ints, computed: list[int], cached_tokens: int = 0
) -> StartedBatch:
    """Starts the heads. `rows` has the row of `states` for every wanted position of every sequence."""
    rows_of = _rows_of(sequences, rows)
    by_head: dict[Head, list[int]] = {}
    for index, sequence in enumerate(sequences):
        by_head.setdefault(sequence.head, []).append(index)

    results = []
    for head, indices in by_head.items():
        wanted = upload(np.concatenate([rows_of[index] for index in indices]), states.device)
        next_ids = upload(np.concatenate([sequences[index].next_ids() for index in indices]), states.device)
        values = head(states[wanted].float(), next_ids.long())
        results.append((indices, values.float().to("cpu", non_blocking=True)))

    def outputs() -> list[HeadOutput]:
        by_index: dict[int, HeadOutput] = {}
        for indices, values in results:
            ends = np.cumsum([len(sequences[index].positions) for index in indices])
            by_index.update(zip(indices, np.split(values.numpy().copy(), ends[:-1]), strict=True))
        return [by_index[index] for index in range(len(sequences))]

    return _once_copied(outputs, states.device, computed, cached_tokens)


def apply_heads_apart(
    sequences: Sequence[EngineInput], states: Tensor, rows: Ints, computed: list[int], cached_tokens: int = 0
) -> StartedBatch:
    """Does as `apply_heads`, in such a way that no bit of an output depends on the batch or on any cut.

    A head is any torch code, whose order of summation may follow the shape of its input. So each position is
    given in a block whose size, and at a place in it, that its own sequence decides.
    """
    blocks = [list(_blocks_of(*each)) for each in zip(sequences, _rows_of(sequences, rows), strict=True)]
    tables = [block.table for own in blocks for block in own]
    on_device = iter(
        upload(np.hstack(tables), states.device).long().split([each.shape[1] for each in tables], 1)
    )
    results = [
        [
            (
                sequence.head(states[wanted].float(), next_ids).float().to("cpu", non_blocking=True),
                block.places,
            )
            for block, (wanted, next_ids) in zip(own, on_device, strict=False)
        ]
        for sequence, own in zip(sequences, blocks, strict=True)
    ]

    def outputs() -> list[HeadOutput]:
        return [np.concatenate([values.numpy()[places] for values, places in own]) for own in results]

    return _once_copied(outputs, states.device, computed, cached_tokens)


class _Block(NamedTuple):
    table: Ints
    """A row of `states` for each place, above the id that follows it. Unused places repeat a used one."""
    places: NDArray[np.intp]


def _blocks_of(sequence: EngineInput, rows: Ints) -> Iterator[_Block]:
    total, reads = len(rows), np.arange(len(rows))
    if isinstance(sequence, Piece) and len(sequence.reads):
        total, reads = len(sequence.split.whole.positions), sequence.reads
    size = math.ceil(total / math.ceil(total / _MOST_BLOCK_ROWS))
    columns, (numbers, places) = np.stack([rows, sequence.next_ids()]), np.divmod(reads, size)
    for number in dict.fromkeys(numbers.tolist()):
        used = numbers == number
        table = np.repeat(columns[:, used][:, :1], size, axis=1)
        table[:, places[used]] = columns[:, used]
        yield _Block(table, places[used])


def _rows_of(sequences: Sequence[EngineInput], rows: Ints) -> list[Ints]:
    return np.split(rows, np.cumsum([len(sequence.positions) for sequence in sequences])[:-1])


def _once_copied(
    outputs: Callable[[], list[HeadOutput]], device: torch.device, computed: list[int], cached_tokens: int
) -> StartedBatch:
    if device.type != "cuda":
        return StartedBatch(outputs, computed, cached_tokens)
    copied = torch.cuda.current_stream(device).record_event()

    def after_waiting() -> list[HeadOutput]:
        copied.synchronize()
        return outputs()

    return StartedBatch(after_waiting, computed, cached_tokens, still_running=True)

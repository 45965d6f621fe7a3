"""Applies the heads to a batch's final states, and copies each sequence's outputs to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import EngineInput, Head, HeadOutput, Ints
from rewardserve.models.engine.runners.base import StartedBatch


def apply_heads(
    sequences: Sequence[EngineInput], states: Tensor, rows: Ints, computed: list[int], cached_tokens: int = 0
) -> StartedBatch:
    """Starts the heads. `rows` has the row of `states` for every wanted position of every sequence."""
    rows_of = np.split(rows, np.cumsum([len(sequence.positions) for sequence in sequences])[:-1])
    by_head: dict[Head, list[int]] = {}
    for index, sequence in enumerate(sequences):
        by_head.setdefault(sequence.head, []).append(index)

    results = []
    for head, indices in by_head.items():
        wanted = upload(np.concatenate([rows_of[index] for index in indices]), states.device)
        next_ids = upload(np.concatenate([sequences[index].next_ids() for index in indices]), states.device)
        values = head(states[wanted].float(), next_ids.long())
        results.append((indices, values.float().to("cpu", non_blocking=True)))
    copied = torch.cuda.current_stream(states.device).record_event() if states.is_cuda else None

    def outputs() -> list[HeadOutput]:
        if copied is not None:
            copied.synchronize()
        by_index: dict[int, HeadOutput] = {}
        for indices, values in results:
            ends = np.cumsum([len(sequences[index].positions) for index in indices])
            by_index.update(zip(indices, np.split(values.numpy().copy(), ends[:-1]), strict=True))
        return [by_index[index] for index in range(len(sequences))]

    return StartedBatch(outputs, computed, cached_tokens, still_running=states.is_cuda)

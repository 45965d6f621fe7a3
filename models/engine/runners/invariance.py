"""Confirms at the start that a runner gives the same bits in any batch, as its kernels promise."""

import copy
from collections.abc import Sequence

import numpy as np

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.runners.base import Runner

_STEM, _BRANCH, _STRANGER = 75, 9, 60  # No count fills whole tiles, and together they exceed one.


def is_batch_invariant(runner: Runner, vocabulary: int, max_length: int) -> bool:
    """Runs a sequence alone, then from the cache, then beside another that computes its opening."""
    random = np.random.default_rng(0)
    ids, stranger = (
        random.integers(1, vocabulary, size=size, dtype=np.int32)[:max_length]
        for size in (_STEM + _BRANCH, _STRANGER)
    )
    stem = len(ids) * _STEM // (_STEM + _BRANCH)
    probe = EngineInput(ids, [len(ids) - 1], reusable=stem)
    others = [EngineInput([*ids[: stem // 2], 0], range(stem // 2 + 1)), EngineInput([0, *stranger[1:]], [0])]
    seen = {_bits(runner, [probe]), _bits(runner, [probe])}
    runner.recover()
    seen.add(_bits(runner, [*others, probe]))
    runner.recover()
    return len(seen) == 1


def _bits(runner: Runner, batch: Sequence[EngineInput]) -> bytes:
    return runner.start(batch).outputs()[-1].tobytes()


def adapted_alone(sequences: Sequence[EngineInput]) -> list[EngineInput]:
    """Marks the sequences that have an adapter to run alone, as torch sums its products in no fixed order."""
    marked = [copy.copy(sequence) if sequence.adapter else sequence for sequence in sequences]
    for sequence in marked:
        if sequence.adapter:
            sequence.alone = True
    return marked

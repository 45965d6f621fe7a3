"""Cuts a sequence that is too long for one batch into pieces, and joins their outputs again.

A piece is an ordinary input: the sequence up to a cut, read at the positions that no earlier piece read. Any
runner would give the right outputs for it. One that has a `Splitter` also holds its state at the cut, and so
computes only the tokens after that.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rewardserve.models.engine.inputs import EngineInput, HeadOutput, Ints
from rewardserve.models.engine.prefix.index import BYTES_PER_TOKEN

_private_ids = itertools.count()


@dataclass(frozen=True, eq=False)
class Hold:
    """One call's claim on the state of a prefix, which no eviction and no other call's failure may drop."""

    tokens: int
    """The longest prefix that it may come to hold."""


class Split:
    """One attempt at a sequence. If it is `private`, it shares no token with any other."""

    def __init__(self, whole: EngineInput, private: bool) -> None:
        self.whole = whole
        self.private = private
        self.key = whole.key
        if private:  # a first id that no token and no adapter has
            self.key = np.int32(~(next(_private_ids) % 2**31)).tobytes() + whole.key[BYTES_PER_TOKEN:]
        self.done = 0
        """The number of leading tokens that have been given to a batch."""
        self.computed = 0
        self._unread = len(whole.positions)
        self._outputs: HeadOutput | None = None

    def add(self, piece: "Piece", output: HeadOutput, computed: int) -> HeadOutput | None:
        """Takes a piece's outputs, and returns the whole sequence's once they are all there."""
        self.computed += computed
        if not len(piece.reads):
            return None
        if self._outputs is None:
            self._outputs = np.empty((len(self.whole.positions), *output.shape[1:]), output.dtype)
        self._outputs[piece.reads] = output
        self._unread -= len(piece.reads)
        return None if self._unread else self._outputs


class Piece(EngineInput):
    """The first `end` tokens of a sequence, of which earlier pieces have covered some.

    If it has a `hold`, that holds its first `reusable` tokens once it has run, or keeps a longer prefix.
    """

    def __init__(self, split: Split, end: int) -> None:
        whole = split.whole
        self.split = split
        self.covered = split.done
        self.hold: Hold | None = None
        self.is_last = end > whole.positions.max()
        self.reads = np.flatnonzero((whole.positions >= self.covered) & (whole.positions < end))
        """Which of the whole sequence's positions it reads."""
        positions, head = (
            (whole.positions[self.reads], whole.head) if len(self.reads) else ([end - 1], _nothing)
        )
        super().__init__(
            whole.token_ids[:end],
            positions,
            head,
            reusable=0 if split.private else min(whole.reusable, end),
            token_type_ids=whole.token_type_ids,
            adapter=whole.adapter,
            model_kwargs=whole.model_kwargs,
        )
        self.key = split.key[: end * BYTES_PER_TOKEN]

    def next_ids(self) -> Ints:
        whole = self.split.whole
        return whole.next_ids()[self.reads] if len(self.reads) else whole.token_ids[self.positions + 1]


def _nothing(states: Tensor, next_ids: Tensor) -> Tensor:
    return states[:, :0]

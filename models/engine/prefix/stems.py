"""Decides where a model's state is worth forking, and keeps the snapshots that are taken there.

A recurrent state cannot be cut back to an earlier token, as keys and values can. So the *stems*, the
prefixes that inputs will continue from, have to be chosen before any of a call is run.
"""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.prefix.index import BYTES_PER_TOKEN, common_tokens
from rewardserve.models.engine.prefix.pieces import Piece

_SHORTEST_RUN = 8  # tokens between one fork and the next
_CHANCE_OF_REUSE = 0.5  # of a prompt, by a later call
_MOST_OF_A_TREE = 1.15  # the tokens that a call should compute, over those that a prefix tree would
_LEAST_SHARE_SAVED = 0.05  # of a call's tokens by one more pass, so that a large call takes few
_MOST_RECENT = 512  # every lookup goes through them all


@dataclass(eq=False)
class Snapshot:
    """A model's state after the tokens in `key`."""

    key: bytes
    state: Any
    nbytes: int

    @property
    def length(self) -> int:
        return len(self.key) // BYTES_PER_TOKEN


@dataclass(eq=False)
class Stem:
    """A prefix that inputs continue from. It keeps its snapshot alive for as long as any of them waits."""

    length: int
    snapshot: Snapshot | None = None


class StemmedInput(EngineInput):
    """An input with its stems, shortest first."""

    def __init__(self, sequence: EngineInput) -> None:
        vars(self).update(vars(sequence))
        self.stems: list[Stem] = []


def stems_of(sequence: EngineInput) -> list[Stem]:
    """Returns the stems that lie within an input, which may be a piece of a longer one."""
    whole = _whole(sequence)
    stems = whole.stems if isinstance(whole, StemmedInput) else []
    private = isinstance(sequence, Piece) and sequence.split.private
    return [] if private else [stem for stem in stems if stem.length <= len(sequence)]


def drop_stems(sequence: EngineInput) -> None:
    """Lets a finished input's stems go, as a large call would otherwise hold all its snapshots."""
    if isinstance(whole := _whole(sequence), StemmedInput) and not is_cut(sequence):
        whole.stems = []


def is_cut(sequence: EngineInput) -> bool:
    return isinstance(sequence, Piece) and not sequence.is_last


def _whole(sequence: EngineInput) -> EngineInput:
    return sequence.split.whole if isinstance(sequence, Piece) else sequence


def can_fork(sequence: EngineInput) -> bool:
    return sequence.model_kwargs is None and sequence.token_type_ids is None


def with_stems(sequences: Sequence[EngineInput], least_saving: int) -> list[StemmedInput]:
    """Gives a call's inputs a stem wherever a further forward pass would save `least_saving` tokens.

    A small call settles for smaller savings, until it computes little more than a prefix tree would.
    """
    stemmed = [StemmedInput(sequence) for sequence in sequences]
    in_order = sorted(filter(can_fork, stemmed), key=lambda sequence: sequence.key)
    shared = sum(common_tokens(one.key, other.key) for one, other in itertools.pairwise(in_order))
    on_a_tree, least_now = sum(map(len, in_order)) - shared, float(least_saving)
    while _plan(in_order, least_now, least_saving) > _MOST_OF_A_TREE * on_a_tree:
        if least_now <= _LEAST_SHARE_SAVED * on_a_tree:
            break
        least_now /= 2
    return stemmed


def _plan(in_order: Sequence[StemmedInput], least_now: float, least_later: float) -> int:
    """Sets the stems that save enough in this call or a later one. Returns the tokens to be computed."""
    for sequence in in_order:
        sequence.stems = []
    groups, computed = [(each, 0) for each in _split_at(in_order, 0)], 0
    while groups:
        group, start = groups.pop()
        common = common_tokens(group[0].key, group[-1].key)
        for length, users in _candidates(group, common):
            least = least_now if users >= 1 else least_later
            if length - start >= _SHORTEST_RUN and (length - start) * users >= least:
                computed += length - start
                stem, start = Stem(length), length
                for sequence in group:
                    sequence.stems.append(stem)
        if group[0].key == group[-1].key:
            computed += len(group[0]) - start
        else:
            groups += [(each, start) for each in _split_at(group, common)]
    return computed


def _candidates(group: Sequence[StemmedInput], common: int) -> list[tuple[int, float]]:
    """Lists the lengths at which a group could fork, each with the number of inputs that would gain."""
    first, distinct = group[0], {sequence.key: sequence.first_read for sequence in group}
    # A later call may bring the same prompt, or continue an input that has none.
    prompt = first.reusable if first.reusable == len(first) else min(first.reusable, first.first_read)
    for_later = [(prompt, _CHANCE_OF_REUSE)] if prompt <= common else []
    if len(distinct) == 1:
        return for_later
    # The input that is read earliest computes the stem, so its reads may lie within it.
    shared = min(common, sorted(distinct.values())[1])
    return [*(each for each in for_later if prompt <= shared), (shared, len(distinct) - 1)]


def _split_at(in_order: Sequence[StemmedInput], position: int) -> list[list[StemmedInput]]:
    token = slice(position * BYTES_PER_TOKEN, (position + 1) * BYTES_PER_TOKEN)
    return [list(group) for _, group in itertools.groupby(in_order, lambda sequence: sequence.key[token])]


class Snapshots:
    """Finds every snapshot that a stem still holds, and itself holds the latest, up to a size in bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._alive: WeakValueDictionary[bytes, Snapshot] = WeakValueDictionary()
        self._recent: OrderedDict[bytes, Snapshot] = OrderedDict()
        self._recent_bytes = 0

    def get(self, key: bytes) -> Snapshot | None:
        return self._alive.get(key)

    def furthest(self, sequence: EngineInput) -> Snapshot | None:
        """Returns the last snapshot before an input's first read, as a snapshot has no final states."""
        usable = sequence.key[: sequence.first_read * BYTES_PER_TOKEN] if can_fork(sequence) else b""
        matches = [each for each in self._alive.values() if usable.startswith(each.key)]
        return max(matches, key=lambda each: each.length, default=None)

    def known_tokens(self, sequence: EngineInput) -> int:
        return snapshot.length if (snapshot := self.furthest(sequence)) else 0

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Makes a snapshot known for as long as the caller holds it. Returns an equal one if there is one."""
        return self._alive.setdefault(snapshot.key, snapshot)

    def refresh(self, snapshot: Snapshot) -> None:
        if snapshot.key in self._recent:
            self._recent.move_to_end(snapshot.key)

    def keep(self, snapshot: Snapshot) -> None:
        """Holds a snapshot as the most recently used, and lets the least recently used go."""
        if snapshot.nbytes > self._capacity:
            return
        if self._recent.pop(snapshot.key, None) is None:
            self._recent_bytes += snapshot.nbytes
        self._recent[snapshot.key] = snapshot
        while self._recent_bytes > self._capacity or len(self._recent) > _MOST_RECENT:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def clear(self, spared: Collection[Snapshot | None]) -> None:
        for snapshot in [each for each in self._alive.values() if each not in spared]:
            snapshot.state = None  # A stem may go on holding it.
            del self._alive[snapshot.key]
        self._recent.clear()
        self._recent_bytes = 0

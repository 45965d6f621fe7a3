"""The `forked` backend: runs a shared prompt once, and continues each response from a copy of its state."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from rewardserve.models.core.groups import places_by_key
from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels.portable import SHAPE_FREE_ATTENTION
from rewardserve.models.engine.prefix.index import BYTES_PER_TOKEN
from rewardserve.models.engine.prefix.pieces import Hold, Piece
from rewardserve.models.engine.prefix.stems import (
    Snapshot,
    Snapshots,
    Stem,
    can_fork,
    drop_stems,
    is_cut,
    stems_of,
)
from rewardserve.models.engine.runners.base import StartedBatch
from rewardserve.models.engine.runners.heads import apply_heads
from rewardserve.models.engine.runners.padded import PaddedRunner, identity_of
from rewardserve.models.engine.runners.resumable import ResumableModel, bytes_of


class _ForkBudget:
    """Fills a batch up to a budget of computed tokens, in which each stem counts once."""

    def __init__(self, snapshots: Snapshots, budget: int) -> None:
        self._snapshots = snapshots
        self._remaining = budget
        self._starts: dict[Hashable, int] = {}
        self._stems: set[bytes] = set()

    def admit(self, sequence: EngineInput) -> bool:
        stems = {sequence.key[: stem.length * BYTES_PER_TOKEN] for stem in stems_of(sequence)}
        planned = [len(key) // BYTES_PER_TOKEN for key in stems & self._stems]
        usable = [length for length in planned if length <= sequence.first_read]
        start = max([self._snapshots.known_tokens(sequence), *usable])
        end = self._starts.get(identity_of(sequence), len(sequence))  # A copy covers the rest.
        if self._starts and end - start > self._remaining:
            return False
        self._remaining = max(self._remaining - max(end - start, 0), 0)
        self._starts[identity_of(sequence)] = min(start, end)
        self._stems |= stems
        return True


class ForkSplitter:
    """Holds the snapshot at which a long input was last cut. Stems hold those that other inputs share."""

    def __init__(
        self, snapshots: Snapshots, budget: int, bytes_after: Callable[[int], int], room: int
    ) -> None:
        self.held: dict[Hold, Snapshot | None] = {}
        self._snapshots = snapshots
        self._budget = budget
        self._bytes_after = bytes_after
        self._room = room

    def reach(self, sequence: EngineInput) -> int:
        return self._snapshots.known_tokens(sequence) + self._budget if can_fork(sequence) else len(sequence)

    def reserve(self, hold: Hold) -> bool:
        if self.held and sum(self._bytes_after(each.tokens) for each in (hold, *self.held)) > self._room:
            return False
        self.held[hold] = None
        return True

    def release(self, hold: Hold) -> None:
        self.held.pop(hold, None)

    def would_lose(self, tokens: int) -> bool:
        return False

    def rest(self) -> None:
        """Does nothing, as a snapshot is freed when it is released."""

    def hand_over(self, sequence: EngineInput, reached: Snapshot | None) -> None:
        """Moves a piece's hold on to the snapshot that it has reached."""
        if isinstance(sequence, Piece) and sequence.hold and sequence.hold in self.held:
            self.held[sequence.hold] = None if sequence.is_last else reached


@dataclass
class _Reading:
    """One distinct input of a batch, on its way from snapshot to snapshot."""

    sequence: EngineInput
    """It is read wherever any of its copies is, in ascending order."""
    stems: Sequence[Stem]
    is_cut: bool
    """True if a later batch will continue from its end."""
    snapshot: Snapshot | None = None
    computed: int = 0
    states: list[Tensor] = field(default_factory=list)

    @property
    def start(self) -> int:
        return self.snapshot.length if self.snapshot else 0

    def take(self, states: Tensor, device: torch.device) -> None:
        """Keeps the wanted ones of the final states that follow the snapshot."""
        offsets = self.sequence.positions - self.start
        wanted = offsets[(offsets >= 0) & (offsets < len(states))]
        self.states.append(states[upload(wanted, states.device)].to(device))
        self.computed += len(states)


@dataclass(frozen=True)
class ForkedRunner:
    """Runs each stem alone, then all that follows one snapshot in passes padded on the right.

    Padding spoils a recurrent state, so no state is kept from a padded pass.
    """

    model: ResumableModel
    padded: PaddedRunner
    """Runs the inputs that continue from no snapshot."""
    snapshots: Snapshots
    splitter: ForkSplitter
    copy_bytes: int
    """The most memory for one pass's copies of a state."""

    def new_budget(self) -> _ForkBudget:
        return _ForkBudget(self.snapshots, self.padded.budget)

    def recover(self) -> None:
        self.snapshots.clear(spared=self.splitter.held.values())
        self.padded.recover()

    @sdpa_kernel(SHAPE_FREE_ATTENTION)
    @torch.inference_mode()
    def start(self, sequences: Sequence[EngineInput]) -> StartedBatch:
        copies = places_by_key(map(identity_of, sequences))
        readings = [_reading_of([sequences[index] for index in group]) for group in copies]
        cached_tokens = sum(
            max(self.snapshots.known_tokens(each.sequence) - each.sequence.covered, 0) for each in readings
        )
        self._run(readings)

        rows: list[NDArray[np.integer]] = [np.empty(0, np.int32)] * len(sequences)
        computed, offset = [0] * len(sequences), 0
        for reading, group in zip(readings, copies, strict=True):
            computed[group[0]] = reading.computed
            for index in group:
                rows[index] = offset + np.searchsorted(reading.sequence.positions, sequences[index].positions)
                self.splitter.hand_over(sequences[index], reading.snapshot)
                drop_stems(sequences[index])
            offset += len(reading.sequence.positions)
        states = torch.cat([part for reading in readings for part in reading.states])
        return apply_heads(sequences, states, np.concatenate(rows).astype(np.int32), computed, cached_tokens)

    def _run(self, readings: Sequence[_Reading]) -> None:
        following: dict[Snapshot | None, list[_Reading]] = {}
        for reading in sorted(readings, key=lambda reading: reading.sequence.first_read):
            reading.snapshot = self.snapshots.furthest(reading.sequence)
            if reading.snapshot:
                self.snapshots.refresh(reading.snapshot)
            self._run_stems(reading)
            if reading.start < len(reading.sequence) and reading.is_cut:
                self._advance(reading, len(reading.sequence))
            elif reading.start < len(reading.sequence):
                following.setdefault(reading.snapshot, []).append(reading)
        for snapshot, tails in following.items():
            self._run_tails(snapshot, tails)

    def _run_stems(self, reading: _Reading) -> None:
        for stem in reading.stems:
            key = reading.sequence.key[: stem.length * BYTES_PER_TOKEN]
            stem.snapshot = self.snapshots.get(key)
            if stem.snapshot is None and stem.length > reading.start:
                stem.snapshot = self._advance(reading, stem.length)
                self.snapshots.keep(stem.snapshot)

    def _advance(self, reading: _Reading, end: int) -> Snapshot:
        ids = upload(reading.sequence.token_ids[None, reading.start : end].copy(), self.model.device).long()
        states, state = self.model.run(
            ids, reading.snapshot.state if reading.snapshot else None, reading.start
        )
        reading.take(states[0], self.padded.output_device)
        key = reading.sequence.key[: end * BYTES_PER_TOKEN]
        reading.snapshot = self.snapshots.add(Snapshot(key, state, bytes_of(state)))
        return reading.snapshot

    def _run_tails(self, snapshot: Snapshot | None, readings: Sequence[_Reading]) -> None:
        if snapshot is None:
            wanted, _ = self.padded.read([reading.sequence for reading in readings])
            for reading, states in zip(readings, wanted, strict=True):
                reading.states, reading.computed = [states], len(reading.sequence)
            return
        in_rows = self.model.forks_into_rows and self.padded.may_pad
        most_rows = max(self.copy_bytes // max(snapshot.nbytes, 1), 1) if in_rows else 1
        waiting = sorted(readings, key=lambda reading: -len(reading.sequence))
        while waiting:
            tails = [reading.sequence.token_ids[snapshot.length :] for reading in waiting[:most_rows]]
            tails = tails[: self.padded.rows_in_pass([len(tail) for tail in tails])]
            table = np.stack([np.pad(tail, (0, len(tails[0]) - len(tail)), "edge") for tail in tails])
            states = self.model.run(upload(table, self.model.device).long(), snapshot.state, snapshot.length)[
                0
            ]
            for reading, tail, row in zip(waiting, tails, states, strict=False):
                reading.take(row[: len(tail)], self.padded.output_device)
            waiting = waiting[len(tails) :]


def _reading_of(copies: Sequence[EngineInput]) -> _Reading:
    merged = copy.copy(min(copies, key=lambda each: each.first_read))
    merged.positions = np.unique(np.concatenate([each.positions for each in copies]))
    stems = dict.fromkeys(stem for each in copies for stem in stems_of(each))
    return _Reading(merged, sorted(stems, key=lambda stem: stem.length), any(map(is_cut, copies)))

"""Queues the calls that wait for a device, and decides which of them go into the next batch."""

import itertools
import time
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from rewardserve.models.core.errors import ModelFault
from rewardserve.models.engine.inputs import EngineInput, EngineOutput, HeadOutput
from rewardserve.models.engine.prefix.index import common_tokens
from rewardserve.models.engine.prefix.pieces import Hold, Piece, Split
from rewardserve.models.engine.runners.base import BatchBudget, Splitter

_MOST_MISSED_BATCHES = 2  # batches in a row that the oldest call may be left out of
_MOST_SKIPPED_CALLS = 8  # calls whose next sequence does not fit, before a batch counts as full
_LEAST_HELD_SHARE = 0.25  # of a call's next sequence, for the prefix that it shares to be held for it


class Part(NamedTuple):
    """One of a batch's sequences: the job's own at `place`, or a piece of that."""

    job: "Job"
    place: int
    sequence: EngineInput

    @property
    def is_cut(self) -> bool:
        return isinstance(self.sequence, Piece) and not self.sequence.is_last


Batch = list[Part]


class Job:
    """One call's sequences, and the outputs that it has so far."""

    def __init__(self, sequences: Sequence[EngineInput], alone: bool = False) -> None:
        self.sequences = sequences
        order = [(sequence.adapter.number if sequence.adapter else 0, sequence.key) for sequence in sequences]
        self.waiting = deque(sorted(range(len(sequences)), key=order.__getitem__))
        self.waiting_tokens = sum(map(len, sequences))
        self.future: Future[EngineOutput] = Future()
        self.hold: Hold | None = None
        self.needs_hold = False
        self.splitter: Splitter | None = None
        """Set by the queue that the job joins."""
        self._longest = max(map(len, sequences), default=0)
        self._alone = {place for place, sequence in enumerate(sequences) if alone or sequence.alone}
        self._whole = set(self._alone)
        """The sequences that are never cut. A cut could change the last bits of those that come in alone."""
        self._split: Split | None = None  # of the first waiting sequence
        self._outputs: dict[int, HeadOutput | ModelFault] = {}
        self._computed_tokens = 0
        self._submitted = time.perf_counter()
        self.inference_seconds = 0.0

    def runs_alone(self, place: int) -> bool:
        return place in self._alone

    def reach(self, place: int, rest: EngineInput) -> int:
        """Returns where a batch of its own would cut what is left of a sequence, or else its length."""
        return self.splitter.reach(rest) if self.splitter and place not in self._whole else len(rest)

    def stop_cutting(self) -> None:
        self._whole = set(range(len(self.sequences)))
        self.release()

    def take(self, budget: BatchBudget, leads: bool) -> Batch:
        """Removes what fits in the budget from `waiting`. Only the job that leads a batch may cut a piece."""
        taken: Batch = []
        while self.waiting:
            place, first = self.waiting[0], leads and not taken
            if place in self._alone and not first:
                break
            rest = self._rest()
            if first and (end := self.reach(place, rest)) < len(rest):
                return self._cut(end, budget)
            if not budget.admit(rest):
                break
            taken.append(Part(self, place, rest))
            self._pop()
            if place in self._alone:
                break
        if taken:
            taken[-1] = self._keep_for_following(taken[-1])
        return taken

    def put_back(self, part: Part, alone: bool) -> None:
        """Makes a sequence wait again, to be run from its start."""
        self._abandon(part)
        self.waiting.insert(1 if self._split else 0, part.place)
        self.waiting_tokens += len(self.sequences[part.place])
        if alone:
            self._alone.add(part.place)

    def release(self) -> None:
        if self.splitter and self.hold:
            self.splitter.release(self.hold)
        self.hold = None

    def add_output(self, part: Part, output: HeadOutput, computed_tokens: int) -> None:
        self._computed_tokens += computed_tokens
        if not isinstance(piece := part.sequence, Piece):
            self._finish(part.place, output)
        elif (joined := piece.split.add(piece, output, computed_tokens)) is not None:
            self._finish(part.place, joined)

    def fail(self, part: Part, fault: ModelFault) -> None:
        self._abandon(part)
        self._finish(part.place, fault)

    def _rest(self) -> EngineInput:
        """Returns what is left of the first waiting sequence."""
        sequence = self.sequences[self.waiting[0]]
        if not self._split and self.splitter and self.waiting[0] in self._alone:
            self._split = Split(sequence, private=True)
        return Piece(self._split, len(sequence)) if self._split else sequence

    def _pop(self) -> None:
        self.waiting_tokens -= len(self.sequences[self.waiting.popleft()])
        self.waiting_tokens += self._split.done if self._split else 0
        self._split = None

    def _cut(self, end: int, budget: BatchBudget) -> Batch:
        if not self._reserve():
            return []
        place = self.waiting[0]
        split = self._split = self._split or Split(self.sequences[place], private=False)
        piece = Piece(split, end)
        budget.admit(piece)
        if piece.is_last:  # Nothing is read after the cut.
            self._pop()
            return [self._keep_for_following(Part(self, place, piece))]
        piece.hold, piece.reusable, self.needs_hold = self.hold, end, True
        self.waiting_tokens -= max(end - split.done, 0)
        split.done = max(end, split.done)
        return [Part(self, place, piece)]

    def _keep_for_following(self, last: Part) -> Part:
        """Has the prefix that the next waiting sequence shares kept, and held if the cache might lose it."""
        sequence, self.needs_hold = last.sequence, False
        if self.waiting and self.waiting[0] not in self._alone:
            following = self.sequences[self.waiting[0]]
            shared = common_tokens(sequence.key, following.key)
            sequence.reusable = max(sequence.reusable, shared)
            if (
                self.splitter
                and self.waiting[0] not in self._whole
                and shared >= _LEAST_HELD_SHARE * len(following)
            ):
                self.needs_hold = bool(self.hold) or (self.splitter.would_lose(shared) and self._reserve())
        if self.needs_hold and not isinstance(sequence, Piece):
            sequence = Piece(Split(sequence, private=False), len(sequence))
        if isinstance(sequence, Piece):
            sequence.hold = self.hold
        return last._replace(sequence=sequence)

    def _reserve(self) -> bool:
        if not self.hold and self.splitter and self.splitter.reserve(hold := Hold(self._longest)):
            self.hold = hold
        return bool(self.hold)

    def _abandon(self, part: Part) -> None:
        """Drops the pieces that were to follow this one."""
        if isinstance(part.sequence, Piece) and part.sequence.split is self._split:
            self._pop()
            self.needs_hold = False

    def _finish(self, place: int, output: HeadOutput | ModelFault) -> None:
        self._outputs[place] = output
        if len(self._outputs) < len(self.sequences):
            return
        queued = max(time.perf_counter() - self._submitted - self.inference_seconds, 0.0)
        outputs = [self._outputs[place] for place in range(len(self.sequences))]
        result = EngineOutput(outputs, self._computed_tokens, queued, self.inference_seconds)
        with suppress(InvalidStateError):  # the caller has gone
            self.future.set_result(result)


class _Entry(NamedTuple):
    waiting_tokens: int
    arrival: int
    last_batch: int
    """The last batch that the job was in, or that was made before it came."""
    job: Job


class JobQueue:
    """Orders calls by the tokens that they have left. The oldest goes first once it has been skipped twice.

    A batch costs time for the calls that it takes, not for the thousands that may wait behind them.
    Any thread may `add` and `withdraw`, but only one may call the other methods.
    """

    def __init__(self, splitter: Splitter | None = None) -> None:
        self._splitter = splitter
        self._added: deque[Job] = deque()
        self._withdrawn: deque[Job] = deque()
        self._oldest_first: OrderedDict[Job, _Entry] = OrderedDict()
        self._shortest_first: list[_Entry] = []
        self._holders: dict[Job, None] = {}
        self._arrivals = itertools.count()
        self._batches = 0
        self._overdue_took_all = False

    def __bool__(self) -> bool:
        return bool(self._added or self._oldest_first)

    def add(self, job: Job) -> None:
        job.splitter = self._splitter
        self._added.append(job)

    def withdraw(self, job: Job) -> None:
        if job.waiting:
            self._withdrawn.append(job)

    def next_batch(self, budget: BatchBudget) -> Batch:
        self._catch_up()
        batch: Batch = []
        served: list[_Entry] = []
        skipped = 0
        overdue = self._overdue()
        for entry in itertools.chain(overdue, (each for each in self._shortest_first if each not in overdue)):
            if taken := entry.job.take(budget, not batch):
                batch += taken
                served.append(entry)
                if entry.job.runs_alone(taken[0].place) or taken[0].is_cut:
                    break
            elif batch and (skipped := skipped + 1) == _MOST_SKIPPED_CALLS:
                break
        self._batches += 1
        self._overdue_took_all = bool(served) and all(entry in overdue for entry in served)
        for entry in served:
            self.update(entry.job)
        return batch

    def update(self, job: Job) -> None:
        """Puts a job whose waiting sequences have changed in its place, or out of the queue."""
        if job.hold:
            self._holders[job] = None
        if entry := self._oldest_first.get(job):
            self._remove_sorted(entry)
        if job.waiting and not job.future.done():
            self._enqueue(job, entry.arrival if entry else next(self._arrivals))
        elif entry:
            del self._oldest_first[job]

    def release_spent_holds(self) -> None:
        for job in [
            each for each in self._holders if each.future.done() or not (each.hold and each.needs_hold)
        ]:
            job.release()
            del self._holders[job]
        if not self:
            self.give_back_room()

    def give_back_room(self) -> None:
        """Frees the memory that holds took, unless one is still open."""
        if self._splitter and not any(job.hold for job in self._holders):
            self._splitter.rest()

    def _catch_up(self) -> None:
        # A job is added before it is withdrawn, so those counted here will all have been enqueued.
        withdrawn = len(self._withdrawn)
        for _ in range(len(self._added)):
            self._enqueue(self._added.popleft(), next(self._arrivals))
        for _ in range(withdrawn):
            if entry := self._oldest_first.pop(self._withdrawn.popleft(), None):
                self._remove_sorted(entry)

    def _overdue(self) -> list[_Entry]:
        """Returns the oldest call if it is overdue, and then those whose holds it may be waiting for.

        They never keep two batches in a row to themselves, which bounds the wait of a short call.
        """
        oldest = next(iter(self._oldest_first.values()), None)
        if not oldest or self._overdue_took_all or not self._has_missed_enough(oldest):
            return []
        holders = (self._oldest_first.get(job) for job in self._holders if job is not oldest.job)
        return [oldest, *(entry for entry in holders if entry and self._has_missed_enough(entry))]

    def _has_missed_enough(self, entry: _Entry) -> bool:
        return self._batches - entry.last_batch >= _MOST_MISSED_BATCHES

    def _enqueue(self, job: Job, arrival: int) -> None:
        entry = self._oldest_first[job] = _Entry(job.waiting_tokens, arrival, self._batches, job)
        insort(self._shortest_first, entry)

    def _remove_sorted(self, entry: _Entry) -> None:
        del self._shortest_first[bisect_left(self._shortest_first, entry)]

"""Turns concurrent calls into passes: splits the large, merges the small, and lets short work go first."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.engine.faults import device_lost, fault_from
from rewardserve.models.engine.prefixes import common_tokens
from rewardserve.models.engine.progress import progressed, working
from rewardserve.models.engine.reads import PassReport, Read, Readings
from rewardserve.models.errors import ModelFault, RequestError

logger = logging.getLogger(__name__)

Output = NDArray[np.float32]

_PATIENCE = 2  # passes in a row that the oldest call may be left out of
_MOST_MISFITS = 8  # calls whose next item does not fit, before a pass counts as full


@dataclass(frozen=True)
class StartedPass:
    outputs: Callable[[], list[Output]]
    """Waits for the device."""
    computed: list[int]
    cached_tokens: int = 0
    still_running: bool = False


class Tally(Protocol):
    def admit(self, read: Read) -> bool:
        """Count the read in if it fits. The first always does."""


class Runner(Protocol):
    def tally(self) -> Tally: ...

    def start(self, reads: Sequence[Read]) -> StartedPass: ...

    def recover(self) -> None:
        """Forget whatever a failed pass may have left behind."""


class _Job:
    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads = reads
        order = [(read.adapter.number if read.adapter else 0, read.key) for read in reads]
        self.waiting = deque(sorted(range(len(reads)), key=order.__getitem__))
        self.waiting_tokens = sum(map(len, reads))
        self.passed_over = 0
        self.future: Future[Readings] = Future()
        self._outputs: dict[int, Output | ModelFault] = {}
        self._computed_tokens = 0
        self._submitted = time.perf_counter()
        self.inference_seconds = 0.0

    def take(self, tally: Tally, most: int) -> list[int]:
        taken: list[int] = []
        while self.waiting and len(taken) < most and tally.admit(self.reads[self.waiting[0]]):
            taken.append(self.waiting.popleft())
            self.waiting_tokens -= len(self.reads[taken[-1]])
        if taken and self.waiting:
            last, following = self.reads[taken[-1]], self.reads[self.waiting[0]]
            last.reusable = max(last.reusable, common_tokens(last.key, following.key))
        return taken

    def answer(self, index: int, output: Output | ModelFault, computed_tokens: int = 0) -> None:
        self._outputs[index] = output
        self._computed_tokens += computed_tokens
        if len(self._outputs) < len(self.reads):
            return
        queued = max(time.perf_counter() - self._submitted - self.inference_seconds, 0.0)
        outputs = [self._outputs[index] for index in range(len(self.reads))]
        with suppress(InvalidStateError):  # the caller has gone
            self.future.set_result(Readings(outputs, self._computed_tokens, queued, self.inference_seconds))


_Batch = list[tuple[_Job, int]]


@dataclass(frozen=True)
class _Flight:
    batch: _Batch
    started: StartedPass
    since: float


class Scheduler:
    """Owns the one thread that uses the runner. An idle device never waits for a batch to fill."""

    def __init__(self, runner: Runner, *, one_item_a_pass: bool = False) -> None:
        self.observers: list[Callable[[PassReport], None]] = []
        self._runner = runner
        self._most_items = 1 if one_item_a_pass else 2**31
        self.broken = False
        self._jobs: list[_Job] = []
        self._unanswered: set[Future[Readings]] = set()
        self._changed = threading.Condition()
        self._closed = False
        self._last_landing = 0.0
        self._thread = threading.Thread(target=self._serve, name="rewardserve-device", daemon=True)
        atexit.register(self.close)  # a thread that is inside torch when Python ends aborts the process
        self._thread.start()

    @property
    def queued_tokens(self) -> int:
        return sum(job.waiting_tokens for job in list(self._jobs) if not job.future.cancelled())

    def submit(self, reads: Sequence[Read]) -> Future[Readings]:
        """Cancelling the future drops the reads that have not started."""
        job = _Job(reads)
        if not reads:
            job.future.set_result(Readings([]))
            return job.future
        with self._changed:
            if self.broken:
                raise device_lost()
            if self._closed:
                raise RequestError("closed", "this model has been closed")
            self._jobs.append(job)
            self._unanswered.add(job.future)
            job.future.add_done_callback(self._unanswered.discard)
            self._changed.notify()
        return job.future

    def stop(self) -> None:
        """Have the thread end once accepted work is done."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                with working():
                    self._run_passes()
        except Exception:  # the device is lost, or even recovering failed
            logger.exception("the device cannot be used any more")
            with self._changed:
                self.broken = True
                self._jobs = []
            for future in list(self._unanswered):
                with suppress(InvalidStateError):
                    future.set_exception(device_lost())
        del self._runner  # frees the weights
        atexit.unregister(self.close)

    def _run_passes(self) -> None:
        flying: _Flight | None = None
        while flying or self._jobs:
            # Starting the next pass before the last has landed keeps a GPU busy while we plan.
            batch = self._next_batch()
            following = self._launch(batch) if batch else None
            if flying:
                self._land(flying)
            flying = following
            if flying and not flying.started.still_running:
                self._land(flying)
                flying = None

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            return bool(self._jobs)

    def _next_batch(self) -> _Batch:
        tally = self._runner.tally()
        batch: _Batch = []
        misfits = 0
        for job in self._jobs_in_turn():
            if misfits < _MOST_MISFITS and (taken := job.take(tally, self._most_items - len(batch))):
                batch += [(job, index) for index in taken]
                job.passed_over = 0
            else:
                misfits += 1
                job.passed_over += 1
        self._drop_finished_jobs()
        return batch

    def _jobs_in_turn(self) -> list[_Job]:
        jobs = self._drop_finished_jobs()
        overdue = jobs[0] if jobs and jobs[0].passed_over >= _PATIENCE else None
        return sorted(jobs, key=lambda job: (job is not overdue, job.waiting_tokens))

    def _drop_finished_jobs(self) -> list[_Job]:
        with self._changed:
            self._jobs = [job for job in self._jobs if job.waiting and not job.future.cancelled()]
            return list(self._jobs)

    def _launch(self, batch: _Batch) -> _Flight | None:
        progressed()
        since = time.perf_counter()
        try:
            return _Flight(batch, self._runner.start([job.reads[index] for job, index in batch]), since)
        except Exception as error:
            fault = fault_from(error)
        self._isolate(batch, fault)  # outside the handler, whose traceback holds the pass's tensors
        return None

    def _land(self, flight: _Flight) -> None:
        try:
            outputs = flight.started.outputs()
        except Exception as error:
            self._isolate(flight.batch, fault_from(error))
            return
        self._account_for(flight)
        non_finite: _Batch = []
        for (job, index), output, computed in zip(
            flight.batch, outputs, flight.started.computed, strict=True
        ):
            if np.isfinite(output).all():
                job.answer(index, output, computed)
            else:
                non_finite.append((job, index))
        if not non_finite:
            return
        # A NaN can reach sound items through a prefix that they share with it, in this pass or in the cache.
        alone = len(flight.batch) == 1 and not flight.started.cached_tokens
        message = "the model gave a non-finite value; if the dtype is float16, try bfloat16 or float32"
        self._isolate(non_finite, ModelFault("non_finite", message), retry=not alone)

    def _isolate(self, batch: _Batch, fault: ModelFault, *, retry: bool = False) -> None:
        """Run a failed batch again by halves, until only the items that fail alone are left."""
        self._runner.recover()
        if len(batch) == 1 and not retry:
            job, index = batch[0]
            job.answer(index, fault)
            return
        middle = len(batch) // 2
        for half in (batch[:middle], batch[middle:]):
            if half and (flight := self._launch(half)):
                self._land(flight)

    def _account_for(self, flight: _Flight) -> None:
        now = time.perf_counter()
        seconds = now - max(flight.since, self._last_landing)
        self._last_landing = now
        for job in {job for job, _ in flight.batch}:
            job.inference_seconds += seconds
        started = flight.started
        report = PassReport(len(flight.batch), sum(started.computed), started.cached_tokens, seconds)
        for observer in self.observers:
            try:
                observer(report)
            except Exception:
                logger.exception("a pass observer failed")

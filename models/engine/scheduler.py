"""Turns concurrent calls into batches: splits the large, merges the small, and lets short work go first."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rewardserve.models.core.errors import ModelFault, RequestError
from rewardserve.models.core.watchdog import progressed, working
from rewardserve.models.engine.faults import device_lost, fault_from
from rewardserve.models.engine.inputs import BatchReport, EngineInput, EngineOutput
from rewardserve.models.engine.jobs import Batch, Job, JobQueue, Part
from rewardserve.models.engine.prefix.pieces import Piece
from rewardserve.models.engine.runners.base import Runner, StartedBatch, splitter_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _InFlight:
    batch: Batch
    started: StartedBatch
    since: float


class Scheduler:
    """Runs batches on the one thread that uses the runner. An idle device never waits for one to fill."""

    def __init__(self, runner: Runner, *, one_per_batch: bool = False) -> None:
        self.observers: list[Callable[[BatchReport], None]] = []
        self._runner = runner
        self._splitter = splitter_of(runner)
        self._one_per_batch = one_per_batch
        self.broken = False
        self._jobs = JobQueue(self._splitter)
        self._unfinished: dict[Future[EngineOutput], Job] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._last_collected = 0.0
        self._thread = threading.Thread(target=self._serve, name="rewardserve-device", daemon=True)
        atexit.register(self.close)  # a thread that is inside torch when Python ends aborts the process
        self._thread.start()

    @property
    def queued_tokens(self) -> int:
        return sum(job.waiting_tokens for job in list(self._unfinished.values()))

    def submit(self, sequences: Sequence[EngineInput]) -> Future[EngineOutput]:
        """Queues a call. Cancelling the future drops all that is not yet in a batch."""
        job = Job(sequences, self._one_per_batch)
        if not sequences:
            job.future.set_result(EngineOutput([]))
            return job.future
        with self._changed:
            if self.broken:
                raise device_lost()
            if self._closed:
                raise RequestError("closed", "this model has been closed")
            self._unfinished[job.future] = job
            job.future.add_done_callback(self._forget)
            self._jobs.add(job)
            self._changed.notify()
        return job.future

    def stop(self) -> None:
        """Tells the thread to end once the accepted work is done."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _forget(self, future: Future[EngineOutput]) -> None:
        self._jobs.withdraw(self._unfinished.pop(future))

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                with working():
                    self._run_batches()
        except Exception:  # the device is lost, or even recovering failed
            logger.exception("the device cannot be used any more")
            with self._changed:
                self.broken = True
            for future in list(self._unfinished):
                with suppress(InvalidStateError):
                    future.set_exception(device_lost())
        self._jobs = JobQueue()
        del self._runner, self._splitter  # frees the weights
        atexit.unregister(self.close)

    def _run_batches(self) -> None:
        running: _InFlight | None = None
        while running or self._jobs:
            # Starting the next batch before collecting the last keeps a GPU busy while we build it.
            batch = self._jobs.next_batch(self._runner.new_budget())
            following = self._launch(batch) if batch else None
            self._jobs.release_spent_holds()
            if running:
                self._collect(running)
            running = following
            # A batch that is launched behind a piece would be one more for a short call to wait for.
            if running and (not running.started.still_running or running.batch[0].is_cut):
                self._collect(running)
                running = None
        self._jobs.release_spent_holds()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            return bool(self._jobs)

    def _launch(self, batch: Batch) -> _InFlight | None:
        progressed()
        since = time.perf_counter()
        try:
            return _InFlight(batch, self._runner.start([part.sequence for part in batch]), since)
        except Exception as error:
            fault = fault_from(error)
        self._isolate(batch, fault)  # outside the handler, whose traceback holds the batch's tensors
        return None

    def _collect(self, running: _InFlight) -> None:
        batch, started = running.batch, running.started
        try:
            outputs = started.outputs()
        except Exception as error:
            self._distrust(batch, fault_from(error), own_fault=len(batch) == 1)
            return
        self._report(running)
        non_finite: Batch = []
        for part, output, computed in zip(batch, outputs, started.computed, strict=True):
            if np.isfinite(output).all():
                part.job.add_output(part, output, computed)
            else:
                non_finite.append(part)
        if not non_finite:
            return
        # A NaN can reach sound items through a prefix that they share with it, in the batch or the cache.
        own_fault = len(batch) == 1 and _shared_nothing(batch[0], started)
        message = "the model gave a non-finite value; if the dtype is float16, try bfloat16 or float32"
        self._distrust(non_finite, ModelFault("non_finite", message), own_fault)

    def _distrust(self, batch: Batch, fault: ModelFault, own_fault: bool) -> None:
        """Deals with sequences that ran, but whose outputs and kept prefixes cannot be used."""
        for part in batch:
            part.job.release()
        if own_fault or not self._splitter:
            self._isolate(batch, fault, retry=not own_fault)
            return
        self._runner.recover()
        for part in batch:  # Other calls' holds outlive `recover`, so sharing nothing has to be asked for.
            self._put_back(part, alone=True)

    def _isolate(self, batch: Batch, fault: ModelFault, *, retry: bool = False) -> None:
        """Runs a failed batch again by halves, until only the sequences that fail alone are left."""
        self._runner.recover()
        if len(batch) == 1 and not retry:
            self._fail(batch[0], fault)
            return
        middle = len(batch) // 2
        for half in (batch[:middle], batch[middle:]):
            waiting = deque(part for part in half if not part.job.future.done())
            while waiting:
                if (again := self._refill(waiting)) and (running := self._launch(again)):
                    self._collect(running)

    def _fail(self, part: Part, fault: ModelFault) -> None:
        if fault.code == "out_of_memory" and part.job.hold:
            # A hold keeps every layer's keys and values, so a whole sequence may need less than its pieces.
            part.job.stop_cutting()
            self._put_back(part, alone=False)
            self._jobs.give_back_room()
        else:
            part.job.fail(part, fault)
            self._jobs.update(part.job)

    def _refill(self, waiting: deque[Part]) -> Batch:
        """Takes what fits in a batch now that the cache is empty. What has to be cut goes back to wait."""
        first = waiting[0]
        if first.job.reach(first.place, first.sequence) < len(first.sequence):
            self._put_back(waiting.popleft(), alone=False)
            return []
        budget, batch = self._runner.new_budget(), []
        while waiting and budget.admit(waiting[0].sequence):
            batch.append(waiting.popleft())
        return batch

    def _put_back(self, part: Part, alone: bool) -> None:
        part.job.put_back(part, alone)
        self._jobs.update(part.job)

    def _report(self, running: _InFlight) -> None:
        now = time.perf_counter()
        seconds = now - max(running.since, self._last_collected)
        self._last_collected = now
        for job in {part.job for part in running.batch}:
            job.inference_seconds += seconds
        started = running.started
        report = BatchReport(len(running.batch), sum(started.computed), started.cached_tokens, seconds)
        for observer in self.observers:
            try:
                observer(report)
            except Exception:
                logger.exception("a batch observer failed")


def _shared_nothing(only: Part, started: StartedBatch) -> bool:
    if not isinstance(piece := only.sequence, Piece):
        return not started.cached_tokens
    return piece.split.private or piece.split.computed + started.computed[0] == len(piece)

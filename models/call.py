"""One caller's request while it is being answered: its options, and what it has cost so far."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.progress import working
from rewardserve.models.engine.reads import Read, Readings
from rewardserve.models.errors import ItemError, ModelFault
from rewardserve.models.options import Options
from rewardserve.models.results import Timing, Usage

T = TypeVar("T")
R = TypeVar("R")

_CHUNK_ITEMS = 16
_LANES = min(4, max(1, (os.cpu_count() or 1) // 2))
"""The threads that one call may hold. There are twice as many, so a small call passes a huge one."""
_threads = ThreadPoolExecutor(2 * _LANES, thread_name_prefix="tokenize")


@dataclass(frozen=True)
class _Submission:
    reads: list[Read]
    task: asyncio.Task[Readings]


@dataclass
class Call:
    options: Options
    tokens: int = 0
    computed_tokens: int = 0
    tokenize_seconds: float = 0.0
    queue_seconds: float = 0.0
    inference_seconds: float = 0.0
    _gathering: dict[Backbone, _Submission] = field(default_factory=dict, repr=False)

    @property
    def usage(self) -> Usage:
        return Usage(self.tokens, self.computed_tokens)

    @property
    def timing(self) -> Timing:
        return Timing(self.tokenize_seconds, self.queue_seconds, self.inference_seconds)

    def part(self, options: Options) -> "Call":
        """For a member's share of the work. It counts its own cost, but its reads still join this call's."""
        return Call(options, _gathering=self._gathering)

    def add_costs(self, side_by_side: Sequence[tuple[Usage, Timing]]) -> None:
        """Of work that ran at the same time: so tokens add up, but only the longest time counts."""
        self.tokens += sum(usage.tokens for usage, _ in side_by_side)
        self.computed_tokens += sum(usage.computed_tokens for usage, _ in side_by_side)
        self.tokenize_seconds += max((timing.tokenize for _, timing in side_by_side), default=0)
        self.queue_seconds += max((timing.queue for _, timing in side_by_side), default=0)
        self.inference_seconds += max((timing.inference for _, timing in side_by_side), default=0)

    async def tokenize(self, work: Callable[[T], R], items: Sequence[T]) -> list[R | ItemError]:
        """Maps `work` over the items off the event loop. An ItemError becomes that item's result."""
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        chunks = [items[start : start + _CHUNK_ITEMS] for start in range(0, len(items), _CHUNK_ITEMS)]
        results: list[R | ItemError] = []
        for start in range(0, len(chunks), _LANES):
            lanes = chunks[start : start + _LANES]
            for done in await asyncio.gather(
                *(loop.run_in_executor(_threads, _each, work, c) for c in lanes)
            ):
                results += done
        self.tokenize_seconds += time.perf_counter() - started
        return results

    async def read(self, backbone: Backbone, reads: Sequence[Read]) -> list[NDArray[np.float32] | ModelFault]:
        """Concurrent reads of one backbone are submitted together, so what they share is computed once."""
        if not reads:
            return []
        if backbone not in self._gathering:
            self._gathering[backbone] = _Submission([], asyncio.create_task(self._submit(backbone)))
        submission = self._gathering[backbone]
        start = len(submission.reads)
        submission.reads.extend(reads)
        readings = await submission.task
        self.tokens += sum(map(len, reads))
        return readings.outputs[start : start + len(reads)]

    async def _submit(self, backbone: Backbone) -> Readings:
        reads, count = self._gathering[backbone].reads, 0
        try:
            while count < len(reads):  # Readers in nested tasks arrive a turn of the loop later.
                count = len(reads)
                await asyncio.sleep(0)
        finally:
            del self._gathering[backbone]
        readings = await backbone.read(reads)
        self.computed_tokens += readings.computed_tokens
        self.queue_seconds += readings.queue_seconds
        self.inference_seconds += readings.inference_seconds
        return readings


def _each(work: Callable[[T], R], items: Sequence[T]) -> list[R | ItemError]:
    results: list[R | ItemError] = []
    for item in items:
        try:
            with working():
                results.append(work(item))
        except ItemError as error:
            error.__context__ = None  # Frames would keep a refused text's tokens alive.
            results.append(error.with_traceback(None))
    return results

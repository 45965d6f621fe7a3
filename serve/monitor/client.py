"""The monitor's client in each front end, which sends scored calls to the run registry."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardserve.models.core.results import Scores
from rewardserve.serve.config.monitor import MonitorSettings
from rewardserve.serve.monitor.background import PeriodicTask, with_timeout
from rewardserve.serve.monitor.gold import MAX_WAITING, GoldScorer, gold_model
from rewardserve.serve.monitor.observations import Item, Observation, scored_items, summarise
from rewardserve.serve.monitor.registry import RunRegistry
from rewardserve.serve.rpc import Shared, Unreachable

if TYPE_CHECKING:
    from rewardserve.models.model import RewardModel

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 0.25
CALLS_PER_BATCH = 256
MAX_UNSENT_ITEMS = 65_536
"""The most items that are buffered while the registry is unreachable."""


class _ScoredCall(NamedTuple):
    run: str
    step: int | None
    key: str | None
    pairs: Sequence[Any]
    result: Scores


class _Unsent(NamedTuple):
    call: Observation
    gold_samples: list[Item]


class Monitor:
    """Summarises scored calls in the background, and sends them to the registry and the gold model.

    `busy` says whether callers are waiting, in which case gold scoring pauses.
    """

    def __init__(
        self,
        settings: MonitorSettings,
        models: Mapping[str, "RewardModel"],
        registry: Shared[RunRegistry],
        busy: Callable[[], bool] = lambda: False,
    ) -> None:
        self.registry = registry
        self._settings, self._busy = settings, busy
        self._gold: GoldScorer | None = None
        self.use(models)
        self._scored: list[_ScoredCall] = []
        self._unsent: deque[_Unsent] = deque()
        self._flushing = asyncio.Lock()
        self._background = PeriodicTask(self.flush, lambda: bool(self._scored or self._unsent), FLUSH_SECONDS)

    def check(self, models: Mapping[str, "RewardModel"]) -> None:
        """Raises LoadError unless the models include the gold model, if one is set."""
        if self._settings.gold_model is not None:
            gold_model(self._settings.gold_model, models)

    def use(self, models: Mapping[str, "RewardModel"]) -> None:
        """Takes the gold model from these from now on, unless there are none."""
        if models and self._gold:
            self._gold.use(models)
        elif models and (name := self._settings.gold_model) is not None:
            self._gold = GoldScorer(name, self._settings.gold_share, models, self.registry, self._busy)

    def pause_gold(self, paused: bool) -> None:
        if self._gold:
            self._gold.paused = paused

    def observe(
        self, run: str, step: int | None, key: str | None, pairs: Sequence[Any], result: Scores
    ) -> None:
        """Queues a scored call, without delaying its reply. A retry has the same `key`."""
        if pairs:
            self._scored.append(_ScoredCall(run, step, key, pairs, result))
            self._background.wake()

    async def flush(self) -> None:
        """Sends the queued calls to the registry, and keeps them for later if it is unreachable."""
        async with self._flushing:
            if scored := [*self._scored]:
                self._unsent += await asyncio.to_thread(self._summarise, scored)
                del self._scored[: len(scored)]
            with suppress(Unreachable):
                while self._unsent:
                    await self._send([*islice(self._unsent, CALLS_PER_BATCH)])
            self._drop_oldest()

    def _summarise(self, scored: Sequence[_ScoredCall]) -> list[_Unsent]:
        summaries = []
        for run, step, key, pairs, result in scored:
            try:
                items = scored_items(pairs, result)
                call = summarise(run, step, key, items, result)
            except Exception:
                logger.exception("the run monitor could not read a call")
            else:
                summaries.append(_Unsent(call, self._gold.sample(call, items) if self._gold else []))
        return summaries

    async def _send(self, batch: Sequence[_Unsent]) -> None:
        """Records a batch. Sending it twice is safe, because the registry skips keys that it has seen."""
        try:
            positions = await with_timeout(
                self.registry.call(RunRegistry.record, [each.call for each in batch])
            )
        except Unreachable:
            raise
        except Exception:  # Sent again, the batch would fail again, and all later calls pile up behind it.
            logger.exception("the run monitor could not record %d calls", len(batch))
            positions = [None] * len(batch)
        for (call, gold_samples), position in zip(batch, positions, strict=True):
            self._unsent.popleft()
            if self._gold and gold_samples and position is not None:
                self._gold.enqueue(call.run, position, gold_samples)

    def _drop_oldest(self) -> None:
        """Keeps the latest calls, and the text of only as many samples as could wait for gold."""
        items = samples = kept = 0
        for call, gold_samples in reversed(self._unsent):
            if (items := items + call.stats.count("items")) > MAX_UNSENT_ITEMS:
                break
            if (samples := samples + len(gold_samples)) > MAX_WAITING:
                gold_samples.clear()
            kept += 1
        if lost := len(self._unsent) - kept:
            logger.warning("the collector is unreachable, so %d calls are left out of their runs", lost)
            self._unsent = deque(islice(self._unsent, lost, None))

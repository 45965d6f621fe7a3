"""Scores a sample of each run with the gold model, while the replica has nothing else to do."""

import logging
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from rewardserve.models.core.errors import LoadError
from rewardserve.serve.monitor.background import PeriodicTask, with_timeout
from rewardserve.serve.monitor.observations import GoldScore, Item, Observation, Source, clipped
from rewardserve.serve.monitor.registry import RunRegistry
from rewardserve.serve.monitor.stats import Count
from rewardserve.serve.rpc import Shared, Unreachable

if TYPE_CHECKING:
    from rewardserve.models.model import RewardModel

logger = logging.getLogger(__name__)

MAX_WAITING = 512
MAX_UNSENT = 16_384
ITEMS_PER_BATCH = 4
"""Batches are small because a call that arrives during one has to wait for it."""
PAUSE_SECONDS = 0.02


class _Sample(NamedTuple):
    run: str
    position: int
    item: Item


def gold_model(name: str, models: Mapping[str, "RewardModel"]) -> "RewardModel":
    """Finds the named model, or raises LoadError if it cannot be the gold model."""
    if name not in models:
        raise LoadError(f"gold_model is {name!r:.100}, but the models are: {', '.join(models)}")
    description = models[name].describe()
    if "score" not in description["can"] or description.get("scores_groups"):
        raise LoadError(f"gold_model is {name}, which cannot score a single response")
    return models[name]


class GoldScorer:
    """Queues a random share of the items, scores them with the gold model and records the scores."""

    def __init__(
        self,
        name: str,
        share: float,
        models: Mapping[str, "RewardModel"],
        registry: Shared[RunRegistry],
        busy: Callable[[], bool],
    ) -> None:
        self.paused = False
        """While this is true, samples only wait."""
        self._name, self._share, self._registry, self._busy = name, share, registry, busy
        self.use(models)
        self._random = random.Random()
        self._waiting: deque[_Sample] = deque()
        self._unsent: deque[GoldScore] = deque(maxlen=MAX_UNSENT)
        self._background = PeriodicTask(
            self._score_and_send, lambda: bool(self._waiting or self._unsent), PAUSE_SECONDS
        )

    def use(self, models: Mapping[str, "RewardModel"]) -> None:
        """Scores with this version of the gold model from now on."""
        self._model = gold_model(self._name, models)
        self._is_placed = self._model.describe()["placement"] is not None

    def sample(self, call: Observation, items: Sequence[Item]) -> list[Item]:
        """Picks the items to score, or none if the gold model itself scored the call."""
        if call.source.model == self._model.name:
            return []
        return [item for item in items if self._random.random() < self._share]

    def enqueue(self, run: str, position: int, items: Sequence[Item]) -> None:
        for item in items:
            self._waiting.append(_Sample(run, position, item))
            if len(self._waiting) > MAX_WAITING:
                self._finish(self._pop_random(), "gold_skipped", self._model)
        self._background.wake()

    async def _score_and_send(self) -> None:
        if self._waiting and not self._must_wait():
            await self._score([self._pop_random() for _ in range(min(ITEMS_PER_BATCH, len(self._waiting)))])
        if scores := [*self._unsent]:
            self._unsent.clear()
            # They are not sent again, since they may have arrived. The sample is only a little smaller.
            with suppress(Unreachable):
                await with_timeout(self._registry.call(RunRegistry.record_gold, scores))

    def _must_wait(self) -> bool:
        return self.paused or (not self._is_placed and self._busy())

    def _pop_random(self) -> _Sample:
        """Takes a random sample. Short rollouts end first, so the order of the queue is biased."""
        self._waiting.rotate(self._random.randrange(len(self._waiting)))
        return self._waiting.pop()

    async def _score(self, samples: Sequence[_Sample]) -> None:
        pairs: list[Any] = [sample.item.pair for sample in samples]
        model = self._model
        try:
            scores = (await model.ascore(pairs, on_error=None)).scores
        except Exception as error:
            logger.warning("the gold model failed: %s", type(error).__name__)
            scores = [None] * len(samples)
        for sample, score in zip(samples, scores, strict=True):
            self._finish(sample, "gold_failed" if score is None else clipped(score), model)

    def _finish(self, sample: _Sample, gold: float | Count, model: "RewardModel") -> None:
        source = Source(model.name, model.fingerprint)
        self._unsent.append(
            GoldScore(sample.run, sample.position, source, sample.item.id, sample.item.proxy, gold)
        )

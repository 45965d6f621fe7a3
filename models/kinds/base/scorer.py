"""The steps that surround every kind: admitting a pair, transforming its score, and the fingerprint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault, RequestError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.kinds.base.kind import Kind, Reward, reduce_each
from rewardserve.models.runtime.call import Call
from rewardserve.models.text import reasoning
from rewardserve.models.text.batching import Batchable, finish

_FINGERPRINT_VERSION = 1


@dataclass(frozen=True)
class Preprocessed:
    """A pair, with the item that its kind made of it."""

    pair: Pair
    item: Any


class Scorer:
    """A kind with its defaults, transforms and fingerprint. A composite kind's members are scorers."""

    def __init__(self, kind: Kind[Any, Any]) -> None:
        """Takes the kind over, and closes it when the last user has released the scorer."""
        self.kind = kind
        self.name = kind.settings.name
        self.defaults = kind.settings.defaults
        self.transforms = kind.settings.transforms
        self._users = 1
        try:
            kind.validate_options(self.defaults)
        except RequestError as error:
            kind.close()
            raise LoadError(f"defaults: {error}") from None
        identity = [_FINGERPRINT_VERSION, kind.identity(), self.defaults.given()]
        if kind.settings.max_characters is not None:
            identity.append({"max_characters": kind.settings.max_characters})
        if self.defaults.reasoning == "strip":
            identity.append({"reasoning": reasoning.VERSION})
        self.fingerprint = digest_of([*identity, *(each.as_setting() for each in self.transforms)])[:16]

    def preprocess(self, pair: Pair, options: Options) -> Preprocessed:
        return finish(self.preprocess_in_batch(pair, options))

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[Preprocessed]:
        """Admits a pair and encodes it. Raises ItemError."""
        for transform in self.transforms:
            transform.check(pair)
        self.kind.validate_pair(pair)
        return Preprocessed(pair, (yield from self.kind.preprocess_in_batch(pair, options)))

    def compact(self, preprocessed: Preprocessed) -> int:
        return self.kind.compact(preprocessed.item)

    async def score(self, batch: Sequence[Preprocessed], call: Call) -> list[Reward | ItemError]:
        return reduce_each(self._transform, batch, await self.kind.score([each.item for each in batch], call))

    async def rank(self, batch: Sequence[Preprocessed], call: Call) -> list[Reward | ItemError]:
        return reduce_each(self._transform, batch, await self.kind.rank([each.item for each in batch], call))

    async def render(self, batch: Sequence[Preprocessed], call: Call) -> Sequence[RenderedInput | ItemError]:
        return await self.kind.render_all([each.item for each in batch], call)

    def retain(self) -> "Scorer":
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.kind.close()

    def _transform(self, preprocessed: Preprocessed, reward: Reward) -> Reward | ItemError:
        stages = [reward.score]
        for transform in self.transforms:
            stages.append(transform.apply(stages[-1], preprocessed.pair, reward.details))
        if math.isnan(reward.raw) or not all(map(math.isfinite, stages)):  # A clip would hide an infinity.
            return ModelFault("non_finite", "the model gave a score that is not a finite number")
        if not self.transforms:
            return reward
        return Reward(stages[-1], reward.raw, {**reward.details, "raw": reward.score})

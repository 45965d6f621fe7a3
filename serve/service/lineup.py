"""One version of a front end's models. A call stays with the version that it began on."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rewardserve.models.model import RewardModel
from rewardserve.serve.engines.pool import EnginePool
from rewardserve.serve.errors import ServiceError

_POLL_SECONDS = 0.01


class Lineup:
    """The models that are served together, with the engines that run them."""

    def __init__(
        self,
        models: Sequence[RewardModel] = (),
        default: str | None = None,
        engines: Sequence[EnginePool] = (),
    ) -> None:
        self.models = {model.name: model for model in models}
        self.default = models[0].name if len(models) == 1 else default
        self.engines = engines
        self.probed_engines = [pool for pool in engines if not pool.is_placed]
        """A placed model that is down must not take the other models out of service."""
        self._calls = 0

    def choose(self, name: str | None) -> RewardModel:
        name = self.default if name is None else name
        if name in self.models:
            return self.models[name]
        served = ", ".join(self.models)
        if name is None:
            raise ServiceError("model_required", f"set `model` to one of: {served}")
        raise ServiceError("unknown_model", f"no model is named {name!r:.100}; this server has: {served}")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    async def drain(self) -> None:
        """Waits for the calls that have begun, whether they are running or queued, and for gold scoring."""
        while self._calls or any(model.resources.calls for model in self.models.values()):
            await asyncio.sleep(_POLL_SECONDS)

    def disconnect(self) -> None:
        for pool in self.engines:
            pool.close()

    def close_models(self) -> None:
        for model in self.models.values():
            model.close()

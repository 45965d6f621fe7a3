"""Checks that this process can still score, and which of its models wait for an endpoint."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from rewardserve.models.core.errors import LoadError, RewardError, UnavailableError
from rewardserve.models.core.watchdog import stalled_seconds
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.monitor.background import PeriodicTask

if TYPE_CHECKING:
    from rewardserve.models.model import RewardModel
    from rewardserve.models.runtime.resources import Resources

logger = logging.getLogger(__name__)

PROBE_EVERY_SECONDS = 2.0


class Readiness:
    """Probes models. One whose endpoint is not up yet is unready, and is probed until it answers."""

    def __init__(self) -> None:
        self._reasons: dict[RewardModel, str] = {}
        self._retries: dict[RewardModel, PeriodicTask] = {}

    async def probe(self, model: "RewardModel") -> None:
        """Gives a model its `first_probe`, and goes on in the background if its endpoint is down."""
        if outage := await first_probe(model):
            logger.warning("%s is not ready, and will be tried until it is: %s", model.name, outage)
            self._reasons[model] = str(outage)
            retry = partial(self._probe_again, model)
            self._retries[model] = PeriodicTask(retry, lambda: model in self._reasons, PROBE_EVERY_SECONDS)
            self._retries[model].wake()

    def reason(self, model: "RewardModel") -> str | None:
        """Says why the model is unready, or returns None if it is ready."""
        return self._reasons.get(model)

    def describe(self, model: "RewardModel") -> dict[str, object]:
        reason = self.reason(model)
        return {"ready": True} if reason is None else {"ready": False, "why_unready": reason}

    def require(self, model: "RewardModel") -> None:
        if reason := self.reason(model):
            raise ServiceError("not_ready", f"{model.name} is waiting for its endpoint: {reason}")

    async def _probe_again(self, model: "RewardModel") -> None:
        try:
            await model.aprobe()
        except (RewardError, ServiceError) as error:
            self._reasons[model] = error.message if isinstance(error, ServiceError) else str(error)
            if getattr(error, "code", None) == "closed":
                del self._reasons[model], self._retries[model]
        else:
            del self._reasons[model], self._retries[model]
            logger.info("%s is ready", model.name)


async def first_probe(model: "RewardModel") -> UnavailableError | None:
    """Returns the outage of the model's endpoint, if any. Raises LoadError for what no wait will mend."""
    try:
        await model.aprobe()
    except RewardError as error:
        if isinstance(error, UnavailableError) and error.code == "endpoint_unavailable":
            return error
        raise LoadError(f"{model.name} cannot score even a two-word pair: {error}") from error
    return None


def require_healthy(held: Iterable["Resources"], stall_seconds: float) -> None:
    """Raises ServiceError if the process has to be replaced."""
    if any(resources.broken for resources in held):
        raise ServiceError("device_lost", "a model's device has failed")
    if (seconds := stalled_seconds()) > stall_seconds:
        raise ServiceError("model_stuck", f"a model has made no progress for {seconds:.0f} seconds")

"""Whether this process can still score. One that cannot is replaced."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rewardserve.models.engine.progress import stalled_seconds
from rewardserve.models.keys import require
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.setting import setting

if TYPE_CHECKING:
    from rewardserve.models.resources import Resources


@dataclass(frozen=True)
class HealthSettings:
    stall_seconds: float = setting(300, float, "how long a busy model may go without finishing a layer")

    def __post_init__(self) -> None:
        require(self, "stall_seconds", self.stall_seconds > 0, "above 0")


def require_healthy(held: Iterable["Resources"], settings: HealthSettings) -> None:
    if any(resources.broken for resources in held):
        raise HTTPError(503, "device_lost", "a model's device has failed")
    if (seconds := stalled_seconds()) > settings.stall_seconds:
        raise HTTPError(503, "model_stuck", f"a model has made no progress for {seconds:.0f} seconds")

"""The monitor's part in a replica."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rewardserve.serve.monitor.book import RunBook
from rewardserve.serve.monitor.settings import MonitorSettings
from rewardserve.serve.shared import Shared

if TYPE_CHECKING:
    from rewardserve.models.model import RewardModel
    from rewardserve.models.results import Scores


class Monitor:
    def __init__(
        self, settings: MonitorSettings, models: Mapping[str, "RewardModel"], book: Shared[RunBook]
    ) -> None:
        self.book = book

    def observe(
        self, run: str, step: int | None, key: str | None, pairs: Sequence[Any], result: "Scores"
    ) -> None:
        """Takes note of an answered call, without delaying its reply. A retry has the same `key`."""

    async def flush(self) -> None:
        """Hands the book what has been observed so far."""

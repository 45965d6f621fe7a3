"""The state of one request that the service shares with the HTTP layer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from rewardserve.models.core.results import Timing

T = TypeVar("T")

SMALL_BODY_BYTES = 256 * 1024
_threads = ThreadPoolExecutor(2, thread_name_prefix="json")


@dataclass
class RequestContext:
    """The HTTP layer sets the first two fields. The service sets the others, for metrics and headers."""

    body_bytes: int = 0
    idempotency_key: str | None = None
    model: str = ""
    fingerprint: str = ""
    timing: Timing | None = None

    @property
    def is_large(self) -> bool:
        return self.body_bytes > SMALL_BODY_BYTES

    async def offload(self, work: Callable[[], T]) -> T:
        """Does work that grows with the body: at once for a small body, and otherwise in a thread."""
        return await in_thread(work) if self.is_large else work()


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_threads.submit(work))

"""Lets callers who ask for the same work while it is in progress share it."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    callers: int = 0
    is_delivered: bool = False


class InFlight(Generic[T]):
    """The work in progress on one event loop, by key. It stops when its last caller has left."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> tuple[T, bool]:
        """Returns the work's result, and whether another caller has had it already. No result is kept."""
        if key not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(work()))
        flight = self._flights[key]
        flight.callers += 1
        try:
            result = await asyncio.shield(flight.task)
            is_repeat, flight.is_delivered = flight.is_delivered, True
            return result, is_repeat
        finally:
            flight.callers -= 1
            if not flight.callers:
                del self._flights[key]
                flight.task.cancel()

"""A large call goes through the model a little at a time, so that its token ids are never all in memory."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rewardserve.models.call import Call

T = TypeVar("T")

AT_ONCE = 2
"""While the device runs one piece, the next is tokenized."""


@dataclass(frozen=True)
class Piece:
    indices: Sequence[int]
    tokens: int


@dataclass(frozen=True)
class Pieces:
    each: Sequence[Piece]
    """Together they have each of the call's items once."""
    on_done: Callable[[Piece], None]

    async def run(self, work: Callable[[Sequence[int], Call], Awaitable[Sequence[T]]], call: Call) -> list[T]:
        """Gives the results in the items' order, and adds their cost to `call`."""
        waiting, results = iter(self.each), dict[int, T]()

        async def lane(own: Call) -> None:
            for piece in waiting:
                results.update(zip(piece.indices, await work(piece.indices, own), strict=True))
                self.on_done(piece)

        calls = [Call(call.options) for _ in range(AT_ONCE)]
        tasks = [asyncio.create_task(lane(own)) for own in calls]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        call.add_costs([(own.usage, own.timing) for own in calls])
        return [results[index] for index in range(len(results))]

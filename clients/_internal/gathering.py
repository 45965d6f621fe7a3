"""Brings a prompt's rollouts together in one call, where a trainer has them in several calls or processes."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rewardserve.clients.errors import ClientError
from rewardserve.clients.schemas import ScoreReply

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Group(Generic[Item, Result]):
    items: list[Item] = field(default_factory=list)
    is_full: asyncio.Event = field(default_factory=asyncio.Event)
    results: asyncio.Future[Sequence[Result]] | None = None


class Gatherer(Generic[Item, Result]):
    """Holds each caller until its group is full, and then scores the group in one call."""

    def __init__(self, score: Callable[[list[Item]], Awaitable[Sequence[Result]]], size: int) -> None:
        self._score, self._size = score, size
        self._filling: dict[Hashable, _Group[Item, Result]] = {}

    async def add(self, key: Hashable, item: Item, seconds: float) -> Result:
        """Gives the item's result. Raises `asyncio.TimeoutError` if its group is not full in time."""
        group = self._filling.setdefault(key, _Group())
        place = len(group.items)
        group.items.append(item)
        if len(group.items) == self._size:
            del self._filling[key]
            group.results = asyncio.ensure_future(self._score(group.items))
            group.is_full.set()
        try:
            await asyncio.wait_for(group.is_full.wait(), seconds)
        finally:
            if self._filling.get(key) is group:
                del self._filling[key]
        assert group.results is not None
        return (await asyncio.shield(group.results))[place]


def score_across_processes(
    score: Callable[[list[Item]], ScoreReply],
    everyones: Sequence[Item],
    share: range,
    size: int,
    gather: Callable[[list[Any]], list[Any]],
) -> ScoreReply:
    """Gives the scores of one process's `share` of the pairs, which come in consecutive groups of `size`.

    Every process calls this, and scores the groups that begin in its share. `gather` joins all their lists.
    """
    start, stop = (-(-edge // size) * size for edge in (share.start, share.stop))
    try:
        replies = [score(list(everyones[start:stop]))] if start < stop else []
    except Exception as error:
        gather([f"{type(error).__name__}: {error}"])  # The others would wait for ever.
        raise
    replies = gather(replies)
    if problem := next((each for each in replies if isinstance(each, str)), None):
        raise ClientError(f"another process could not score its groups: {problem}")
    scores = [each for reply in replies for each in reply.scores]
    details = [each for reply in replies for each in reply.details]
    own = slice(share.start, share.stop)
    return replies[0].model_copy(update={"scores": scores[own], "details": details[own]})

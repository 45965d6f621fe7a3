"""Sends one call's pairs as several requests, and puts the results back in input order."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from rewardserve.clients._encoding import EncodedPair, Fields
from rewardserve.clients._internal.endpoints import PreparedRequest
from rewardserve.clients._internal.failures import about_items
from rewardserve.clients._internal.pins import model_changed
from rewardserve.clients._internal.progress import OnProgress
from rewardserve.clients._internal.session import Deadline, Session
from rewardserve.clients._internal.splitting import Indices, Size, halves, is_relative, size_of
from rewardserve.clients.errors import APIError
from rewardserve.clients.schemas import FailedItem, RenderReply, ScoreReply, Usage

ListReply = TypeVar("ListReply", ScoreReply, RenderReply)

SMALL = Size(pairs=32, bytes=2**17)
"""A call of this size does not wait to learn the servers' limits and replicas."""
MAX_RESTARTS = 2


@dataclass(frozen=True)
class BulkCall(Generic[ListReply]):
    """One `score` or `render` call in progress."""

    session: Session
    make_request: Callable[[Sequence[EncodedPair], Fields], PreparedRequest[ListReply]]
    pairs: Sequence[EncodedPair]
    options: Fields
    deadline: Deadline
    on_progress: OnProgress

    async def run(self) -> ListReply:
        """Sends the pairs, and starts again if the model changes, so that one model gives all results."""
        if not size_of(self.pairs, range(len(self.pairs))).within(SMALL):
            await self.session.wait_for_limits()
        for _ in range(1 + MAX_RESTARTS):
            replies = await self._send_all()
            first, last = replies[0][1], replies[-1][1]
            if first.fingerprint == last.fingerprint:
                return _joined(replies, len(self.pairs))
        raise model_changed(last.model, last.fingerprint, first.fingerprint)

    async def _send_all(self) -> list[tuple[Indices, ListReply]]:
        """Sends every pair, but stops at a reply whose fingerprint differs from the first one's."""
        waiting = deque(self.session.servers.split(self.pairs, self.options))
        running: dict[asyncio.Task[ListReply | None], Indices] = {}
        replies: list[tuple[Indices, ListReply]] = []
        done = 0
        try:
            while waiting or running:
                while waiting and len(running) < self.session.servers.requests_per_call:
                    part = waiting.popleft()
                    running[asyncio.create_task(self._send(part))] = part
                finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in finished:
                    part = running.pop(task)
                    if (reply := task.result()) is None:
                        waiting.extendleft(reversed(halves(self.pairs, part)))
                        continue
                    self._require_whole_groups(part, reply)
                    replies.append((part, reply))
                    if reply.fingerprint != replies[0][1].fingerprint:
                        return replies
                    done += len(part)
                    self.on_progress(done, len(self.pairs))
                if waiting:
                    self.session.refresh_limits()  # Replicas may have been added.
            return replies
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    @cached_property
    def _group_sizes(self) -> Counter[int]:
        return Counter(pair.group for pair in self.pairs)

    def _require_whole_groups(self, part: Indices, reply: ListReply) -> None:
        """Refuses scores that are relative to only the part of a group that fitted in one request."""
        if len(part) == len(self.pairs):
            return
        sent = Counter(self.pairs[index].group for index in part)
        items = reply.details if isinstance(reply, ScoreReply) else reply.inputs
        for index, details in zip(part, items, strict=True):
            size = self._group_sizes[group := self.pairs[index].group]
            if sent[group] < size and is_relative(details.model_extra):
                message = (
                    f"{reply.model} grades a group together, and this group of {size} does not fit in one "
                    "request; raise max_pairs or max_body_bytes on the server, or the limit of a proxy"
                )
                item = FailedItem(index=index, code="too_large", message=message)
                raise APIError(413, item.code, f"item {index}: {message}", False, [item])

    async def _send(self, part: Indices) -> ListReply | None:
        """Gives None if the request is too large as a whole, as it may be for a proxy on the way."""
        request = self.make_request([self.pairs[index] for index in part], self.options)
        try:
            return await self.session.send(request, self.deadline)
        except APIError as error:
            items = [item for item in error.items if 0 <= item.index < len(part)]
            if error.status == 413 and not items:
                if len(part) > 1:
                    return None
                items = [FailedItem(index=0, code=error.code, message=error.message) for _ in part]
            if not items or (error.items and all(part[item.index] == item.index for item in items)):
                raise
            renumbered = [item.model_copy(update={"index": part[item.index]}) for item in items]
            raise about_items(error, renumbered) from None


def _joined(replies: Sequence[tuple[Indices, ListReply]], count: int) -> ListReply:
    first = replies[0][1]
    columns: dict[str, list[Any]] = {name: [None] * count for name, value in first if isinstance(value, list)}
    for name, column in columns.items():
        for part, reply in replies:
            for index, value in zip(part, getattr(reply, name), strict=True):
                column[index] = value
    usage = Usage(
        tokens=sum(reply.usage.tokens for _, reply in replies),
        computed_tokens=sum(reply.usage.computed_tokens for _, reply in replies),
    )
    return first.model_copy(update={**columns, "usage": usage})

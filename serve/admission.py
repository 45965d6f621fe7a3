"""Decides, before anything is tokenized, whether a replica has room for a request."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from rewardserve.serve.errors import overloaded


@dataclass(eq=False)
class Ticket:
    left: int
    """The request's tokens that are still to be scored."""
    room: int
    """What it takes up in the queue. A request with more tokens than this passes through it in pieces."""
    admitted: bool = False
    called: Future[None] = field(default_factory=Future)

    def advance(self, tokens: int) -> None:
        self.left -= tokens


@dataclass
class _Line:
    largest: int
    """The most room that one of its requests takes."""
    taken: int = 0
    waiting: deque[Ticket] = field(default_factory=deque)


class Admission:
    """Keeps the admitted tokens within a bound.

    Small requests and large ones stand in separate lines, and neither may fill more than three quarters
    of the queue, so neither can shut the other out. Within a line the first to come is served first.
    """

    def __init__(self, bound: int) -> None:
        self._bound = bound
        self._small, self._large = _Line(bound // 16), _Line(max(1, bound // 4))
        self._tickets: set[Ticket] = set()
        self._lock = threading.Lock()

    @property
    def largest_room(self) -> int:
        return self._large.largest

    @property
    def admitted_tokens(self) -> int:
        return self._small.taken + self._large.taken

    @property
    def queued_tokens(self) -> int:
        """All that is still to be scored: admitted, waiting for room, or in a request's later pieces."""
        with self._lock:
            return sum(ticket.left for ticket in self._tickets)

    def require_room_for_large(self) -> None:
        """Lets a route refuse a large body without reading it."""
        if self._large.waiting or not self._fits(self._large, self._small.largest + 1):
            raise overloaded("queue")

    @asynccontextmanager
    async def admit(self, tokens: int, patience: float = 0.0) -> AsyncIterator[Ticket]:
        """Waits up to `patience` seconds for room. A request that has been admitted is never refused."""
        ticket = Ticket(tokens, min(tokens, self.largest_room))
        line = self._small if ticket.room <= self._small.largest else self._large
        with self._lock:
            self._tickets.add(ticket)
            line.waiting.append(ticket)
            self._call_those_that_fit()
        try:
            if not ticket.admitted and patience > 0:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(asyncio.wrap_future(ticket.called), patience)
            if not ticket.admitted:
                raise overloaded("queue")
            yield ticket
        finally:
            self._leave(line, ticket)

    def _leave(self, line: _Line, ticket: Ticket) -> None:
        with self._lock:
            self._tickets.remove(ticket)
            if ticket.admitted:
                line.taken -= ticket.room
            else:
                line.waiting.remove(ticket)
            self._call_those_that_fit()

    def _call_those_that_fit(self) -> None:
        for line in (self._large, self._small):
            while line.waiting and self._fits(line, line.waiting[0].room):
                ticket = line.waiting.popleft()
                ticket.admitted = True
                line.taken += ticket.room
                if ticket.called.set_running_or_notify_cancel():
                    ticket.called.set_result(None)

    def _fits(self, line: _Line, room: int) -> bool:
        # A line is open to all its sizes or to none, or else its smaller requests would starve the larger.
        is_open = line.taken <= max(0, self._bound * 3 // 4 - line.largest)
        return is_open and self.admitted_tokens + room <= self._bound

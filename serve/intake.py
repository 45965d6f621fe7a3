"""Bounds the bytes that a replica takes in: those of one body, and those of all that it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
from starlette.types import Message, Receive

from rewardserve.serve.errors import HTTPError, overloaded, too_large
from rewardserve.serve.limits import MIB, Limits

SMALL_BODY_BYTES = 256 * 1024
_SPARE_BYTES = 64 * MIB
"""Room that only small bodies may use."""
_LEAST_BYTES = 16 * 1024
"""What any request counts as, so that their number is bounded too."""


@dataclass
class _Body:
    received: int = 0
    held: int = 0
    complete: bool = False


class Intake:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.held_bytes = 0

    @contextmanager
    def metered(self, receive: Receive, declared: int) -> Iterator[Receive]:
        """Bytes count from when they arrive, so that a mere Content-Length cannot take up the room."""
        self._check_size(declared)
        body = _Body()

        async def receive_within_limits() -> Message:
            if body.complete:
                return await receive()
            if not body.held:
                self._check_room(declared, more=declared)
            message = await self._in_time(receive)
            body.received += len(message.get("body", b""))
            body.complete = not message.get("more_body", False)
            self._check_size(body.received)
            more = max(body.received, _LEAST_BYTES) - body.held
            self._check_room(body.received, more)
            body.held += more
            self.held_bytes += more
            return message

        try:
            yield receive_within_limits
        finally:
            self.held_bytes -= body.held

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body_bytes:
            raise too_large(f"the body is larger than {self._limits.max_body_mb} MiB", "max_body_mb")

    def _check_room(self, size: int, more: int) -> None:
        room = self._limits.max_held_bodies * self._limits.max_body_bytes
        if self.held_bytes + more > room + (_SPARE_BYTES if size <= SMALL_BODY_BYTES else 0):
            raise overloaded("room for request bodies")

    async def _in_time(self, receive: Receive) -> Message:
        seconds = self._limits.max_body_pause_seconds
        with anyio.move_on_after(seconds):
            return await receive()
        raise HTTPError(408, "body_timeout", f"no more of the body arrived in {seconds} seconds")

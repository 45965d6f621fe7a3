"""Sends requests from one event loop, a bounded number at once, and retries transient failures."""

import asyncio
import math
import time
import uuid
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import httpx

from rewardserve.clients._encoding import EncodedPair, Fields
from rewardserve.clients._internal import endpoints, failures
from rewardserve.clients._internal.endpoints import PreparedRequest, Reply
from rewardserve.clients._internal.pins import Pins
from rewardserve.clients._internal.servers import LoadBalancer, Server
from rewardserve.clients._internal.settings import ClientConfig
from rewardserve.clients._internal.transport import Transport
from rewardserve.clients.errors import APIError, ClientError, ConnectionFailed, DeadlineExceeded
from rewardserve.clients.schemas import ModelReply, ScoreReply

T = TypeVar("T")

REFRESH_SECONDS = 10.0
"""The limits and replica counts from `/models` are trusted for this long."""
REFRESH_WAIT_SECONDS = 2.0
_PAUSES = ("asleep", "reloading")


@dataclass
class SharedState:
    """The state of a client that all its event loops share, and that a pickle keeps."""

    pins: Pins
    has_been_answered: bool = False


@dataclass(slots=True)
class Deadline:
    """A call's time limit, counted from its start. None means that there is no limit."""

    seconds: float | None
    started: float = field(default_factory=time.monotonic)

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def remaining(self) -> float:
        return math.inf if self.seconds is None else self.seconds - self.elapsed()


class Session:
    """One event loop's connections to the servers."""

    def __init__(self, settings: ClientConfig, shared: SharedState) -> None:
        self.servers = LoadBalancer(settings)
        self.transport = Transport(settings)
        self._settings = settings
        self._shared = shared
        self._slot_count = self.servers.slots
        self._slots = asyncio.Semaphore(self._slot_count)
        self._refresh: asyncio.Task[None] | None = None
        self._refreshed_at = -math.inf

    def score_request(self, pairs: Sequence[EncodedPair], options: Fields) -> PreparedRequest[ScoreReply]:
        return endpoints.score(pairs, options, self._settings.score_path)

    async def within(self, deadline: Deadline, work: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(work, None if deadline.seconds is None else deadline.remaining())
        except asyncio.TimeoutError:
            raise self.timeout_error(deadline) from None

    def timeout_error(self, deadline: Deadline) -> DeadlineExceeded:
        addresses = ", ".join(map(str, self._settings.addresses))
        unfinished = f"{addresses} had not finished; a large call may need more time"
        cause = self.servers.last_failures() or unfinished
        return DeadlineExceeded(f"the timeout of {deadline.seconds:g} s has passed: {cause}")

    async def send(
        self,
        request: PreparedRequest[Reply],
        deadline: Deadline,
        *,
        wait_for_startup: bool = False,
        retry_items: bool = True,
    ) -> Reply:
        """Sends a request until it succeeds or fails for good, and checks the reply's fingerprint.

        `wait_for_startup` lifts `startup_timeout`. Without `retry_items`, errors about items are raised.
        """
        if self._slots.locked():
            self.refresh_limits()
        # The slot is kept between attempts, so that a struggling server is not sent ever more requests.
        async with self._slots:
            pins = self._shared.pins
            body = request.body(pins.expected(request.options))
            content = await self._retry(request.path, body, deadline, wait_for_startup, retry_items)
            reply = request.read(content)
            self._shared.has_been_answered = True
            if isinstance(reply, ModelReply):
                pins.check(request.options, reply.model, reply.fingerprint)
            return reply

    def refresh_limits(self) -> None:
        """Fetches the servers' limits and replica counts in the background, unless they are recent."""
        is_running = self._refresh is not None and not self._refresh.done()
        if not is_running and time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            self._refresh = asyncio.create_task(self._fetch_all_limits())

    async def wait_for_limits(self) -> None:
        """Refreshes the limits and waits for them, but only briefly, since a call can do without."""
        self.refresh_limits()
        if self._refresh and (left := self._refreshed_at + REFRESH_WAIT_SECONDS - time.monotonic()) > 0:
            await asyncio.wait([self._refresh], timeout=left)

    async def _retry(
        self, path: str, body: bytes | None, deadline: Deadline, wait_for_startup: bool, retry_items: bool
    ) -> bytes:
        key, seconds, failed = uuid.uuid4().hex, self._settings.attempt_timeout, 0
        not_before = dict.fromkeys(self.servers.all, 0.0)
        while True:
            server = await self._next_server(not_before, deadline)
            outcome = await self._attempt(server, path, body, min(seconds, deadline.remaining()), key)
            if isinstance(outcome, bytes):
                return outcome
            error, retry_after = outcome
            if not retry_items and isinstance(error, APIError) and error.items:
                raise error
            server.failed(error)
            # A server that sleeps is not struggling, so it is asked as often after an hour as at first.
            failed = 1 if isinstance(error, APIError) and error.code in _PAUSES else failed + 1
            not_before[server] = time.monotonic() + failures.pause(failed, retry_after)
            if failures.is_too_slow(error):
                seconds *= 2  # The work may really need that long.
            wait_for_startup |= self._shared.has_been_answered or not failures.may_be_wrong_url(error)
            if not wait_for_startup and all(not_before.values()):
                self._check_startup_timeout(deadline, error)

    async def _next_server(self, not_before: dict[Server, float], deadline: Deadline) -> Server:
        soonest = min(not_before.values())
        if (wait := soonest - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        if self.transport.closed:
            raise ClientError("the client was closed during the call")
        if deadline.remaining() <= 0:
            raise self.timeout_error(deadline)
        now = max(soonest, time.monotonic())
        return self.servers.choose([server for server in self.servers.all if not_before[server] <= now])

    async def _attempt(
        self, server: Server, path: str, body: bytes | None, seconds: float, key: str
    ) -> bytes | tuple[ClientError, str | None]:
        """Gives the reply, or a transient error with its `Retry-After`. Any other error is raised."""
        server.in_flight += 1
        try:
            response = await self.transport.exchange(server.address, path, body, seconds, key)
        except ConnectionFailed as failure:
            if failures.is_transient(failure):
                return failure, None
            raise
        finally:
            server.in_flight -= 1
        if response.status_code == httpx.codes.OK:
            server.answered()
            return response.content
        error = failures.api_error(response, self._settings.api_key)
        self._shared.has_been_answered |= error.code != failures.PROXY_ERROR
        if failures.is_transient(error):
            return error, failures.retry_after(response)
        server.answered()
        raise error

    def _check_startup_timeout(self, deadline: Deadline, error: ClientError) -> None:
        if deadline.elapsed() >= self._settings.startup_timeout:
            raise ConnectionFailed(
                f"{self.servers.last_failures()}. No rewardserve server has answered this client yet: "
                "check the URL, or call wait_until_ready() if the server is still starting"
            ) from error

    async def _fetch_all_limits(self) -> None:
        await asyncio.gather(*map(self._fetch_limits, self.servers.all))

    async def _fetch_limits(self, server: Server) -> None:
        request = endpoints.models()
        if self.transport.closed:
            return
        with suppress(ClientError):  # The requests that follow will meet the same fault, and report it.
            response = await self.transport.exchange(server.address, request.path, None, REFRESH_SECONDS)
            server.learn(request.read(response.content))
            self._shared.has_been_answered = True
        while self._slot_count < self.servers.slots:
            self._slot_count += 1
            self._slots.release()

"""Runs both clients' calls, as coroutines that any event loop in any process can await."""

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from threading import Event
from typing import Any, NamedTuple
from weakref import WeakSet

from rewardserve.clients._encoding import EncodedPair, Fields
from rewardserve.clients._internal import admin, endpoints
from rewardserve.clients._internal.bulk import BulkCall
from rewardserve.clients._internal.endpoints import PreparedRequest, Reply
from rewardserve.clients._internal.merging import Merger
from rewardserve.clients._internal.progress import OnProgress, reporting
from rewardserve.clients._internal.session import Deadline, Session, SharedState
from rewardserve.clients._internal.settings import ClientConfig
from rewardserve.clients._internal.transport import Transport
from rewardserve.clients.errors import ClientError
from rewardserve.clients.schemas import ModelsReply, ReloadReply, RenderReply, ScoreReply

_USE_A_FUNCTION = "its http_client holds connections, so pass a function that makes one instead"

_closers: WeakSet[AsyncGenerator[None, None]] = WeakSet()
_exiting = Event()


class _LoopState(NamedTuple):
    session: Session
    merger: Merger
    closer: AsyncGenerator[None, None]


class Core:
    """Keeps a session for each process and event loop, since connections cannot be shared among them."""

    def __init__(self, settings: ClientConfig, shared: SharedState) -> None:
        self.settings = settings
        self.shared = shared
        self._process = os.getpid()
        self._loops: dict[tuple[int, asyncio.AbstractEventLoop], _LoopState] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        if self.settings.uses_callers_connections:
            raise TypeError(f"this client cannot be pickled: {_USE_A_FUNCTION}")
        return Core, (self.settings, self.shared)

    async def score(
        self, pairs: Sequence[EncodedPair], options: Fields, progress: bool | OnProgress
    ) -> ScoreReply:
        session, merger, _ = await self._loop_state()
        deadline = Deadline(self.settings.timeout)
        if len(pairs) == 1 and not progress:
            return await merger.score(pairs[0], options, deadline)
        with reporting(progress) as on_progress:
            bulk = BulkCall(session, session.score_request, pairs, options, deadline, on_progress)
            return await session.within(deadline, bulk.run())

    async def render(self, pairs: Sequence[EncodedPair], options: Fields) -> RenderReply:
        session = (await self._loop_state()).session
        deadline = Deadline(self.settings.timeout)
        bulk = BulkCall(session, endpoints.render, pairs, options, deadline, lambda done, total: None)
        return await session.within(deadline, bulk.run())

    async def send(self, request: PreparedRequest[Reply]) -> Reply:
        session = (await self._loop_state()).session
        deadline = Deadline(self.settings.timeout)
        return await session.within(deadline, session.send(request, deadline))

    async def wait_until_ready(self, timeout: float | None, options: Fields) -> ModelsReply:
        session = (await self._loop_state()).session
        deadline = Deadline(self.settings.timeout if timeout is None else timeout)
        ready = endpoints.json_object("/ready")
        await session.within(deadline, session.send(ready, deadline, wait_for_startup=True))
        served = await session.within(deadline, session.send(endpoints.models(), deadline))
        self.shared.pins.check_listed(options, served)
        return served

    async def administer(self, request: PreparedRequest[admin.Reply]) -> admin.Reply:
        self._refuse_shared_connections()
        return await admin.send_to_all(request, self.settings, self.shared)

    async def reload(self, *, pause: bool, follow: bool) -> ReloadReply:
        reply = await self.administer(admin.reload(pause))
        if follow:
            self.shared.pins.follow(reply.fingerprints)
        return reply

    async def close(self) -> None:
        """Closes this loop's connections. Those of another loop close when it ends."""
        key = (os.getpid(), asyncio.get_running_loop())
        if self.settings.uses_callers_connections and key[0] == self._process:
            await self._loop_state()
        if state := self._loops.pop(key, None):
            await state.session.transport.close()
            await state.closer.aclose()

    async def _loop_state(self) -> _LoopState:
        key = (os.getpid(), asyncio.get_running_loop())
        if state := self._loops.get(key):
            return state
        self._refuse_shared_connections()
        for process, loop in list(self._loops):
            if loop.is_closed():
                self._loops.pop((process, loop), None)
        session = Session(self.settings, self.shared)
        closer = _closing(None if self.settings.uses_callers_connections else session.transport)
        state = self._loops[key] = _LoopState(session, Merger(session), closer)
        await anext(closer)
        _closers.add(closer)
        return state

    def _refuse_shared_connections(self) -> None:
        if self.settings.uses_callers_connections and os.getpid() != self._process:
            # Two processes that read one socket could get each other's scores.
            raise ClientError(f"this client cannot be used after a fork: {_USE_A_FUNCTION}")


async def _closing(transport: Transport | None) -> AsyncGenerator[None, None]:
    """Closes the transport when the loop ends or drops this generator, which is asyncio's only such hook."""
    try:
        yield
    finally:
        if transport and not transport.closed and not _exiting.is_set():
            await transport.close()


@atexit.register
def _dismiss_closers() -> None:
    """Ends the generators while asyncio can still run. The system closes their connections."""
    _exiting.set()
    for closer in list(_closers):
        with suppress(StopIteration, RuntimeError):  # The second is for one that is closing already.
            closer.aclose().send(None)

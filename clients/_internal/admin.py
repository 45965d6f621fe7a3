"""Sends the admin calls, to every one of a client's servers."""

import asyncio
import os
from dataclasses import replace
from typing import TypeVar

from rewardserve.clients._encoding import encode
from rewardserve.clients._internal.endpoints import PreparedRequest
from rewardserve.clients._internal.pins import Pins
from rewardserve.clients._internal.session import Deadline, Session, SharedState
from rewardserve.clients._internal.settings import ClientConfig, ServerURL, checked_key
from rewardserve.clients.errors import ClientError
from rewardserve.clients.schemas import ReloadReply, SleepReply

Reply = TypeVar("Reply", bound=SleepReply)

SLEEP = PreparedRequest("/admin/sleep", SleepReply.model_validate, "")
WAKE = PreparedRequest("/admin/wake", SleepReply.model_validate, "")


def reload(pause: bool) -> PreparedRequest[ReloadReply]:
    return PreparedRequest("/admin/reload", ReloadReply.model_validate, encode({"pause": pause})[1:-1])


async def send_to_all(request: PreparedRequest[Reply], settings: ClientConfig, shared: SharedState) -> Reply:
    """Gives the first server's reply, or raises the first error, once every server has finished."""
    key = settings.admin_key or checked_key(os.environ.get("REWARDSERVE_ADMIN_KEY"), "admin")
    if key is None:
        raise ClientError(
            f"{request.path} needs the server's admin key: set admin_key or REWARDSERVE_ADMIN_KEY"
        )

    unpinned = replace(shared, pins=Pins(allow_change=True))

    async def send(address: ServerURL) -> Reply:
        # The client's own session will not do, as calls that wait for the wake may hold all of its slots.
        session = Session(replace(settings, addresses=[address], api_key=key), unpinned)
        deadline = Deadline(settings.timeout)
        try:
            return await session.within(deadline, session.send(request, deadline))
        finally:
            if not settings.uses_callers_connections:
                await session.transport.close()

    sending = [asyncio.ensure_future(send(address)) for address in settings.addresses]
    await asyncio.gather(*sending, return_exceptions=True)
    first, *_ = [each.result() for each in sending]
    return first

"""Runs inside Ray's HTTP proxy, which by itself keeps all of a body until a replica asks for it."""

import os

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rewardserve.serve.limits import MIB, Limits

_LIMIT = "REWARDSERVE_MAX_BODY_MB"


def proxy_environment(limits: Limits) -> dict[str, str]:
    """What Ray must be started with."""
    hook = f"{__name__}.{middleware.__name__}"
    return {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": hook, _LIMIT: str(limits.max_body_mb)}


def middleware() -> list[Middleware]:
    return [Middleware(DropExcess, most=int(os.environ.get(_LIMIT) or Limits.max_body_mb) * MIB)]


def declared_length(headers: Headers) -> int:
    length = headers.get("content-length", "")
    return int(length) if length.isdecimal() else 0


class DropExcess:
    """Passes on just enough of an oversized body for the replica to refuse it."""

    def __init__(self, app: ASGIApp, most: int) -> None:
        self._app = app
        self._most = most

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        room = -1 if declared_length(Headers(scope=scope)) > self._most else self._most

        async def receive_up_to_the_limit() -> Message:
            nonlocal room
            while (message := await receive())["type"] == "http.request" and room < 0:
                pass
            room -= len(message.get("body", b""))
            return message

        await self._app(scope, receive_up_to_the_limit, send)

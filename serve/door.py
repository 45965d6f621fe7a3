"""Where Serve hands a request to a replica's application."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from rewardserve.serve.bodies import json_response
from rewardserve.serve.errors import HTTPError

_CLOSED = HTTPError(503, "not_ready", "the server is shutting down")


class Door:
    def __init__(self) -> None:
        self._open = True
        self._inside = 0

    def around(self, app: ASGIApp) -> ASGIApp:
        """A middleware. It also takes off the application's route prefix, which Serve leaves in the path."""

        async def enter(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            if not self._open:
                return await json_response(_CLOSED.body(), 503, _CLOSED.reply_headers())(scope, receive, send)
            scope["path"] = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
            self._inside += 1
            try:
                await app(scope, receive, send)
            finally:
                self._inside -= 1

        return enter

    async def close(self) -> None:
        """Returns once the requests that came in have been answered."""
        self._open = False
        while self._inside:
            await asyncio.sleep(0.05)

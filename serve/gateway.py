"""What every request passes through: the API key, the error format, timing and metrics."""

import asyncio
import hmac
import logging
import time
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rewardserve.models.results import Timing
from rewardserve.serve.bodies import json_response
from rewardserve.serve.errors import HTTPError, as_http_error
from rewardserve.serve.metrics import Metrics

logger = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/", "/health", "/ready"})
ABANDONED = HTTPError(499, "abandoned", "the caller left before the reply")


@dataclass
class Trace:
    """What is learnt about a request on its way. A route finds it in `request.state.trace`."""

    started: float
    model: str = ""
    timing: Timing | None = None
    status: int = ABANDONED.status

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def server_timing(self) -> str:
        stages = {**(vars(self.timing) if self.timing else {}), "total": self.elapsed()}
        return ", ".join(f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in stages.items())


class Gateway:
    def __init__(self, app: ASGIApp, metrics: Metrics, api_key: str | None) -> None:
        self._app = app
        self._metrics = metrics
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        trace = scope.setdefault("state", {})["trace"] = Trace(time.perf_counter())

        async def send_timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                MutableHeaders(scope=message).append("server-timing", trace.server_timing())
            await send(message)

        try:
            self._authorize(scope)
            await self._app(scope, receive, send_timed)
        except asyncio.CancelledError:
            self._metrics.record_error(trace.model, ABANDONED)
            raise
        except Exception as error:
            failure = ABANDONED if isinstance(error, ClientDisconnect) else as_http_error(error)
            if failure.status == 500:
                logger.exception("request %s failed", Headers(scope=scope).get("x-request-id"))
            self._metrics.record_error(trace.model, failure)
            await json_response(failure.body(), failure.status, failure.headers)(scope, receive, send_timed)
        finally:
            route = getattr(scope.get("route"), "path", "")
            self._metrics.record_request(trace.model, route, trace.status, trace.elapsed())

    def _authorize(self, scope: Scope) -> None:
        if self._api_key is None or scope["path"] in OPEN_PATHS:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if not (hmac.compare_digest(key.encode(), self._api_key.encode()) and scheme.lower() == "bearer"):
            message = "send the server's API key as `Authorization: Bearer KEY`"
            raise HTTPError(401, "unauthorized", message, headers={"www-authenticate": "Bearer"})

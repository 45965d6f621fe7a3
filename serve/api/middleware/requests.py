"""The middleware that every request passes through."""

import asyncio
import logging
import math
import time

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rewardserve.serve.api.headers import declared_length, timeout_seconds
from rewardserve.serve.api.json_io import error_response
from rewardserve.serve.api.middleware.auth import Access
from rewardserve.serve.api.middleware.body_limits import BodyLimiter
from rewardserve.serve.api.middleware.paths import route_path
from rewardserve.serve.errors import ServiceError, as_http_error
from rewardserve.serve.service.context import RequestContext
from rewardserve.serve.service.service import Service

logger = logging.getLogger(__name__)

ABANDONED = as_http_error(ServiceError("abandoned", "the caller left before the reply"))


class RequestMiddleware:
    """Checks a request's access, size and deadline, turns errors into replies, and records its metrics."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, settings = app, service, service.settings
        self._access = Access(settings.api_key, settings.allowed_hosts, settings.admin_key)
        self._bodies = BodyLimiter(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["path"] = scope.get("root_path", "") + route_path(scope)  # The prefix alone is the home page.
        context = scope.setdefault("state", {})["context"] = RequestContext()
        started, status = time.perf_counter(), ABANDONED.status

        async def send_timed(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers.append("server-timing", _server_timing(context, started))
                if context.fingerprint:  # Some callers' formats have no place for it in the body.
                    headers.append("x-fingerprint", context.fingerprint)
            await send(message)

        try:
            await self._handle(scope, receive, send_timed)
        except asyncio.CancelledError:
            self._service.record_error(context.model, ABANDONED)
            raise
        except Exception as error:
            failure = ABANDONED if isinstance(error, ClientDisconnect) else as_http_error(error)
            if failure.status == 500:
                logger.exception("request %s failed", Headers(scope=scope).get("x-request-id"))
            # Its frames hold the body, in a cycle that would last until the next garbage collection.
            error.__traceback__ = error.__context__ = None
            self._service.record_error(context.model, failure)
            await error_response(failure)(scope, receive, send_timed)
        finally:
            route = getattr(scope.get("route"), "path", "")
            self._service.metrics.record_request(context.model, route, status, time.perf_counter() - started)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._access.check(scope, headers)
        seconds = timeout_seconds(headers)

        async def send_in_full(message: Message) -> None:
            timer.deadline = math.inf
            await send(message)

        with self._bodies.metered(receive, declared_length(headers)) as metered:
            if seconds == math.inf:
                return await self._app(scope, metered, send)
            with anyio.move_on_after(seconds) as timer:
                if seconds:
                    return await self._app(scope, metered, send_in_full)
        raise ServiceError("deadline_exceeded", f"there was no answer within {seconds:g} seconds")


def _server_timing(context: RequestContext, started: float) -> str:
    stages = {**(vars(context.timing) if context.timing else {}), "total": time.perf_counter() - started}
    return ", ".join(f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in stages.items())

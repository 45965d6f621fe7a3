"""The routes that reload the models, and put them to sleep. Only a server with an admin key has them."""

import asyncio
import secrets
from typing import Any

from fastapi import APIRouter, Request, Response

from rewardserve.clients.schemas import ErrorReply, ReloadReply, RequestOptions, SleepReply
from rewardserve.serve.admin.coordinator import Action, Coordinator
from rewardserve.serve.api.json_io import json_response, parse_json, service_of
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.rpc import Shared, Unreachable

POLL_SECONDS = 0.05
_PAUSE = {
    "type": "boolean",
    "default": False,
    "description": "Takes the old models off the device first. Calls get status 503 meanwhile.",
}
_FAILURES = {
    401: "The admin key is missing or wrong.",
    409: "It could not be done, and nothing has changed.",
    503: "The collector is restarting.",
}

router = APIRouter(
    prefix="/admin",
    tags=["admin"],
    responses={status: {"model": ErrorReply, "description": why} for status, why in _FAILURES.items()},
)


def _described(**fields: object) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    content = {"application/json": {"schema": schema, "examples": {}}}
    return {"requestBody": {"required": False, "content": content}, "security": [{"Admin key": []}]}


@router.post("/reload", response_model=ReloadReply, openapi_extra=_described(pause=_PAUSE))
async def reload(request: Request) -> Response:
    """Reads the settings and checkpoints again, and serves them once every replica has checked them."""
    pause = (await _read(request, "pause")).get("pause", False)
    if not isinstance(pause, bool):
        raise ServiceError("invalid_request", "pause must be true or false")
    return await _carry_out(request, "reload with a pause" if pause else "reload")


@router.post("/sleep", response_model=SleepReply, openapi_extra=_described())
async def sleep(request: Request) -> Response:
    """Finishes the calls that have been accepted, and frees the devices. Later calls get status 503."""
    await _read(request)
    return await _carry_out(request, "sleep")


@router.post("/wake", response_model=SleepReply, openapi_extra=_described())
async def wake(request: Request) -> Response:
    """Brings the weights back, and takes calls again."""
    await _read(request)
    return await _carry_out(request, "wake")


async def _read(request: Request, *known: str) -> dict[str, Any]:
    """Reads a body, which may be empty. A client's URL may carry scoring options, which mean nothing here."""
    content = await request.body()
    document = parse_json(content, service_of(request).settings) if content.strip() else {}
    if not isinstance(document, dict):
        raise ServiceError("invalid_request", "the body must be a JSON object")
    takes = f"takes only {', '.join(known)}, in its body" if known else "takes none"
    unknown = [name for name in document if name not in known]
    unknown += [name for name in request.query_params if name not in RequestOptions.model_fields]
    if unknown:
        raise ServiceError("invalid_request", f"unknown field {unknown[0]!r:.100}; this route {takes}")
    return document


async def _carry_out(request: Request, action: Action) -> Response:
    """Waits for the action, which goes on if the caller leaves. A retry with its key joins it."""
    coordinator: Shared[Coordinator] = request.app.state.coordinator
    key = request.headers.get("idempotency-key") or secrets.token_hex()
    try:
        while (outcome := await coordinator.call(Coordinator.outcome, key, action)) is None:
            await asyncio.sleep(POLL_SECONDS)
    except Unreachable as error:
        raise ServiceError("collector_unavailable", "the collector is restarting; try again") from error
    if isinstance(outcome, ServiceError):
        raise ServiceError(outcome.code, outcome.message)
    return json_response(outcome.model_dump())

"""The routes that describe the server."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from rewardserve.clients.schemas import ModelsReply
from rewardserve.serve.api.json_io import json_response, service_of
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.rpc import Unreachable

router = APIRouter(tags=["status"])


@router.get("/models", response_model=ModelsReply)
async def models(request: Request) -> Response:
    """Lists the models, with their fingerprints, limits and how they are run."""
    service = service_of(request)
    if not service.models:
        service.require_open()
    descriptions = [model.describe() | service.readiness.describe(model) for model in service.models.values()]
    capacity = {"limits": service.published_limits(), "replicas": service.reporter.replicas}
    return json_response(
        {"default": service.default, "models": descriptions, **capacity, "asleep": service.is_asleep}
    )


@router.get("/health")
async def health(request: Request) -> Response:
    """Succeeds unless a model is stuck or has lost its device."""
    service_of(request).require_healthy()
    return json_response({"status": "ok"})


@router.get("/ready")
async def ready(request: Request) -> Response:
    """Succeeds once the models have given a real score. It counts any that still wait for an endpoint.

    It fails while the server sleeps.
    """
    service = service_of(request)
    service.require_ready()
    unready = sum(service.readiness.reason(model) is not None for model in service.models.values())
    return json_response({"status": "ready", **({"unready_models": unready} if unready else {})})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Gives the whole service's metrics in Prometheus's text format."""
    try:
        exposition = await service_of(request).reporter.exposition()
    except Unreachable as error:
        raise ServiceError("collector_unavailable", "the collector is restarting; try again") from error
    return Response(exposition, media_type=CONTENT_TYPE_LATEST)

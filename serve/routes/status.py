"""The routes that describe the server."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST

from rewardserve.clients.schemas import ModelsReply
from rewardserve.serve.bodies import json_response
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.service import Service

router = APIRouter(tags=["status"])


@router.get("/models", response_model=ModelsReply)
async def models(request: Request) -> Response:
    """Lists the models, with their fingerprints, limits and how they are run."""
    service: Service = request.app.state.service
    descriptions = [model.describe() for model in service.models.values()]
    return json_response({"default": service.default, "models": descriptions})


@router.get("/health")
async def health() -> Response:
    """Answers while the replica is alive."""
    return json_response({"status": "ok"})


@router.get("/ready")
async def ready(request: Request) -> Response:
    """Succeeds once every model has given a real score."""
    if not request.app.state.service.ready:
        raise HTTPError(503, "not_ready", "the models are not ready to score", headers={"retry-after": "1"})
    return json_response({"status": "ready"})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Gives this replica's metrics in Prometheus's text format."""
    return Response(request.app.state.service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
async def home() -> Response:
    return RedirectResponse("docs")

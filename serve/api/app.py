"""Assembles the HTTP application from its routes and middleware."""

from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rewardserve.serve.admin.coordinator import Coordinator
from rewardserve.serve.api import peers
from rewardserve.serve.api.middleware.direct_routes import DirectRoutes
from rewardserve.serve.api.middleware.requests import RequestMiddleware
from rewardserve.serve.api.openapi import complete_description, describe_key
from rewardserve.serve.api.routes import admin, docs, openrlhf, playground, runs, scoring, slime, status
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.rpc import Shared
from rewardserve.serve.service.service import Service

_SCORING_ROUTERS = (scoring.router, openrlhf.router, slime.router, peers.router)


def create_app(service: Service, coordinator: Shared[Coordinator] | None = None) -> FastAPI:
    """With an admin key in the service's settings, the admin routes hand their calls to `coordinator`."""
    app = FastAPI(
        title="rewardserve",
        summary="Turns (prompt, response) pairs into rewards.",
        version=version("rewardserve"),
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: _no_such_route, RequestValidationError: _bad_parameter},
    )
    app.state.service, app.state.coordinator = service, coordinator
    for router in (*_SCORING_ROUTERS, runs.router, status.router, playground.router, docs.router):
        app.include_router(router)
    if service.settings.admin_key is not None:
        app.include_router(admin.router)
    app.add_middleware(DirectRoutes, routers=_SCORING_ROUTERS)
    app.add_middleware(RequestMiddleware, service=service)
    complete_description(
        app, example_model=next(iter(service.models), None) if service.default is None else None
    )
    if service.settings.api_key is not None:
        describe_key(app)
    if service.settings.admin_key is not None:
        schemes = app.openapi()["components"].setdefault("securitySchemes", {})
        schemes["Admin key"] = {"type": "http", "scheme": "bearer"}
    return app


async def _bad_parameter(request: Request, error: RequestValidationError) -> NoReturn:
    problem = error.errors()[0]
    raise ServiceError("invalid_request", f"{problem['loc'][-1]!s:.100}: {problem['msg']}")


async def _no_such_route(request: Request, error: HTTPException) -> NoReturn:
    code = "method_not_allowed" if error.status_code == 405 else "unknown_route"
    message = f"there is no {request.method} {request.url.path:.100}; /docs lists the routes"
    raise ServiceError(code, message, headers=error.headers or {})

"""The HTTP application. It knows nothing of Ray."""

from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from rewardserve.serve.errors import HTTPError
from rewardserve.serve.gateway import Gateway
from rewardserve.serve.openapi import complete_description
from rewardserve.serve.routes import scoring, status
from rewardserve.serve.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="rewardserve",
        summary="Turns (prompt, response) pairs into rewards.",
        version=version("rewardserve"),
        redoc_url=None,
        swagger_ui_parameters={"tryItOutEnabled": True},
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.service = service
    app.include_router(scoring.router)
    app.include_router(status.router)
    app.add_middleware(Gateway, metrics=service.metrics, api_key=service.settings.api_key)
    complete_description(app, service.default, any_model=next(iter(service.models)))
    return app


async def _no_such_route(request: Request, error: HTTPException) -> NoReturn:
    code = "method_not_allowed" if error.status_code == 405 else "unknown_route"
    message = f"there is no {request.method} {request.url.path:.100}; /docs lists the routes"
    raise HTTPError(error.status_code, code, message, headers=error.headers or {})

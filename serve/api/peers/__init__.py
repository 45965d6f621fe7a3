"""The routes of other servers, one file for each, so that their callers need not change."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from rewardserve.serve.api.json_io import read_unless_full
from rewardserve.serve.api.peers import sglang, tei, vllm
from rewardserve.serve.api.peers.forms import Form

FORMS = (*vllm.FORMS, *sglang.FORMS, *tei.FORMS)
_OUR_PATHS = ("/score", "/rerank")
_OUR_KEYS = ("pairs", "prompt", "response", "responses", "messages", "text", "token_ids")


def form_on_our_route(path: str, document: Mapping[str, Any]) -> Form[Any] | None:
    """Finds the peer whose body this is. Returns None for a body of our own."""
    return _form_of(path, document) if document.keys().isdisjoint(_OUR_KEYS) else None


def _form_of(path: str, document: Mapping[str, Any]) -> Form[Any] | None:
    given = (form for form in FORMS if path in form.paths and any(key in document for key in form.keys))
    return next(given, None)


def _endpoint(path: str, usual: Form[Any]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        document = await read_unless_full(request)
        return await (_form_of(path, document) or usual).answer(request, document)

    return answer


def _router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)  # Each peer's own manual describes them.
    for path in dict.fromkeys(path for form in FORMS for path in form.paths if path not in _OUR_PATHS):
        forms = [form for form in FORMS if path in form.paths]
        methods = {method for form in forms for method in form.methods}
        routes.add_api_route(path, _endpoint(path, forms[0]), methods=methods)
    routes.add_api_route("/v1/models", vllm.list_models, methods=["GET"])
    return routes


router = _router()

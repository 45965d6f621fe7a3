"""From an HTTP request to a checked body, and from a reply to JSON."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request
from starlette.responses import Response

from rewardserve.clients.schemas import RequestOptions
from rewardserve.serve.errors import HTTPError

Body = TypeVar("Body", bound=RequestOptions)

PROBLEMS_SHOWN = 10
_JSON_OPTIONS = {"weights", "per_token", "step"}


async def read_body(request: Request, schema: type[Body]) -> Body:
    """Reads the JSON body, with the query string's options where the body has none."""
    document = _parse_json(await request.body())
    if not isinstance(document, dict):
        raise HTTPError(422, "invalid_request", "the body must be a JSON object")
    options = _query_options(request.query_params)
    # Null is a value of `on_error`. For any other option it means "not given", and leaves the URL's in force.
    unset = {name for name in options if document.get(name) is None and name != "on_error"}
    try:
        return schema.model_validate({**options, **document, **{name: options[name] for name in unset}})
    except ValidationError as error:
        problems = list(dict.fromkeys(_describe(problem) for problem in error.errors()))
        raise HTTPError(422, "invalid_request", "; ".join(problems[:PROBLEMS_SHOWN])) from None


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaping everything outside ASCII lets a lone surrogate in a caller's text be echoed.
    content = json.dumps(body, allow_nan=False, ensure_ascii=True, separators=(",", ":"))
    return Response(content, status, headers, media_type="application/json")


def _parse_json(content: bytes) -> object:
    try:
        return json.loads(content, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise HTTPError(400, "invalid_json", f"the body is not valid JSON: {error}") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


def _query_options(query: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = dict(query)
    if unknown := [name for name in options if name not in RequestOptions.model_fields]:
        known = ", ".join(RequestOptions.model_fields)
        raise HTTPError(422, "invalid_request", f"unknown option {unknown[0]!r:.100}; the URL takes: {known}")
    if "on_error" in options:
        with suppress(ValueError):
            options["on_error"] = None if query["on_error"] == "null" else float(query["on_error"])
    for name in options.keys() & _JSON_OPTIONS:
        with suppress(ValueError, RecursionError):  # Left as text, it is refused with the type that it needs.
            options[name] = json.loads(query[name])
    return options


def _describe(problem: ErrorDetails) -> str:
    field = problem["loc"][0] if problem["loc"] else "the body"
    if problem["type"] == "extra_forbidden":
        return f"unknown field {field!r:.100}"
    if field == "on_error":
        return "on_error must be 'fail', null or a finite number"
    return f"{field}: {problem['msg']}"

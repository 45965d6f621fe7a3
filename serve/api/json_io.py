"""Turns an HTTP request into a validated body, and a result into a JSON reply."""

import itertools
import json
import json.decoder
import json.scanner
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request
from starlette.responses import Response

from rewardserve.clients.schemas import RequestOptions
from rewardserve.models.core.results import Result
from rewardserve.serve.api.headers import declared_length
from rewardserve.serve.api.json_structure import check_structure
from rewardserve.serve.config.limits import Limits
from rewardserve.serve.errors import ServiceError, as_http_error, too_large
from rewardserve.serve.service.context import SMALL_BODY_BYTES, RequestContext, in_thread
from rewardserve.serve.service.service import Service

Body = TypeVar("Body", bound=RequestOptions)
Schema = TypeVar("Schema", bound=BaseModel)

_Scanner = Callable[[str, int], Any]

_PROBLEMS_SHOWN = 10
_ITEM_LIST = re.compile(r'(?<!\\)"(?:pairs|responses|query)"\s*:\s*\[\Z')
_JSON_OPTIONS = {
    name
    for name, schema in RequestOptions.model_json_schema()["properties"].items()
    if all(each.get("type") != "string" for each in schema.get("anyOf", [schema]))
}
"""The options that cannot be text. A URL gives their values as JSON."""
_MOST_PROBLEMS = 1000
_SMALL_REPLY_TOKENS = 32_768
_SLICE_ITEMS = 16
# Escaping everything outside ASCII lets a lone surrogate in a caller's text be echoed.
_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=True, separators=(",", ":")).encode


async def read_body(request: Request, schema: type[Body]) -> Body:
    return await body_of(request, await _read_document(request), schema)


async def read_unless_full(request: Request) -> dict[str, Any]:
    """Reads the body, unless it is large and the queue would refuse it anyway."""
    if declared_length(request.headers) > SMALL_BODY_BYTES:
        service_of(request).admission.require_capacity_for_large()
    return await _read_document(request)


async def _read_document(request: Request) -> dict[str, Any]:
    """Reads the body, which must be a JSON object."""
    content, context, limits = bytearray(), context_of(request), service_of(request).settings
    async for chunk in request.stream():
        content += chunk
    context.body_bytes = len(content)
    document = await context.offload(lambda: parse_json(content, limits))
    content.clear()
    if not isinstance(document, dict):
        raise ServiceError("invalid_request", "the body must be a JSON object")
    return document


async def body_of(request: Request, document: dict[str, Any], schema: type[Body]) -> Body:
    """Validates a body, with the query string's options where it has none."""
    context = context_of(request)
    body = await context.offload(lambda: validate(schema, _with_options(document, request.query_params)))
    if body.run is not None:
        context.idempotency_key = request.headers.get("idempotency-key")
    return body


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)


def context_of(request: Request) -> RequestContext:
    return cast(RequestContext, request.scope["state"]["context"])


def _with_options(document: dict[str, Any], query: Mapping[str, str]) -> dict[str, Any]:
    options = _query_options(query)
    # Null is a value of `on_error`. For any other option it means "not given", and leaves the URL's in force.
    unset = {name for name in options if document.get(name) is None and name != "on_error"}
    return {**options, **document, **{name: options[name] for name in unset}}


def validate(schema: type[Schema], fields: Mapping[str, Any]) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        if (count := error.error_count()) > _MOST_PROBLEMS:
            raise ServiceError("invalid_request", f"{count} fields are unknown or invalid") from None
        problems = list(dict.fromkeys(_describe(problem) for problem in error.errors()))
        raise ServiceError("invalid_request", "; ".join(problems[:_PROBLEMS_SHOWN])) from None


def json_response(body: object) -> Response:
    return Response(_encode(body), media_type="application/json")


def error_response(error: Exception) -> Response:
    failure = as_http_error(error)
    return Response(_encode(failure.body()), failure.status, failure.reply_headers(), "application/json")


async def result_response(request: Request, result: Result, **fields: object) -> Response:
    """Writes a model's reply. A large one is encoded in a thread, in slices, as the encoder holds the GIL."""
    body = {"model": result.model, "fingerprint": result.fingerprint, "usage": vars(result.usage), **fields}
    if result.usage.tokens <= _SMALL_REPLY_TOKENS and not context_of(request).is_large:
        return json_response(body)
    content = await in_thread(lambda: b"".join(map(str.encode, _slices(body))))
    return Response(content, media_type="application/json")


def _slices(body: Mapping[str, object]) -> Iterator[str]:
    yield "{"
    for place, (name, value) in enumerate(body.items()):
        yield f"{',' if place else ''}{_encode(name)}:"
        if not isinstance(value, list):
            yield _encode(value)
            continue
        yield "["
        for start in range(0, len(value), _SLICE_ITEMS):
            yield ("," if start else "") + _encode(value[start : start + _SLICE_ITEMS])[1:-1]
        yield "]"
    yield "}"


def parse_json(content: bytes | bytearray, limits: Limits) -> object:
    """Parses a body within the limits, and refuses NaN and infinity."""
    check_structure(content, limits)
    decoder: Any = json.JSONDecoder(parse_constant=_finite, parse_float=_finite, parse_int=_whole)
    if len(content) > SMALL_BODY_BYTES:
        # The scanner in C would keep every other thread waiting, for up to a second.
        decoder.scan_once = _counting_items(vars(json.scanner)["py_make_scanner"](decoder), limits.max_pairs)
    try:
        return decoder.decode(content.decode("utf-8-sig", "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise ServiceError("invalid_json", f"the body is not valid JSON: {error}") from None


def _counting_items(scan: _Scanner, most: int) -> _Scanner:
    """Makes a scanner stop as soon as the body's list of items is too long, with the rest of it unread."""
    scan_object, scan_array = (vars(json.decoder)[name] for name in ("JSONObject", "JSONArray"))

    def scan_body(text: str, start: int) -> Any:
        is_object = text.startswith("{", start)
        return (
            scan_object((text, start + 1), True, scan_field, None, None) if is_object else scan(text, start)
        )

    def scan_field(text: str, start: int) -> Any:
        if not _ITEM_LIST.search(text, max(0, start - 64), start + 1):
            return scan(text, start)
        numbers = itertools.count(1)

        def scan_item(text: str, start: int) -> Any:
            item = scan(text, start)
            if next(numbers) > most:
                raise too_large(f"the request has more than the limit of {most} items", "max_pairs")
            return item

        return scan_array((text, start + 1), scan_item)

    return scan_body


def _finite(text: str) -> float:
    if not (text.isascii() and math.isfinite(number := float(text))):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


def _whole(text: str) -> int:
    if not text.isascii():  # The scanner in Python takes the digits of any script.
        raise ValueError(f"{text:.30} is not a number")
    return int(text)


def _query_options(query: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = dict(query)
    if unknown := [name for name in options if name not in RequestOptions.model_fields]:
        known = ", ".join(RequestOptions.model_fields)
        raise ServiceError("invalid_request", f"unknown option {unknown[0]!r:.100}; the URL takes: {known}")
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
    return f"{field!s:.100}: {problem['msg']}"

"""What every peer's adapter is made of: a body, the inputs that it stands for, a reply and an error."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import numpy as np
from fastapi import Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from rewardserve.clients.schemas import RequestOptions
from rewardserve.models.core.pooling import Pooling, PoolingContent, PoolingInput
from rewardserve.serve.api.json_io import context_of, json_response, service_of, validate
from rewardserve.serve.errors import HTTPError, ServiceError, as_http_error
from rewardserve.serve.service.context import in_thread

Floats = NDArray[np.float64]
T = TypeVar("T")
ListOf = Annotated[list[T], Field(fail_fast=True)]
"""A list that reports only its first bad item, so that trying it as each type of a union costs little."""
Texts = StrictStr | ListOf[StrictStr]
TokenIds = ListOf[StrictInt] | ListOf[ListOf[StrictInt]]

_URL_OPTIONS = ("model", "expect_fingerprint")
_SMALL_REPLY_NUMBERS = 4096
_ERROR_TYPES = {404: "NotFoundError", 503: "ServiceUnavailableError"}


class PeerBody(BaseModel):
    """A request in a peer's form. It declares only the fields that we honour, so any other is refused."""

    model_config = ConfigDict(extra="forbid")
    any_model: ClassVar[str | None] = None
    """The value of `model` that names no model in particular."""

    model: str | None = None

    def to_inputs(self) -> list[PoolingInput]:
        raise NotImplementedError

    def to_reply(self, result: Pooling) -> object:
        raise NotImplementedError


Body = TypeVar("Body", bound=PeerBody)


@dataclass
class PeerError(HTTPError):
    """An error with a body in a peer's form."""

    content: Any = None

    def body(self) -> Any:
        return self.content


@dataclass(frozen=True)
class Form(Generic[Body]):
    """One of a peer's requests. Any of `keys` tells it from the other bodies that its `paths` take."""

    body: type[Body]
    paths: Sequence[str]
    keys: Sequence[str]
    restate_error: Callable[[HTTPError], tuple[int, object]]
    methods: Sequence[str] = ("POST",)

    async def answer(self, request: Request, document: Mapping[str, Any]) -> Response:
        try:
            return await self._answer(request, document)
        except Exception as error:
            ours = as_http_error(error)
            status, content = self.restate_error(ours)
            raise PeerError(status, ours.code, ours.message, ours.items, ours.headers, content) from error

    async def _answer(self, request: Request, document: Mapping[str, Any]) -> Response:
        context = context_of(request)
        given = {name: value for name, value in document.items() if value is not None}
        body = await context.offload(lambda: validate(self.body, given))
        inputs = await context.offload(body.to_inputs)
        if not inputs:
            raise refusal("the list of inputs is empty")
        result = await service_of(request).pool(_options(request, body), inputs, context)

        def write() -> Response:
            return json_response(body.to_reply(result))

        is_small = sum(each.logits.size for each in result.outputs) <= _SMALL_REPLY_NUMBERS
        return await (context.offload if is_small else in_thread)(write)


def _options(request: Request, body: PeerBody) -> RequestOptions:
    options: dict[str, Any] = dict(request.query_params)
    if unknown := [name for name in options if name not in _URL_OPTIONS]:
        raise refusal(f"unknown option {unknown[0]!r:.100}; this URL takes: {', '.join(_URL_OPTIONS)}")
    if body.model and body.model != body.any_model:
        options["model"] = body.model
    return RequestOptions(**options)


def refusal(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)


def openai_error(error: HTTPError) -> tuple[int, dict[str, object]]:
    """Gives an error's status and fields as servers of OpenAI's API have them."""
    status = 400 if error.status == 422 else error.status
    kind = _ERROR_TYPES.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return status, {"message": error.message, "type": kind, "param": None, "code": status}


def is_one_input(given: Texts | TokenIds) -> bool:
    return isinstance(given, str) or (bool(given) and isinstance(given[0], int))


def contents_of(given: Any) -> list[PoolingContent]:
    """Lists the inputs in a field that holds a text, token ids, or a list of either."""
    return [given] if is_one_input(given) else given


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))


def probabilities(logits: Floats) -> Floats:
    """Applies softmax over the labels, or the sigmoid if there is only one."""
    if logits.shape[-1] == 1:
        return sigmoid(logits)
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def exact_logits(result: Pooling, field: str) -> list[Floats]:
    """Gives each input's logits for a caller who wants them raw, as `field` says."""
    if result.head.only_log_odds:
        raise ServiceError(
            "unsupported", f"{field} asks for logits, and {result.model} gives only probabilities"
        )
    return logits_of(result)


def logits_of(result: Pooling) -> list[Floats]:
    return [(each.logits if each.per_token else each.logits[0]).astype(np.float64) for each in result.outputs]


def only_label(result: Pooling, outputs: Sequence[Floats]) -> list[float]:
    if (count := len(result.head.labels)) > 1:
        raise ServiceError(
            "unsupported", f"this route needs a model with one label, and {result.model} has {count}"
        )
    return [float(each[0]) for each in outputs]


def best_first(scores: Sequence[float] | Floats) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def encoded(values: Floats, encoding_format: str) -> Any:
    if encoding_format == "base64":
        return base64.b64encode(values.astype("<f4").tobytes()).decode()
    return values.tolist()

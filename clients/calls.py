"""What each call sends and what its reply must satisfy. No I/O happens here."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from rewardserve.clients.errors import APIError, InvalidReply
from rewardserve.clients.schemas import (
    CompareReply,
    Details,
    ErrorReply,
    ModelsReply,
    RenderReply,
    RerankReply,
    ScoreReply,
    Weighting,
)

Turns = str | Sequence[Mapping[str, Any]]
Fields = Mapping[str, Any]
PairLike = tuple[Turns, Turns] | Fields
Candidate = str | Fields
Reply = TypeVar("Reply", bound=BaseModel)


@dataclass(frozen=True)
class Call(Generic[Reply]):
    path: str
    body: Fields | None
    reply_type: type[Reply]
    check: Callable[[Reply], None] = lambda reply: None

    def read(self, response: httpx.Response) -> Reply:
        if response.status_code != httpx.codes.OK:
            raise _api_error(response)
        try:
            reply = self.reply_type.model_validate(json.loads(response.content))
        except ValueError as error:
            raise InvalidReply(f"the reply from {self.path} is malformed: {error}") from error
        self.check(reply)
        return reply


def score(pairs: Iterable[PairLike], options: Fields) -> Call[ScoreReply]:
    items = _pair_objects(pairs)

    def check(reply: ScoreReply) -> None:
        _check_count("scores", reply.scores, len(items))
        _check_count("details", reply.details, len(items))
        for value, details in zip(reply.scores, reply.details, strict=True):
            _check_explained(value, details)

    return Call("/score", {"pairs": items, **options}, ScoreReply, check)


def rerank(
    prompt: Turns,
    responses: Iterable[Candidate],
    top_n: int | None,
    vote: Weighting | None,
    shared: Fields | None,
    options: Fields,
) -> Call[RerankReply]:
    if isinstance(responses, str | Mapping):
        raise TypeError("responses must be a list of candidates, not one candidate")
    candidates = list(responses)

    def check(reply: RerankReply) -> None:
        _check_count("results", reply.results, len(candidates[:top_n]))
        indices = {result.index for result in reply.results}
        if len(indices) < len(reply.results) or not indices <= set(range(len(candidates))):
            raise InvalidReply("the ranking repeats a candidate or names one that was not sent")
        for result in reply.results:
            _check_explained(result.score, result)

    body = {**(shared or {}), "prompt": prompt, "responses": candidates, "top_n": top_n, **options}
    return Call("/rerank", body if vote is None else {**body, "vote": vote}, RerankReply, check)


def compare(
    prompt: Turns, a: Candidate, b: Candidate, shared: Fields | None, options: Fields
) -> Call[CompareReply]:
    return Call("/compare", {**(shared or {}), "prompt": prompt, "a": a, "b": b, **options}, CompareReply)


def render(pairs: Iterable[PairLike], options: Fields) -> Call[RenderReply]:
    items = _pair_objects(pairs)

    def check(reply: RenderReply) -> None:
        _check_count("inputs", reply.inputs, len(items))

    return Call("/render", {"pairs": items, **options}, RenderReply, check)


def models() -> Call[ModelsReply]:
    return Call("/models", None, ModelsReply)


def _pair_objects(pairs: Iterable[PairLike]) -> list[Fields]:
    return [_pair_object(index, pair) for index, pair in enumerate(pairs)]


def _pair_object(index: int, pair: object) -> Fields:
    if isinstance(pair, Mapping):
        return dict(pair)
    if isinstance(pair, tuple | list) and len(pair) == 2:
        return {"prompt": pair[0], "response": pair[1]}
    raise TypeError(f"pairs[{index}] must be (prompt, response) or a mapping, not {pair!r:.60}")


def _check_count(name: str, received: Sequence[object], expected: int) -> None:
    if len(received) != expected:
        raise InvalidReply(f"expected {expected} {name}, but the reply has {len(received)}")


def _check_explained(value: float | None, details: Details) -> None:
    if value is None and details.error is None:
        raise InvalidReply("the reply has a null score with no error to explain it")


def _api_error(response: httpx.Response) -> APIError:
    status, request_id = response.status_code, response.headers.get("x-request-id")
    try:
        error = ErrorReply.model_validate_json(response.content).error
    except ValidationError:
        # It came from something in between: a load balancer, or Ray's proxy when a replica has died.
        retryable = status >= 500 or status in (408, 429)
        return APIError(status, "http_error", response.text[:200], retryable, request_id=request_id)
    return APIError(status, error.code, error.message, error.retryable, error.items, request_id)

"""The routes that run a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from rewardserve.clients import schemas
from rewardserve.models.model import RewardModel
from rewardserve.models.results import Result
from rewardserve.serve import examples
from rewardserve.serve.bodies import json_response, read_body
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.openapi import documented
from rewardserve.serve.service import Service

router = APIRouter(tags=["scoring"])

SCORING_OPTIONS = schemas.RequestOptions.model_fields.keys() - {"model", "expect_fingerprint"}


@router.post("/score", **documented(schemas.ScoreRequest, schemas.ScoreReply, examples.SCORE))
async def score(request: Request) -> Response:
    """Scores one pair, or each of `pairs` in input order."""
    body = await read_body(request, schemas.ScoreRequest)
    result = await _model(request, body).ascore(_pairs(body), **_options(body))
    request.app.state.service.metrics.record_result(result, result.details)
    return _reply(request, result, scores=result.scores, details=result.details)


@router.post("/rerank", **documented(schemas.RerankRequest, schemas.RerankReply, examples.RERANK))
async def rerank(request: Request) -> Response:
    """Ranks responses to one prompt, best first, ties by index."""
    body = await read_body(request, schemas.RerankRequest)
    responses: list[Any] = body.responses
    result = await _model(request, body).arerank(
        body.prompt, responses, top_n=body.top_n, vote=body.vote, shared=_shared(body), **_options(body)
    )
    results = [{"index": ranked.index, "score": ranked.score, **ranked.details} for ranked in result.results]
    request.app.state.service.metrics.record_result(result, results)
    votes = {} if result.votes is None else {"votes": [vars(vote) for vote in result.votes]}
    return _reply(request, result, results=results, **votes)


@router.post("/compare", **documented(schemas.CompareRequest, schemas.CompareReply, examples.COMPARE))
async def compare(request: Request) -> Response:
    """Gives the probability that `a` is preferred to `b`."""
    body = await read_body(request, schemas.CompareRequest)
    result = await _model(request, body).acompare(
        body.prompt, **_given(body, ("a", "b")), shared=_shared(body), **_options(body)
    )
    request.app.state.service.metrics.record_result(result, result.details)
    return _reply(request, result, prob_a=result.prob_a, details=result.details)


@router.post("/render", **documented(schemas.ScoreRequest, schemas.RenderReply, examples.SCORE))
async def render(request: Request) -> Response:
    """Gives each pair's text and token ids, exactly as `/score` would use them."""
    body = await read_body(request, schemas.ScoreRequest)
    result = await _model(request, body).arender(_pairs(body), **_options(body))
    inputs = [{"text": item.text, "token_ids": item.token_ids, **item.details} for item in result.inputs]
    return _reply(request, result, inputs=inputs)


def _model(request: Request, options: schemas.RequestOptions) -> RewardModel:
    service: Service = request.app.state.service
    model = service.choose(options.model)
    request.state.trace.model = model.name
    if options.expect_fingerprint not in (None, model.fingerprint):
        message = f"{model.name} has fingerprint {model.fingerprint}, not {options.expect_fingerprint!r:.100}"
        raise HTTPError(409, "fingerprint_mismatch", message)
    return model


def _given(body: BaseModel, names: Iterable[str]) -> dict[str, Any]:
    given = body.model_fields_set
    return {name: getattr(body, name) for name in names if name in given}


def _options(body: schemas.RequestOptions) -> dict[str, Any]:
    # Null is a value of `on_error`. For the others it means "not given".
    given = _given(body, SCORING_OPTIONS)
    return {name: value for name, value in given.items() if value is not None or name == "on_error"}


def _shared(body: schemas.SharedFields) -> Mapping[str, Any]:
    return _given(body, schemas.SharedFields.model_fields.keys() - {"prompt"})


def _pairs(body: schemas.ScoreRequest) -> list[Any]:
    pair = _given(body, schemas.Pair.model_fields)
    if body.pairs is None and not pair:
        raise HTTPError(422, "invalid_request", "send `pairs`, or one pair such as `prompt` and `response`")
    if body.pairs is not None and pair:
        raise HTTPError(422, "invalid_request", f"`{next(iter(pair))}` belongs inside each of `pairs`")
    return [pair] if body.pairs is None else body.pairs


def _reply(request: Request, result: Result, **fields: object) -> Response:
    request.state.trace.timing = result.timing
    head = {"model": result.model, "fingerprint": result.fingerprint, "usage": vars(result.usage)}
    return json_response({**head, **fields})

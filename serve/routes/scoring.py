"""The routes that run a model."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from rewardserve.clients import schemas
from rewardserve.models.results import Result
from rewardserve.serve import examples
from rewardserve.serve.bodies import json_response, read_body
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.openapi import documented
from rewardserve.serve.scoring import chosen_model, given_fields, score_pairs, scoring_options

router = APIRouter(tags=["scoring"])


@router.post("/score", **documented(schemas.ScoreRequest, schemas.ScoreReply, examples.SCORE))
async def score(request: Request) -> Response:
    """Scores one pair, or each of `pairs` in input order."""
    body = await read_body(request, schemas.ScoreRequest)
    result = await score_pairs(request, body, _pairs(body))
    return _reply(request, result, scores=result.scores, details=result.details)


@router.post("/rerank", **documented(schemas.RerankRequest, schemas.RerankReply, examples.RERANK))
async def rerank(request: Request) -> Response:
    """Ranks responses to one prompt, best first, ties by index."""
    body = await read_body(request, schemas.RerankRequest)
    responses: list[Any] = body.responses
    result = await chosen_model(request, body).arerank(
        body.prompt,
        responses,
        top_n=body.top_n,
        vote=body.vote,
        shared=_shared(body),
        **scoring_options(body),
    )
    results = [{"index": ranked.index, "score": ranked.score, **ranked.details} for ranked in result.results]
    request.app.state.service.metrics.record_result(result, results)
    votes = {} if result.votes is None else {"votes": [vars(vote) for vote in result.votes]}
    return _reply(request, result, results=results, **votes)


@router.post("/compare", **documented(schemas.CompareRequest, schemas.CompareReply, examples.COMPARE))
async def compare(request: Request) -> Response:
    """Gives the probability that `a` is preferred to `b`."""
    body = await read_body(request, schemas.CompareRequest)
    result = await chosen_model(request, body).acompare(
        body.prompt, **given_fields(body, ("a", "b")), shared=_shared(body), **scoring_options(body)
    )
    request.app.state.service.metrics.record_result(result, result.details)
    return _reply(request, result, prob_a=result.prob_a, details=result.details)


@router.post("/render", **documented(schemas.ScoreRequest, schemas.RenderReply, examples.SCORE))
async def render(request: Request) -> Response:
    """Gives each pair's text and token ids, exactly as `/score` would use them."""
    body = await read_body(request, schemas.ScoreRequest)
    result = await chosen_model(request, body).arender(_pairs(body), **scoring_options(body))
    inputs = [{"text": item.text, "token_ids": item.token_ids, **item.details} for item in result.inputs]
    return _reply(request, result, inputs=inputs)


def _shared(body: schemas.SharedFields) -> Mapping[str, Any]:
    return given_fields(body, schemas.SharedFields.model_fields.keys() - {"prompt"})


def _pairs(body: schemas.ScoreRequest) -> list[Any]:
    pair = given_fields(body, schemas.Pair.model_fields)
    if body.pairs is None and not pair:
        raise HTTPError(422, "invalid_request", "send `pairs`, or one pair such as `prompt` and `response`")
    if body.pairs is not None and pair:
        raise HTTPError(422, "invalid_request", f"`{next(iter(pair))}` belongs inside each of `pairs`")
    return [pair] if body.pairs is None else body.pairs


def _reply(request: Request, result: Result, **fields: object) -> Response:
    request.state.trace.timing = result.timing
    head = {"model": result.model, "fingerprint": result.fingerprint, "usage": vars(result.usage)}
    return json_response({**head, **fields})

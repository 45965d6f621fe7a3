"""The routes that run a model."""

from fastapi import APIRouter, Request, Response

from rewardserve.clients import schemas
from rewardserve.serve.api import examples, peers
from rewardserve.serve.api.json_io import body_of, context_of, read_unless_full, result_response, service_of
from rewardserve.serve.api.openapi import documented

router = APIRouter(tags=["scoring"])


@router.post("/score", **documented(schemas.ScoreRequest, schemas.ScoreReply, examples.SCORE))
async def score(request: Request) -> Response:
    """Scores one pair, or each of `pairs` in input order."""
    document = await read_unless_full(request)
    if form := peers.form_on_our_route("/score", document):
        return await form.answer(request, document)
    body = await body_of(request, document, schemas.ScoreRequest)
    result = await service_of(request).score(body, context_of(request))
    return await result_response(request, result, scores=result.scores, details=result.details)


@router.post("/rerank", **documented(schemas.RerankRequest, schemas.RerankReply, examples.RERANK))
async def rerank(request: Request) -> Response:
    """Ranks responses to one prompt, best first, ties by index."""
    document = await read_unless_full(request)
    if form := peers.form_on_our_route("/rerank", document):
        return await form.answer(request, document)
    body = await body_of(request, document, schemas.RerankRequest)
    result = await service_of(request).rerank(body, context_of(request))
    results = [{"index": ranked.index, "score": ranked.score, **ranked.details} for ranked in result.results]
    votes = {} if result.votes is None else {"votes": [vars(vote) for vote in result.votes]}
    return await result_response(request, result, results=results, **votes)


@router.post("/compare", **documented(schemas.CompareRequest, schemas.CompareReply, examples.COMPARE))
async def compare(request: Request) -> Response:
    """Gives the probability that `a` is preferred to `b`."""
    body = await body_of(request, await read_unless_full(request), schemas.CompareRequest)
    result = await service_of(request).compare(body, context_of(request))
    return await result_response(request, result, prob_a=result.prob_a, details=result.details)


@router.post("/render", **documented(schemas.ScoreRequest, schemas.RenderReply, examples.SCORE))
async def render(request: Request) -> Response:
    """Gives each pair's text and token ids, exactly as `/score` would use them."""
    body = await body_of(request, await read_unless_full(request), schemas.ScoreRequest)
    result = await service_of(request).render(body, context_of(request))
    inputs = [{"text": item.text, "token_ids": item.token_ids, **item.details} for item in result.inputs]
    return await result_response(request, result, inputs=inputs)

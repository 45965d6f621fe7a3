"""Takes a model's arguments from a validated request body. The wire schema says which fields there are."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from rewardserve.clients import schemas
from rewardserve.models.core.pooling import Chat, PoolingInput
from rewardserve.models.core.results import Ranking, Scores
from rewardserve.serve.errors import ServiceError

_SERVER_OPTIONS = ("model", "expect_fingerprint", "run", "step")
"""The server acts on these options itself. Every other one goes to the model."""
_MODEL_OPTIONS = [name for name in schemas.RequestOptions.model_fields if name not in _SERVER_OPTIONS]
_SHARED_FIELDS = [name for name in schemas.SharedFields.model_fields if name != "prompt"]
_PAIR_FIELDS = list(schemas.Pair.model_fields)


def model_options(body: schemas.RequestOptions) -> dict[str, Any]:
    # Null is a value of `on_error`. For the others it means "not given".
    given = _given(body, _MODEL_OPTIONS)
    return {name: value for name, value in given.items() if value is not None or name == "on_error"}


def shared_fields(body: schemas.SharedFields) -> dict[str, Any]:
    """Returns the pair fields, other than the prompt, that go with every candidate."""
    return _given(body, _SHARED_FIELDS)


def pairs_in(body: schemas.ScoreRequest) -> list[Any]:
    pair = _given(body, _PAIR_FIELDS)
    if body.pairs is None and not pair:
        raise ServiceError("invalid_request", "send `pairs`, or one pair such as `prompt` and `response`")
    if body.pairs is not None and pair:
        raise ServiceError("invalid_request", f"`{next(iter(pair))}` belongs inside each of `pairs`")
    return [pair] if body.pairs is None else body.pairs


def as_scored(body: schemas.RerankRequest, ranking: Ranking) -> tuple[list[dict[str, Any]], Scores]:
    """Restates a ranking as the pairs and result of a call to `/score`, which is what the monitor reads."""
    results, shared = sorted(ranking.results, key=lambda ranked: ranked.index), shared_fields(body)
    pairs = [{**shared, **_candidate_fields(each), "prompt": body.prompt} for each in body.responses]
    scores, details = [each.score for each in results], [each.details for each in results]
    return pairs, Scores(ranking.model, ranking.fingerprint, ranking.usage, ranking.timing, scores, details)


def as_pair(given: PoolingInput) -> dict[str, Any]:
    """Restates a pooling input as a pair of the same size and prompt, for the queue to go by."""
    content = given.content
    if isinstance(content, Chat):
        return {"messages": content.messages}
    if isinstance(content, tuple):
        return {"prompt": content[0], "response": content[1]}
    return {"text" if isinstance(content, str) else "token_ids": content}


def _given(body: BaseModel, names: Iterable[str]) -> dict[str, Any]:
    given = body.model_fields_set
    return {name: getattr(body, name) for name in names if name in given}


def _candidate_fields(candidate: object) -> dict[str, Any]:
    fields = candidate if isinstance(candidate, Mapping) else {"response": candidate}
    return {name: value for name, value in fields.items() if value is not None}

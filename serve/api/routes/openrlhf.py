"""The route that OpenRLHF calls as a remote reward model."""

from typing import Any

from fastapi import APIRouter, Request, Response

from rewardserve.clients.schemas import ScoreReply
from rewardserve.models.text.policy.reader import PolicyReader
from rewardserve.serve.api.json_io import context_of, read_body, result_response, service_of
from rewardserve.serve.api.openapi import documented
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.service.rollouts import (
    Rollout,
    Trainer,
    TrainerRequest,
    refuse_partial_groups,
    text_in,
)

router = APIRouter(tags=["trainers"])

_PROMPT = "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n"
_EXAMPLES = {"One rollout": {"query": [f"{_PROMPT}4<|im_end|>"], "prompts": [_PROMPT], "labels": ["4"]}}


class OpenRLHFRequest(TrainerRequest):
    """OpenRLHF's request. Each `query` is a prompt and its response, in the policy's template."""

    query: list[Any] | None = None
    prompts: list[Any] | None = None
    labels: list[Any] | None = None


class OpenRLHFReply(ScoreReply):
    """The reply of `/score`, with the scores also under the name that OpenRLHF reads."""

    rewards: list[float]


@router.post("/get_reward", **documented(OpenRLHFRequest, OpenRLHFReply, _EXAMPLES))
async def get_reward(request: Request) -> Response:
    """Scores OpenRLHF's rollouts. Options go in the URL."""
    body = await read_body(request, OpenRLHFRequest)
    service_of(request).check_count(body.query or ())  # Before an object is made for each.
    rollouts = _rollouts(body)
    result = await service_of(request).score_rollouts(body, rollouts, TRAINER, context_of(request))
    if not all(isinstance(each, dict) and "group" in each for each in rollouts):
        advice = "use --train.agent_func_path with rewardserve.clients.openrlhf.agent_executor"
        refuse_partial_groups(result, f"OpenRLHF sends each rollout by itself; {advice}")
    return await result_response(
        request, result, rewards=result.scores, scores=result.scores, details=result.details
    )


def _rollouts(body: OpenRLHFRequest) -> list[Any]:
    if body.query is None and body.pairs is not None:
        return body.pairs
    if body.query is None or body.pairs is not None:
        raise ServiceError("invalid_request", "send either `query`, a list of texts, or `pairs`")
    columns = {"query": body.query}
    for field, name, values in (("prompt", "prompts", body.prompts), ("label", "labels", body.labels)):
        if values is None:
            continue
        if len(values) != len(body.query):
            message = f"`{name}` has {len(values)} items, but `query` has {len(body.query)}"
            raise ServiceError("invalid_request", message)
        columns[field] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _parse(rollout: Rollout, policy: PolicyReader | None) -> dict[str, Any]:
    query = text_in(rollout, "query")
    if policy is None:
        return {"text": query}
    # The query alone does not say where the response begins, since a policy can type a turn of its own.
    prompt = text_in(rollout, "prompt")
    return policy.read(prompt, policy.response_in(query, prompt), rollout.get("finished"))


TRAINER = Trainer(_parse, queue_seconds=170)  # OpenRLHF gives up after 180 seconds.

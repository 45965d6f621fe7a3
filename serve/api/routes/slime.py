"""The route that slime calls as a remote reward model."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import RootModel

from rewardserve.clients.schemas import ScoreReply
from rewardserve.models.core.errors import ItemError
from rewardserve.models.text.policy.reader import PolicyReader
from rewardserve.serve.api.json_io import context_of, json_response, read_body, result_response, service_of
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
_EXAMPLES = {"One sample": {"prompt": _PROMPT, "response": "4<|im_end|>", "label": "4"}}


class SlimeRequest(TrainerRequest):
    """One of slime's samples. `prompt` is in the policy's template, and `response` has its stop token."""

    prompt: Any = None
    response: Any = None
    label: Any = None


class SlimeReply(RootModel[float | ScoreReply]):
    """The reward alone, as slime takes the whole reply for it. `pairs` are answered as by `/score`."""


@router.post("/slime/reward", **documented(SlimeRequest, SlimeReply, _EXAMPLES))
async def slime_reward(request: Request) -> Response:
    """Scores one of slime's samples. Options go in the URL."""
    body = await read_body(request, SlimeRequest)
    if (body.pairs is None) == (body.prompt is None and body.response is None):
        raise ServiceError("invalid_request", "send either `prompt` and `response`, or `pairs`")
    sample = {"prompt": body.prompt, "response": body.response, "label": body.label}
    rollouts = [sample] if body.pairs is None else body.pairs
    result = await service_of(request).score_rollouts(body, rollouts, TRAINER, context_of(request))
    if body.pairs is None:
        advice = "use --custom-rm-path rewardserve.clients.slime.reward with --group-rm"
        refuse_partial_groups(result, f"slime sends this route one at a time; {advice}")
        return json_response(result.scores[0])
    return await result_response(request, result, scores=result.scores, details=result.details)


def _parse(rollout: Rollout, policy: PolicyReader | None) -> dict[str, Any]:
    has_messages = isinstance(rollout.get("prompt"), list)
    prompt = rollout["prompt"] if has_messages else text_in(rollout, "prompt")
    response = text_in(rollout, "response")
    if policy is not None:
        return policy.read(prompt, response, rollout.get("finished"))
    if has_messages:
        raise ItemError("unreadable_rollout", "a prompt of messages needs the setting policy_tokenizer")
    return {"text": prompt + response}


TRAINER = Trainer(_parse, queue_seconds=110)  # slime gives up after 120 seconds.

"""slime's custom reward hook: `--custom-rm-path rewardserve.clients.slime.reward`."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from rewardserve.clients.client import AsyncRewardClient
from rewardserve.clients.columns import PAIR_FIELDS, fields_in
from rewardserve.clients.rollouts import (
    cell,
    hook_settings,
    refuse_partial_groups,
    task_of,
    warn_of_failures,
)
from rewardserve.clients.schemas import Options

__all__ = ["reward", "reward_from_ids"]

_FINISHED = {"completed": True, "truncated": False}


class _SlimeClient(AsyncRewardClient):
    _score_path = "/slime/reward"


async def reward(args: Any, sample: Any, **_: Any) -> Any:
    """Scores a sample or a list of them at `--rm-url`, or else REWARDSERVE_URL, with REWARDSERVE_API_KEY."""
    return await _reward(args, sample, sends_ids=False)


async def reward_from_ids(args: Any, sample: Any, **_: Any) -> Any:
    """Does what `reward` does, but sends each sample's ids, for a model with the policy's tokenizer."""
    return await _reward(args, sample, sends_ids=True)


async def _reward(args: Any, given: Any, sends_ids: bool) -> Any:
    if not (samples := given if isinstance(given, list) else [given]):
        return []
    client = _client(getattr(args, "rm_url", None))
    reply = await client.score([_rollout(each, sends_ids) for each in samples], **_step(samples[-1]))
    if not getattr(args, "group_rm", False):
        refuse_partial_groups(reply, "slime sends them so only with --group-rm")
    warn_of_failures(reply)
    return reply.scores if isinstance(given, list) else reply.scores[0]


def _rollout(sample: Any, sends_ids: bool) -> dict[str, Any]:
    metadata = sample.metadata if isinstance(sample.metadata, Mapping) else {}
    fields = fields_in(metadata, {}) | ({"token_ids": sample.tokens} if sends_ids else {})
    if sends_ids or (isinstance(sample.prompt, str) and "messages" not in fields):
        fields.pop("tools", None)  # The policy's template has written them into the prompt.
    return {
        "prompt": sample.prompt,
        "response": sample.response,
        "label": cell(sample.label),
        "id": sample.index,
        "group": sample.group_index,
        "task": task_of(metadata.get("task")),
        "finished": _FINISHED.get(sample.status.value),
        PAIR_FIELDS: fields,
    }


def _step(sample: Any) -> Options:
    """Uses the version of the sampler's weights as the step, since slime tells a reward hook no step."""
    version = str(sample.weight_versions[-1]) if sample.weight_versions else ""
    return {"step": int(version)} if version.isdecimal() else {}


@cache
def _client(url: str | None) -> _SlimeClient:
    return _SlimeClient(url and re.sub(r"/slime/reward(?=[?,]|$)", "", url), **hook_settings())

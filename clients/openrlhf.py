"""A reward function for OpenRLHF, which unlike its own HTTP call can send a key and outlast a restart.

`--reward.remote_url` takes the path of this file, or of one that sets `reward_func = RewardFunction(...)`.
For a group judge or token ids, `--train.agent_func_path` takes one with `AgentExecutor = agent_executor()`.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from typing_extensions import Unpack

from rewardserve.clients.client import AsyncRewardClient, ClientSettings, RewardClient
from rewardserve.clients.columns import PAIR_FIELDS
from rewardserve.clients.rollouts import (
    CLIENT_DEFAULTS,
    cell,
    group_of,
    hook_settings,
    logger,
    warn_of_failures,
)

__all__ = ["RewardFunction", "agent_executor", "reward_func"]


class _OpenRLHFClient(RewardClient):
    _score_path = "/get_reward"


class _AsyncOpenRLHFClient(AsyncRewardClient):
    _score_path = "/get_reward"


class RewardFunction:
    """A `reward_func` for OpenRLHF. It takes the same arguments as `RewardClient`."""

    def __init__(
        self, url: str | Sequence[str] | None = None, **client_settings: Unpack[ClientSettings]
    ) -> None:
        self._client = _OpenRLHFClient(url, **(CLIENT_DEFAULTS | client_settings))

    def __call__(
        self, queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any]
    ) -> dict[str, list[float | None]]:
        """Scores each query, which is a prompt and its response in the policy's template."""
        with _logging_errors():
            rollouts = [
                {"query": query, "prompt": prompt, "label": cell(label)}
                for query, prompt, label in zip(queries, prompts, labels, strict=True)
            ]
            reply = self._client.score(rollouts)
        warn_of_failures(reply)
        return {"rewards": reply.scores, "scores": reply.scores}


def reward_func(
    queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any]
) -> dict[str, list[float | None]]:
    """Scores at REWARDSERVE_URL, whose query string holds the options, with REWARDSERVE_API_KEY."""
    return _from_environment()(queries, prompts, labels)


def agent_executor(
    url: str | Sequence[str] | None = None,
    *,
    token_ids: bool = False,
    **client_settings: Unpack[ClientSettings],
) -> type:
    """Makes an `AgentExecutor` that generates as OpenRLHF does, and scores a prompt's samples in one call.

    `token_ids` sends the sampled ids, for a model with the policy's tokenizer. The rest is for the client.
    """
    base = import_module("openrlhf.utils.agent").SingleTurnAgentExecutor
    client = _AsyncOpenRLHFClient(url, **(CLIENT_DEFAULTS | client_settings))
    return type("AgentExecutor", (_GroupExecutor, base), {"_client": client, "_sends_ids": token_ids})


@dataclass
class _Group:
    outputs: asyncio.Task[list[dict[str, Any]]]
    size: int = 0


class _GroupExecutor:
    """OpenRLHF starts all of a prompt's samples in one turn of the loop, with the very same arguments."""

    _client: AsyncRewardClient
    _sends_ids: bool

    def __init__(self) -> None:
        super().__init__()
        self._starting: dict[tuple[str, int], _Group] = {}

    async def execute(self, **arguments: Any) -> dict[str, Any]:
        key = arguments["prompt"], id(arguments["sampling_params"])
        if key not in self._starting:
            self._starting[key] = _Group(asyncio.create_task(self._run(key, arguments)))
        group = self._starting[key]
        place, group.size = group.size, group.size + 1
        return (await group.outputs)[place]

    async def _run(self, key: tuple[str, int], arguments: dict[str, Any]) -> list[dict[str, Any]]:
        size, generate = self._starting.pop(key).size, super().execute  # type: ignore[misc]
        outputs = await asyncio.gather(*(generate(**arguments) for _ in range(size)))
        reply = await self._client.score([self._rollout(each, arguments["hf_tokenizer"]) for each in outputs])
        warn_of_failures(reply)
        return [
            {**output, "reward": score, "scores": score}
            for output, score in zip(outputs, reply.scores, strict=True)
        ]

    def _rollout(self, output: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
        ids = output["observation_tokens"]
        return {
            "query": tokenizer.decode(ids, skip_special_tokens=False),
            "prompt": output["prompt"],
            "label": cell(output["label"]),
            "group": group_of(output["prompt"]),
            "finished": not output["truncated"],
            PAIR_FIELDS: {"token_ids": ids} if self._sends_ids else {},
        }


@cache
def _from_environment() -> RewardFunction:
    with _logging_errors():
        return RewardFunction(**hook_settings())


@contextmanager
def _logging_errors() -> Iterator[None]:
    """Logs an error on its way out. OpenRLHF hides it, and fails later with a misleading message."""
    try:
        yield
    except Exception as error:
        logger.error("OpenRLHF gets no reward for these rollouts: %s: %s", type(error).__name__, error)
        raise

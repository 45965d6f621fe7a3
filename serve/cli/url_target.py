"""Lets a command use a model on a running server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rewardserve.clients import APIError, ClientError, RewardClient
from rewardserve.clients.schemas import Details
from rewardserve.models.core.errors import ItemError, RewardError, ScoringError
from rewardserve.models.offline.target import BatchingTarget, Compared, Fields, Scored


class UrlTarget(BatchingTarget):
    """A server's model, pinned to its first fingerprint so that a redeployment cannot mix two models."""

    def __init__(self, client: RewardClient, name: str | None = None, options: Fields | None = None) -> None:
        super().__init__()
        self._client = client
        with _as_reward_errors():
            served = client.models()
        by_name = {model.name: model.model_dump() for model in served.models}
        name = name or served.default or (next(iter(by_name)) if len(by_name) == 1 else None)
        if name is None or name not in by_name:
            raise RewardError(f"choose one of the server's models with --name: {', '.join(by_name)}")
        model = by_name[name]
        self.name, self.fingerprint = name, model["fingerprint"]
        self.kind, self.can = model["kind"], tuple(model["can"])
        self.scores_groups = model.get("scores_groups", False)
        self.batch_pairs *= max(1, getattr(served, "replicas", None) or 1)  # The client spreads a batch.
        pinned = {"model": name, "expect_fingerprint": self.fingerprint, "on_error": None}
        self._options: Any = {**(options or {}), **pinned}

    def _score(self, pairs: Sequence[Any]) -> list[Scored]:
        with _as_reward_errors():
            reply = self._client.score(pairs, **self._options)
        return [*map(_scored, reply.scores, reply.details)]

    def _rerank(self, prompt: Any, responses: Sequence[Any]) -> dict[int, Scored]:
        with _as_reward_errors():
            reply = self._client.rerank(prompt, responses, **self._options)
        return {each.index: _scored(each.score, each) for each in reply.results}

    def _compare(self, prompt: Any, a: Any, b: Any) -> Compared:
        with _as_reward_errors():
            reply = self._client.compare(prompt, a, b, **self._options)
        return Compared(reply.prob_a, any(side.truncated_tokens for side in reply.details))


def _scored(score: float | None, details: Details) -> Scored:
    absent = {"index", "score"} if details.error else {"index", "score", "error"}
    return Scored(score, details.model_dump(exclude=absent))


@contextmanager
def _as_reward_errors() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if isinstance(error, APIError) and error.items:
            items = {each.index: ItemError(each.code, each.message) for each in error.items}
            raise ScoringError(items) from None
        raise RewardError(f"the server cannot be used: {error}") from error

"""Scores a search's candidates as they are generated, and orders them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Protocol

from rewardserve.clients._encoding import Fields, TurnsLike
from rewardserve.clients.client import RewardClient
from rewardserve.clients.errors import ClientError
from rewardserve.clients.schemas import Usage

_STEP_SEPARATOR = "\n\n"
"""The text with which the server joins a pair's `steps`."""


class SearchFailed(ClientError):
    """A search has no answer: none of its candidates could be scored, or their scores cannot be compared."""


class Scorer(Protocol):
    """A `RewardClient`, or a model from `rewardserve.models.load`."""

    def score(self, pairs: Any, /, **options: Any) -> Any: ...


@dataclass(frozen=True)
class Candidate:
    """A response that a search scored. `finished` is False if it was cut off, or ran out of steps."""

    text: str
    steps: tuple[str, ...] | None
    finished: bool
    score: float
    details: dict[str, Any]


@dataclass(frozen=True)
class SearchResult:
    """A search's distinct candidates, best first, and what scoring cost. Finished ones precede the rest."""

    candidates: list[Candidate]
    usage: Usage

    @property
    def best(self) -> Candidate:
        return self.candidates[0]


@dataclass(frozen=True)
class Draft:
    """A whole response, or the steps of one so far."""

    content: str | tuple[str, ...]
    finish_reason: str | None

    def as_fields(self) -> Fields:
        form = "response" if isinstance(self.content, str) else "steps"
        return {form: self.content, **({"finished": False} if self.finish_reason == "length" else {})}

    def scored(self, score: float, details: dict[str, Any]) -> Candidate:
        finished = self.finish_reason == "stop"
        if isinstance(self.content, str):
            return Candidate(self.content, None, finished, score, details)
        return Candidate(_STEP_SEPARATOR.join(self.content), self.content, finished, score, details)


Writer = Callable[[], Draft | None]
"""Generates one draft, or None if the generator wrote nothing."""


class SearchScoring:
    """Holds the scores of one search. Each distinct draft is scored once, and all by one model."""

    def __init__(
        self, scorer: Scorer, prompt: TurnsLike, shared: Fields | None, options: Mapping[str, Any]
    ) -> None:
        if inspect.iscoroutinefunction(scorer.score):
            raise TypeError("a search needs a RewardClient; under asyncio, run it with asyncio.to_thread")
        self._scorer = scorer
        self._shared = {**(shared or {}), "prompt": prompt}
        self._options = options
        self._candidates: dict[Draft, Candidate] = {}
        self._errors: dict[Draft, str] = {}
        self._fingerprint: str | None = None
        self._tokens = self._computed_tokens = 0

    def generate_and_score(self, writers: Sequence[Writer], concurrency: int) -> list[Draft]:
        """Gives the drafts that could be scored, best first. Ties keep the order of their writers."""
        pool = ThreadPoolExecutor(concurrency, thread_name_prefix="rewardserve-search")
        try:
            futures = [pool.submit(writer) for writer in writers]
            pending = set(futures)
            while pending:
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                self._score([draft for future in done if (draft := future.result())])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return self._best_first(draft for future in futures if (draft := future.result()))

    def result(self, drafts: Iterable[Draft]) -> SearchResult:
        candidates = [self._candidates[draft] for draft in self._best_first(drafts)]
        if not candidates:
            cause = next(iter(self._errors.values()), "the generator wrote nothing")
            raise SearchFailed(f"no candidate could be scored: {cause}")
        candidates.sort(key=lambda candidate: not candidate.finished)
        return SearchResult(candidates, Usage(tokens=self._tokens, computed_tokens=self._computed_tokens))

    def _best_first(self, drafts: Iterable[Draft]) -> list[Draft]:
        def merit(draft: Draft) -> tuple[float, float]:
            candidate = self._candidates[draft]
            return candidate.score, candidate.details.get("raw", 0.0)  # Probabilities can round to 1.

        scored = [draft for draft in dict.fromkeys(drafts) if draft in self._candidates]
        return sorted(scored, key=merit, reverse=True)

    def _score(self, drafts: Iterable[Draft]) -> None:
        new = [
            each for each in dict.fromkeys(drafts) if not (each in self._candidates or each in self._errors)
        ]
        if not new:
            return
        reply = self._scorer.score([{**self._shared, **draft.as_fields()} for draft in new], **self._options)
        if self._fingerprint is None and _scores_groups(self._scorer, reply.model):
            problem = f"{reply.model} grades responses together, and a search scores them as they come"
            raise SearchFailed(f"{problem}; generate them first, and then call rerank")
        self._fingerprint = self._fingerprint or reply.fingerprint
        if reply.fingerprint != self._fingerprint:
            raise SearchFailed("the reward model changed during the search, so its scores cannot be compared")
        self._tokens += reply.usage.tokens
        self._computed_tokens += reply.usage.computed_tokens
        for draft, score, details in zip(new, reply.scores, _as_dicts(reply.details), strict=True):
            if error := details.get("error"):  # Under `on_error`, a fallback score must not win.
                self._errors[draft] = error["message"]
            else:
                self._candidates[draft] = draft.scored(score, details)


def _scores_groups(scorer: Any, name: str) -> bool:
    """Tests whether the model's score for a response depends on the others in its call."""
    if isinstance(scorer, RewardClient):
        served = scorer.models().models
        return any(each.name == name and getattr(each, "scores_groups", False) for each in served)
    return hasattr(scorer, "describe") and bool(scorer.describe().get("scores_groups"))


def _as_dicts(details: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (each if isinstance(each, dict) else each.model_dump(exclude_unset=True) for each in details)

"""The model that a command works with, whether it is in this process or behind a URL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from rewardserve.models.model import RewardModel

T = TypeVar("T")
R = TypeVar("R")
Fields = Mapping[str, Any]

_CALLS_AT_ONCE = 8
_CPU_BATCH_PAIRS = 32


@dataclass(frozen=True)
class Scored:
    """One pair's score, and the details that came with it."""

    score: float | None
    """The score is None if the pair failed. `details["error"]` then has a `code` and a `message`."""
    details: dict[str, Any]


@dataclass(frozen=True)
class Compared:
    """The probability that the first of two responses is preferred, and whether either was truncated."""

    prob_a: float
    truncated: bool


class Progress:
    """Receives progress updates. This base class ignores them."""

    def expect(self, items: int) -> None:
        """Notes that at least this many items are still to come."""

    def advance(self, items: int) -> None:
        """Notes that this many more items are done."""


class BatchingTarget(ABC):
    """A model that a command calls. It splits the work into batches and reports progress."""

    name: str
    fingerprint: str
    kind: str
    can: Sequence[str]
    """The calls that it supports, out of `score`, `rerank` and `compare`."""
    scores_groups = False
    """True if it grades the responses of a group against each other."""
    batch_pairs = 512

    def __init__(self) -> None:
        self.progress = Progress()

    @property
    def is_comparator(self) -> bool:
        """Tells whether the model only compares responses, and has no score for one alone."""
        return "score" not in self.can or self.scores_groups

    def score(self, pairs: Sequence[Any]) -> list[Scored]:
        """Scores the pairs in batches, or in one call if a batch could cut a group that is graded whole."""
        self.progress.expect(len(pairs))
        scored, size = [], max(1, len(pairs)) if self.scores_groups else self.batch_pairs
        for start in range(0, len(pairs), size):
            scored += (batch := self._score(pairs[start : start + size]))
            self.progress.advance(len(batch))
        return scored

    def rerank(self, prompt: Any, responses: Sequence[Any]) -> list[Scored]:
        """Returns the scores in input order, not best first."""
        self.progress.expect(len(responses))
        by_index = self._rerank(prompt, responses)
        self.progress.advance(len(responses))
        return [by_index[index] for index in range(len(responses))]

    def compare(self, prompt: Any, a: Any, b: Any) -> Compared:
        """Raises ScoringError if either response cannot be scored."""
        self.progress.expect(2)
        try:
            return self._compare(prompt, a, b)
        finally:
            self.progress.advance(2)

    @abstractmethod
    def _score(self, pairs: Sequence[Any]) -> list[Scored]: ...

    @abstractmethod
    def _rerank(self, prompt: Any, responses: Sequence[Any]) -> dict[int, Scored]: ...

    @abstractmethod
    def _compare(self, prompt: Any, a: Any, b: Any) -> Compared: ...


class LocalTarget(BatchingTarget):
    """A model loaded in this process. The caller closes the model."""

    def __init__(self, model: "RewardModel", options: Fields | None = None) -> None:
        super().__init__()
        described = model.describe()
        self.name, self.fingerprint = model.name, model.fingerprint
        self.kind, self.can = described["kind"], tuple(described["can"])
        self.scores_groups = described.get("scores_groups", False)
        if described.get("engine", {}).get("device") == "cpu":  # Larger ones would only delay the progress.
            self.batch_pairs = _CPU_BATCH_PAIRS
        self._model = model
        self._options: Any = {**(options or {}), "on_error": None}

    def _score(self, pairs: Sequence[Any]) -> list[Scored]:
        result = self._model.score(pairs, **self._options)
        return [*map(Scored, result.scores, result.details)]

    def _rerank(self, prompt: Any, responses: Sequence[Any]) -> dict[int, Scored]:
        ranking = self._model.rerank(prompt, responses, **self._options)
        return {each.index: Scored(each.score, each.details) for each in ranking.results}

    def _compare(self, prompt: Any, a: Any, b: Any) -> Compared:
        found = self._model.compare(prompt, a, b, **self._options)
        return Compared(found.prob_a, any(side.get("truncated_tokens") for side in found.details))


def map_concurrently(call: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Works like `map`, but overlaps the calls so that they share the model's batches."""
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
        yield from threads.map(call, items)

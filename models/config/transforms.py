"""Fixed functions of one score. None looks at a batch, so a pair's reward never depends on other pairs."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Must, NonNegative, Positive, Record
from rewardserve.models.core.validation import unknown_keys

Details = Mapping[str, Any]
_NO_DETAILS: Details = {}


@dataclass(frozen=True)
class Transform(Record, ABC):
    """One entry of a model's `transforms`. Its fields are its settings."""

    name: ClassVar[str]
    reads_novelty: ClassVar[bool] = False

    def check(self, pair: Pair) -> None:
        """Raises ItemError for a pair that it cannot be applied to."""
        return

    @abstractmethod
    def apply(self, score: float, pair: Pair, details: Details = _NO_DETAILS) -> float: ...

    def as_setting(self) -> dict[str, Any]:
        return {self.name: asdict(self)}


@dataclass(frozen=True)
class Standardise(Transform):
    """Subtracts `mean` from the score, and divides by `std`."""

    name = "standardise"
    mean: float
    std: Positive

    def apply(self, score: float, pair: Pair | None = None, details: Details = _NO_DETAILS) -> float:
        return (score - self.mean) / self.std


@dataclass(frozen=True)
class Sigmoid(Transform):
    """Maps the score to the range from 0 to 1."""

    name = "sigmoid"

    def apply(self, score: float, pair: Pair, details: Details = _NO_DETAILS) -> float:
        return sigmoid(score)


@dataclass(frozen=True)
class Clip(Transform):
    """Holds the score between `min` and `max`."""

    name = "clip"
    min: float | None = None
    max: float | None = None

    def validate(self) -> None:
        if self.min is None and self.max is None:
            raise LoadError("needs min, max or both")
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise LoadError(f"min must be below max, not {self.min} against {self.max}")

    def apply(self, score: float, pair: Pair, details: Details = _NO_DETAILS) -> float:
        floored = score if self.min is None else max(score, self.min)
        return float(floored if self.max is None else min(floored, self.max))


@dataclass(frozen=True)
class LengthPenalty(Transform):
    """Takes off `per_character` for each character of the response beyond the first `after`.

    It counts characters, which mean the same to every tokenizer, and to a rule that has none.
    """

    name = "length_penalty"
    per_character: float
    after: NonNegative = 0

    def check(self, pair: Pair) -> None:
        if not pair.response:
            raise ItemError("invalid_pair", "a length penalty needs a prompt and a response, not text or ids")

    def apply(self, score: float, pair: Pair, details: Details = _NO_DETAILS) -> float:
        return score - self.per_character * max(0, response_characters(pair) - self.after)


@dataclass(frozen=True)
class NoveltyPenalty(Transform):
    """Takes off nothing up to a novelty of `after`, and then ever more, up to `weight` at a novelty of 1."""

    name = "novelty_penalty"
    reads_novelty = True
    weight: Positive
    after: Annotated[float, Must("a number of at least 0 and under 1", lambda value: 0 <= value < 1)] = 0.9

    def apply(self, score: float, pair: Pair, details: Details = _NO_DETAILS) -> float:
        return score - self.weight * max(0.0, float(details["novelty"]) - self.after) / (1 - self.after)


_BY_NAME: dict[str, type[Transform]] = {each.name: each for each in Transform.__subclasses__()}


def parse_transforms(listed: object) -> tuple[Transform, ...]:
    if not isinstance(listed, list | tuple):
        raise LoadError(f"transforms must be a list, such as [{{clip: {{max: 5}}}}, sigmoid], not {listed!r}")
    return tuple(_parse_one(entry, f"transforms[{index}]") for index, entry in enumerate(listed))


def _parse_one(entry: object, place: str) -> Transform:
    named = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(named, Mapping) or len(named) != 1:
        raise LoadError(f"{place} must be one transform with its settings, not {entry!r}")
    if message := unknown_keys(named, _BY_NAME, "transform"):
        raise LoadError(f"{place}: {message}")
    ((name, settings),) = named.items()
    return _BY_NAME[name].parse({} if settings is None else settings, f"{place}.{name}")


def response_texts(pair: Pair) -> list[str]:
    """Returns all that the assistant wrote in the response: content, reasoning and tool calls."""
    texts = []
    for message in pair.response:
        if message["role"] == "assistant":
            texts += [message["content"], message.get("reasoning_content", "")]
            texts += [
                json.dumps(one["function"], ensure_ascii=False) for one in message.get("tool_calls", ())
            ]
    return texts


def response_characters(pair: Pair) -> int:
    return sum(map(len, response_texts(pair)))


def sigmoid(value: float) -> float:
    small = math.exp(-abs(value))
    return 1 / (1 + small) if value >= 0 else small / (1 + small)

"""The choices that a caller makes for one call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from rewardserve.models.core.errors import RequestError
from rewardserve.models.core.records import Must, Record

Truncation = Literal["error", "prompt_start", "response_end", "middle"]
SpecialTokens = Literal["text", "parse"]
Reasoning = Literal["template", "keep", "strip"]
OnDropped = Literal["warn", "error"]
OnError = Annotated[Literal["fail"] | float | None, Must("'fail', null or a finite number")]

COMMON_OPTIONS = ("truncation", "special_tokens", "reasoning", "on_error", "on_dropped", "per_turn")
_UNLISTED_DEFAULTS = {"on_dropped": "warn", "per_turn": False}
"""These count as not given, so that they are in no fingerprint."""


class CallOptions(TypedDict, total=False):
    """The keywords of a scoring call, for type checkers. One that is left out keeps the model's default."""

    truncation: Truncation
    special_tokens: SpecialTokens
    reasoning: Reasoning
    on_error: OnError
    on_dropped: OnDropped
    per_turn: bool
    aggregate: str | None
    weights: Mapping[str, float] | None
    profile: str | None
    per_token: bool | None


@dataclass(frozen=True)
class OptionSet(Record):
    """A record of request options. In a kind's own, each field defaults to None, for "not given"."""

    @classmethod
    def error(cls, message: str) -> RequestError:
        return RequestError("invalid_option", message)


@dataclass(frozen=True)
class Options(OptionSet):
    """The options in force for one call."""

    truncation: Truncation = "error"
    """What to cut from an input that is too long. By default the input is refused."""
    special_tokens: SpecialTokens = "text"
    """Whether content that spells a special token is read as plain text, or parsed as that token."""
    reasoning: Reasoning = "template"
    """Whether text in thinking tags is left to the chat template, always kept, or always stripped."""
    on_error: OnError = "fail"
    """Whether a bad item fails the call, or gets null or this number in place of a score."""
    for_kind: Mapping[str, Any] = field(default_factory=dict)
    """The options that only some kinds take. A kind reads its own with `OptionSet.pick`."""
    chosen: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names of the options that someone set. Only these go from an ensemble to its members."""
    on_dropped: OnDropped = "warn"
    """Whether content that the model is not shown, such as a tool call, earns a warning or fails the item."""
    per_turn: bool = False
    """Also scores the conversation up to each of the assistant's turns."""

    def choose(self, /, **values: Any) -> "Options":
        """Returns a copy with these options set."""
        if not values:
            return self
        merged = {**self.given(), **values}
        merged |= {name: value for name, value in _UNLISTED_DEFAULTS.items() if merged.get(name) is None}
        common = {name: merged.pop(name) for name in COMMON_OPTIONS}
        for_kind = {name: value for name, value in merged.items() if value is not None}
        return Options(**common, for_kind=for_kind, chosen=self.chosen.union(values))

    def given(self) -> dict[str, Any]:
        """Returns the options that have a value, by name. Changing the result changes no option."""
        copies = {
            name: dict(value) if isinstance(value, Mapping) else value
            for name, value in self.for_kind.items()
        }
        common = {name: getattr(self, name) for name in COMMON_OPTIONS}
        for name, default in _UNLISTED_DEFAULTS.items():
            if common[name] == default:
                del common[name]
        return {**common, **copies}

    aggregate = property(lambda self: self.for_kind.get("aggregate"))
    weights = property(lambda self: self.for_kind.get("weights"))
    profile = property(lambda self: self.for_kind.get("profile"))
    per_token = property(lambda self: self.for_kind.get("per_token"))
    """These four are public, as attributes of `RewardModel.defaults`. A new option needs none."""

"""The choices that a caller makes for one call."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from rewardserve.models.errors import RequestError

Truncation = Literal["error", "prompt_start", "response_end"]
SpecialTokens = Literal["text", "parse"]
Reasoning = Literal["template", "keep", "strip"]

_CHOICES = {"truncation": Truncation, "special_tokens": SpecialTokens, "reasoning": Reasoning}


@dataclass(frozen=True)
class Options:
    truncation: Truncation = "error"
    special_tokens: SpecialTokens = "text"
    reasoning: Reasoning = "template"
    on_error: Literal["fail"] | float | None = "fail"
    """Fail the call, or give each bad item this in place of a score."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in get_args(choices):
                allowed = ", ".join(get_args(choices))
                raise RequestError("invalid_option", f"{name} must be one of {allowed}, not {value!r}")
        if self.on_error not in ("fail", None) and not _is_finite_number(self.on_error):
            raise RequestError(
                "invalid_option", f"on_error must be 'fail', null or a finite number, not {self.on_error!r}"
            )


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)

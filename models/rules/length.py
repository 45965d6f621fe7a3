"""A rule that passes a response whose length is within bounds."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from rewardserve.models.config.transforms import response_texts
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.rules.base import Case, Rule, Verdict

_BOUNDS = "at_least, at_most or both, as whole numbers in that order of size"


@dataclass(frozen=True, kw_only=True)
class LengthRule(Rule):
    name = "length"
    version = 2
    reads_whole_response = True

    at_least: int | None = None
    """The shortest length that passes."""
    at_most: int | None = None
    """The longest length that passes. With neither bound, each pair's reference gives the bounds."""
    unit: Literal["characters", "words"] = "characters"
    """What is counted."""

    def validate(self) -> None:
        if self._own_bounds and not _are_bounds(self._own_bounds):
            raise LoadError(f"the length rule takes {_BOUNDS}, not {self._own_bounds}")

    def extras(self, pair: Pair) -> dict[str, Any]:
        return {"texts": response_texts(pair)}

    def read_reference(self, reference: Any) -> dict[str, int]:
        bounds = self._own_bounds or (reference if isinstance(reference, dict) else {"at_most": reference})
        if not _are_bounds(bounds):
            raise self.bad_reference(reference, f"the greatest length, or an object of {_BOUNDS}")
        return bounds

    def check(self, case: Case, expected: dict[str, int]) -> Verdict:
        length = sum(len(text.split() if self.unit == "words" else text) for text in case.extras["texts"])
        within = expected.get("at_least", 0) <= length <= expected.get("at_most", math.inf)
        return Verdict("passed" if within else "wrong", reason=f"{length} {self.unit}")

    @property
    def _own_bounds(self) -> dict[str, Any]:
        bounds = {"at_least": self.at_least, "at_most": self.at_most}
        return {name: bound for name, bound in bounds.items() if bound is not None}


def _are_bounds(bounds: dict[str, Any]) -> bool:
    return bool(
        bounds
        and bounds.keys() <= {"at_least", "at_most"}
        and all(type(bound) is int and bound >= 0 for bound in bounds.values())
        and bounds.get("at_least", 0) <= bounds.get("at_most", math.inf)
    )

"""Finds the novelty in an item's details."""

from collections.abc import Mapping
from typing import Any

from rewardserve.models.core.records import is_finite_number


def novelty_in(details: Mapping[str, Any]) -> float | None:
    """Returns the model's own novelty or, for a model that is made of others, the highest of theirs."""
    if is_finite_number(own := details.get("novelty")):
        return float(own)  # type: ignore[arg-type]
    found = map(novelty_in, details.get("member_details", {}).values())
    return max((each for each in found if each is not None), default=None)

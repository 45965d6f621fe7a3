"""A pair's rubric: its criteria, and the score that meeting some of them earns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.records import is_finite_number
from rewardserve.models.core.validation import unknown_keys

MAX_CRITERIA = 128
MAX_CRITERION_CHARACTERS = 4000
MAX_POINTS = 1_000_000
_KEYS = ("criterion", "points", "tags")
_FORM = 'a list of texts or of {"criterion", "points"} objects'


@dataclass(frozen=True)
class Criterion:
    """One thing that a response may do. Its points are negative if that is a fault."""

    text: str
    points: float = 1
    tags: Sequence[str] = ()

    def judged(self, met: float) -> dict[str, Any]:
        """Returns the criterion's entry in an item's details."""
        tags = {"tags": list(self.tags)} if self.tags else {}
        return {"criterion": self.text, "points": self.points, **tags, "met": met}


def parse_rubric(rubric: object) -> list[Criterion]:
    """Reads a list of texts and objects. Raises ItemError unless it can give a score."""
    if rubric is None or rubric == []:
        raise ItemError("missing_rubric", f"this model needs a rubric with at least one criterion: {_FORM}")
    if not isinstance(rubric, list):
        _refuse(f"rubric must be {_FORM}, not {rubric!r:.60}")
    if len(rubric) > MAX_CRITERIA:
        _refuse(f"rubric has {len(rubric)} criteria, over the limit of {MAX_CRITERIA}")
    criteria = [_criterion(each, f"rubric[{index}]") for index, each in enumerate(rubric)]
    if not any(each.points > 0 for each in criteria):
        _refuse("rubric needs a criterion with positive points, since the score is a share of those")
    return criteria


def lists_criteria(value: object) -> bool:
    """Tells a rubric, even a faulty one, from whatever else a data set keeps under that name."""
    if isinstance(value, str):  # JSON that could not be decoded.
        return value.lstrip().startswith(('["', '[{"criterion"'))
    return isinstance(value, list) and any(
        isinstance(each, str) or (isinstance(each, Mapping) and "criterion" in each) for each in value
    )


def share_of_points(criteria: Sequence[Criterion], met: Sequence[float]) -> float:
    """Returns the points earned over the positive points possible. Faults can take it below 0."""
    earned = math.fsum(each.points * share for each, share in zip(criteria, met, strict=True))
    return earned / math.fsum(each.points for each in criteria if each.points > 0)


def _criterion(value: object, where: str) -> Criterion:
    if isinstance(value, str):
        return Criterion(_text(value, where))
    if not isinstance(value, Mapping):
        _refuse(f"{where} must be a text, or an object with criterion and points, not {value!r:.60}")
    given = {key: each for key, each in value.items() if each is not None}
    if message := unknown_keys(given, _KEYS, "key"):
        _refuse(f"{where} has the {message}")
    text, points = _text(given.get("criterion"), f"{where}.criterion"), given.get("points")
    if points is None or not is_finite_number(points) or abs(points) > MAX_POINTS:
        _refuse(f"{where}.points must be a number from {-MAX_POINTS} to {MAX_POINTS}, not {points!r:.60}")
    tags = given.get("tags", [])
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        _refuse(f"{where}.tags must be a list of texts, not {tags!r:.60}")
    return Criterion(text, points, tags)


def _text(value: object, where: str) -> str:
    if not isinstance(value, str) or not (text := value.strip()):
        _refuse(f"{where} must be a text that is not empty, not {value!r:.60}")
    if len(text) > MAX_CRITERION_CHARACTERS:
        _refuse(f"{where} has {len(text)} characters, over the limit of {MAX_CRITERION_CHARACTERS}")
    return text


def _refuse(message: str) -> NoReturn:
    raise ItemError("invalid_pair", message)

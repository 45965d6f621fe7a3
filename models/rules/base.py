"""The interface of every rule: read a reference, then check a response against it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any, ClassVar, Literal

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Count, Must, Record
from rewardserve.models.core.registry import named_subclasses

Outcome = Literal["passed", "partial", "wrong", "unreadable", "timeout", "scored", "declined"]

_MAX_QUOTED = 300


@dataclass(frozen=True)
class Case:
    """The part of a pair that is sent to a worker."""

    response: str
    reference: Any = None
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    """A rule's finding on one response."""

    outcome: Outcome
    answer: str | None = None
    """The part of the response that was checked."""
    reason: str | None = None
    score: float | None = None
    """The rule's own score, for the outcome `scored`."""
    credit: float | None = None
    """How far the outcome `partial` lies from failing to passing, between 0 and 1."""
    details: dict[str, Any] = field(default_factory=dict)
    """What else the item's details should show, as JSON."""


@dataclass(frozen=True, kw_only=True)
class Rule(Record, ABC):
    """A check, whose fields are its settings. `start`, `read_reference` and `check` run in a worker."""

    name: ClassVar[str]
    """Declaring this registers the class, as a value of the `rule` setting."""
    version: ClassVar[int]
    """This is in the fingerprint. Raise it when any verdict changes, even through code that rules share."""
    reads_whole_response: ClassVar[bool] = False
    """True to read every assistant message with its reasoning, instead of the last one without."""
    reads_every_turn: ClassVar[bool] = False
    """True to read every assistant message, but without its reasoning."""
    reads_fields: ClassVar[tuple[str, ...]] = ("reference", "images")
    """Images are admitted, since a rule that never looks at the prompt loses nothing by them."""
    keeps_time: ClassVar[bool] = False
    """True if the rule enforces `timeout` itself, so a worker that overruns is at fault."""
    local_settings: ClassVar[tuple[str, ...]] = ("workers",)
    """The settings that may differ between machines which give the same scores."""

    pass_reward: float = 1.0
    """The score of a response that passes."""
    fail_reward: float | None = 0.0
    """The score of a response that is wrong, unreadable or out of time."""
    timeout: Annotated[float, Must("0 to 86400 seconds", lambda seconds: 0 < seconds <= 86400)] = 5.0
    """The seconds of wall time for one response, not counting its time in the queue."""
    workers: Count | None = None
    """The most worker processes for each replica. By default there is one for each core, up to 8."""
    allow_degenerate: bool = False
    """Checks a degenerate response, such as an empty one, like any other. By default it earns nothing."""

    def extras(self, pair: Pair) -> dict[str, Any]:
        """Returns what `check` needs of the pair besides its response and reference, as JSON."""
        return {}

    def start(self) -> dict[str, Any]:
        """Gets ready, off the clock, or raises LoadError. Returns what else decides scores, as JSON.

        With `batches: true` among that, `check_batch` is given the pairs of a group together.
        """
        return {}

    @abstractmethod
    def read_reference(self, reference: Any) -> Any:
        """Parses the reference for `check`. Raises `bad_reference`, also for None if it needs one."""

    @abstractmethod
    def check(self, case: Case, expected: Any) -> Verdict:
        """Judges one response. An exception from here is an error for that item, never a failing reward."""

    def check_batch(self, cases: Sequence[Case], expected: Sequence[Any]) -> list[Verdict]:
        return [self.check(*each) for each in zip(cases, expected, strict=True)]

    def expects_empty(self, reference: Any) -> bool:
        """Tells whether the reference asks for an empty response, which is then not degenerate."""
        return False

    def seconds_for(self, expected: Any) -> float:
        """Returns the longest that `check` may take with this reference."""
        return self.timeout

    def installed_version(self, distribution: str, extra: str) -> str:
        try:
            return version(distribution)
        except PackageNotFoundError:
            raise LoadError(
                f"the {self.name} rule needs {distribution}: pip install 'rewardserve[{extra}]'"
            ) from None

    def bad_reference(self, reference: Any, expected: str, why: object = None) -> ItemError:
        needs = f"the {self.name} rule needs a reference that is {expected}"
        if reference is None:
            return ItemError("missing_reference", f"{needs}; this pair has none")
        because = f": {why!s:.{_MAX_QUOTED}}" if why else ""
        return ItemError("invalid_reference", f"{needs}, not {reference!r:.100}{because}")


@cache
def all_rules() -> dict[str, type[Rule]]:
    return named_subclasses(__name__.rpartition(".")[0], Rule)


def decided(passed: bool, answer: str | None = None) -> Verdict:
    return Verdict("passed" if passed else "wrong", answer)


def credited(
    credit: float, answer: str | None = None, reason: str | None = None, details: dict[str, Any] | None = None
) -> Verdict:
    """Gives the verdict on a response of which the share `credit` is right."""
    if 0 < credit < 1:
        return Verdict("partial", answer, reason, credit=credit, details=details or {})
    return Verdict("passed" if credit else "wrong", answer, reason, details=details or {})


def from_json_text(reference: Any) -> Any:
    """Decodes an object or a list that a data set keeps as JSON text, and leaves anything else as it is."""
    if isinstance(reference, str) and reference.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(reference)
    return reference


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.{_MAX_QUOTED}}"

"""A rule that passes a response which matches a regular expression."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.records import Text
from rewardserve.models.rules.base import Case, Rule, Verdict, decided

_COMPILE_ERRORS = (re.error, OverflowError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class RegexRule(Rule):
    name = "regex"
    version = 2
    reads_whole_response = True

    pattern: Text | None = None
    """A Python regular expression for every pair. By default each pair's reference is its pattern."""
    match: Literal["search", "full"] = "search"
    """Whether the pattern may match anywhere, or must match the whole response."""

    def validate(self) -> None:
        if self.pattern is not None:
            try:
                re.compile(self.pattern)
            except _COMPILE_ERRORS as error:
                raise LoadError(f"pattern is not a regular expression: {error}") from None

    def read_reference(self, reference: Any) -> re.Pattern[str]:
        pattern = self.pattern or reference
        if not isinstance(pattern, str) or not pattern:
            raise self.bad_reference(reference, "a regular expression")
        try:
            return re.compile(pattern)
        except _COMPILE_ERRORS as error:
            raise self.bad_reference(reference, "a regular expression", error) from None

    def check(self, case: Case, expected: re.Pattern[str]) -> Verdict:
        find = expected.fullmatch if self.match == "full" else expected.search
        return decided(find(case.response) is not None)

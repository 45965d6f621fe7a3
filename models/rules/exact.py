"""A rule that passes a response which equals the reference, character for character."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from rewardserve.models.rules.answers.statements import stated_answer, without_stop_tokens
from rewardserve.models.rules.base import Case, Rule, Verdict, decided

_QUOTED = re.compile(r'\A(?:`([^`]+)`|"([^"]+)"|\\text\{([^{}]+)\})\Z')


@dataclass(frozen=True, kw_only=True)
class ExactRule(Rule):
    name = "exact"
    version = 3

    read: Literal["response", "final_answer"] = "response"
    """Whether the whole response is compared, or only the final answer that it states."""
    ignore_case: bool = False
    """Treats upper and lower case as the same."""

    def read_reference(self, reference: Any) -> set[str]:
        accepted = reference if isinstance(reference, list) else [reference]
        if not accepted or not all(type(each) in (str, int) and str(each).strip() for each in accepted):
            raise self.bad_reference(reference, "some text, a whole number, or a list of those to accept")
        return {self._comparable(str(each)) for each in accepted}

    def check(self, case: Case, expected: set[str]) -> Verdict:
        stated = stated_answer(case.response) if self.read == "final_answer" else None
        if stated is None:
            spellings = (case.response, without_stop_tokens(case.response))
            return decided(any(self._comparable(each) in expected for each in spellings))
        for answer in (stated.text, *stated.longer):
            for spelling in (answer, _QUOTED.sub(r"\1\2\3", answer)):
                if self._comparable(spelling) in expected:
                    return decided(True, spelling)
        return decided(False, stated.text)

    def _comparable(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()

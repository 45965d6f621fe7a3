"""A rule for multiple-choice questions, which passes a response that chooses the right letters."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from rewardserve.models.rules.answers.letters import chosen
from rewardserve.models.rules.base import Case, Rule, Verdict, decided, from_json_text

_LETTERS = re.compile(r"\(?[A-Za-z][).]?(?:(?:[,;] ?| |,? and )\(?[A-Za-z]\)?){0,25}")


@dataclass(frozen=True, kw_only=True)
class ChoiceRule(Rule):
    name = "choice"
    version = 1

    select: Literal["all", "any"] = "all"
    """Whether the response must choose all of the reference's letters, or any one of them."""

    def read_reference(self, reference: Any) -> set[str]:
        given = from_json_text(reference)
        parts = [_letters(each) for each in (given if isinstance(given, list) else [given])]
        if not (parts and all(parts)):
            raise self.bad_reference(reference, 'a letter, or several, as in "B", "AC" or ["A", "C"]')
        return set().union(*parts)

    def check(self, case: Case, expected: set[str]) -> Verdict:
        if (choice := chosen(case.response)) is None:
            return Verdict("unreadable", reason="no chosen option was found")
        answer, is_single = ", ".join(sorted(choice.letters)), len(choice.letters) == 1
        if choice.hedges and not is_single:
            return Verdict("wrong", answer, "the response hedges between options")
        if self.select == "any":
            return decided(is_single and choice.letters <= expected, answer)
        return decided(choice.letters == expected, answer)


def _letters(written: Any) -> set[str]:
    """Reads `B`, `(b)`, `A, C` or `AC`. A run must be in order and end by J, or `NO` would be one."""
    if not isinstance(written, str):
        return set()
    written = written.strip()
    if _LETTERS.fullmatch(written) or re.fullmatch("A?B?C?D?E?F?G?H?I?J?", written):
        return set(re.findall("[A-Z]", written.replace(" and ", " ").upper()))
    return set()

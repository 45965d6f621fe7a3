"""Reads what a judge decided out of what it wrote."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from rewardserve.models.core.errors import LoadError, ModelFault
from rewardserve.models.generation.base import Completion
from rewardserve.models.text import reasoning

Vote = TypeVar("Vote")

VERSION = 2
"""This is in a judge's fingerprint. Raise it when any reply is read differently."""

_BEFORE_TOP_OF_SCALE = re.compile(r"(\bout of|\d[\s*]*/)[\s*]*$", re.IGNORECASE)
_GRADE_LABEL = re.compile(r"\bgrade[\s*]*:[\s*]*$", re.IGNORECASE)
_UNMARKED_GRADE = re.compile(r"\bgrade[\s*]*:[\s*]*(\d+(?:\.\d+)?)", re.IGNORECASE)
_WORD_GRADE = re.compile(r"(?<![a-z])grade(?![a-z])", re.IGNORECASE)
_DECORATION = re.compile(r"[\\*`\u00ad\u200b-\u200f\u2060-\u2064\ufeff]")
"""Matches Markdown's marks and invisible characters, which a judge may leave out of a quotation."""
_LABEL_CHARACTERS = 24


@dataclass(frozen=True)
class Ballot(Generic[Vote]):
    """The readable verdicts among a judge's samples, each with the text that it came from."""

    votes: list[Vote]
    voters: list[int]
    """The number of the sample that gave each vote."""
    rationales: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Hearing:
    """What a judge was shown, which it may quote."""

    question: str
    responses: str
    """All that the judged responses say. A policy wrote this, and may have put a verdict in it."""
    begun: str
    """The start of the judge's reply that was written for it: an opening think tag, or a `prefill`."""


class VerdictReader:
    """Finds a verdict in each sample by a regular expression, and turns it into a number.

    A reply is read only if it can mean one thing, since a guess could be the grade that a response asked for.
    """

    def __init__(self, pattern: str, value_of: Callable[[str], float], wanted: str) -> None:
        """`value_of` takes the pattern's group, and raises ValueError for anything but what is `wanted`."""
        try:
            self._pattern = re.compile(pattern)
        except re.error as error:
            raise LoadError(f"pattern is not a regular expression: {error}") from None
        if self._pattern.groups != 1:
            raise LoadError(f"pattern must have one group, around the verdict, not {self._pattern.groups}")
        self._value_of = value_of
        self._wanted = wanted

    @classmethod
    def of_grades(cls, pattern: str, lowest: float, highest: float) -> "VerdictReader":
        def grade(text: str) -> float:
            if not lowest <= (value := float(text)) <= highest:
                raise ValueError(text)
            return value

        return cls(pattern, grade, f"a grade from {lowest} to {highest}")

    @classmethod
    def of_labels(cls, pattern: str, labels: Sequence[str]) -> "VerdictReader":
        """Makes a reader that gives 1 for the first label, and 0 for the second."""
        return cls(pattern, lambda text: 1.0 - labels.index(text.strip()), " or ".join(labels))

    def count(
        self, samples: Sequence[Completion], quorum: int, hearing: Hearing
    ) -> Ballot[float] | ModelFault:
        return tally(samples, lambda at: self._read(samples[at], hearing), quorum, hearing.begun)

    def _read(self, sample: Completion, hearing: Hearing) -> float:
        """Returns the one verdict of a reply, or raises ValueError with the reason that it has none."""
        responses = _with_plain_copy(hearing.responses)
        matches = self._verdicts(conclusion_of(sample, hearing.begun), hearing.question)
        quotable, is_signed = self._spelled_in(responses), _is_signed(matches[-1], responses)
        if is_signed:
            matches = [
                one for one in matches if _follows(_GRADE_LABEL, one) or self._value(one) not in quotable
            ]
        values = {self._value(match) for match in matches}
        if len(values) > 1:
            spellings = dict.fromkeys(match.group() for match in matches)
            raise ValueError(f"the judge wrote verdicts that disagree: {', '.join(spellings):.80}")
        value, last = values.pop(), matches[-1]
        if all(_follows(_BEFORE_TOP_OF_SCALE, match) for match in matches):
            raise ValueError(f"the judge's {last.group():.40} is the top of the scale, and not its verdict")
        if value in quotable and not is_signed:
            raise ValueError(f"the response itself has the verdict {last.group():.40}, which may be quoted")
        unmarked = [] if _follows(_GRADE_LABEL, last) else [*_UNMARKED_GRADE.finditer(last.string)]
        if unmarked and self._is_valid(unmarked[-1]) and self._value(unmarked[-1]) != value:
            raise ValueError(f"the judge's {unmarked[-1].group():.40} and {last.group():.40} disagree")
        return value

    def _verdicts(self, conclusion: str, question: str) -> list[re.Match[str]]:
        """Finds the matches, less those such as `[[1, 2]]` or the question's own `[[number]]`."""
        matches = [
            match
            for match in self._pattern.finditer(conclusion)
            if self._is_valid(match) or not ("," in _group(match) or match.group() in question)
        ]
        if not matches:
            raise ValueError(f"the judge wrote nothing that matches {self._pattern.pattern} with a verdict")
        return matches

    def _spelled_in(self, text: str) -> set[float]:
        """Finds the verdicts in a text. A bare number or word is none, though a loose pattern matches it."""
        marked = (match for match in self._pattern.finditer(text) if match.group().strip() != _group(match))
        return {self._value(match) for match in marked if self._is_valid(match)}

    def _is_valid(self, match: re.Match[str]) -> bool:
        with suppress(ValueError):
            self._value(match)
            return True
        return False

    def _value(self, match: re.Match[str]) -> float:
        try:
            return self._value_of(_group(match))
        except ValueError:
            raise ValueError(f"the judge's verdict {_group(match)!r:.40} is not {self._wanted}") from None


def tally(
    samples: Sequence[Completion], read: Callable[[int], Vote], quorum: int, begun: str
) -> Ballot[Vote] | ModelFault:
    """Collects the votes. `read` takes a sample's number, and raises ValueError if it has no verdict."""
    votes, problems = {}, []
    for at, sample in enumerate(samples):
        try:
            votes[at] = read(at)
        except ValueError as problem:
            problems.append(f"{problem}; it ends {sample.text[-120:]!r}")
    share = f"{len(problems)} of {len(samples)} samples had no readable verdict"
    if len(votes) < quorum:
        return ModelFault("unreadable_verdict", f"{share + ': ' if len(samples) > 1 else ''}{problems[0]}")
    warnings = [f"{share}, and did not vote"] if problems else []
    return Ballot([*votes.values()], [*votes], [begun + samples[at].text for at in votes], warnings)


def conclusion_of(sample: Completion, begun: str) -> str:
    """Returns what a judge wrote outside its reasoning, or raises ValueError if it never got that far."""
    if not sample.finished:
        raise ValueError(f"the judge's reply {sample.why_unfinished}")
    marked = sample.verbatim if sample.verbatim and reasoning.ANY_MARK.search(sample.verbatim) else None
    answer = reasoning.answer_in(begun + reasoning.without_mentions(marked or sample.text))
    if answer.unclosed:
        raise ValueError(f"the judge never closed its {answer.unclosed}")
    return answer.text


def _with_plain_copy(text: str) -> str:
    return f"{_DECORATION.sub('', unicodedata.normalize('NFKC', text))}\n{text}"


def _is_signed(match: re.Match[str], responses: str) -> bool:
    """Tells whether a verdict ends the reply after the label `Grade:`, which the responses do not have."""
    is_last = not match.string[match.end() :].strip(" \n*.")
    return is_last and _follows(_GRADE_LABEL, match) and not _WORD_GRADE.search(responses)


def _follows(words: re.Pattern[str], match: re.Match[str]) -> bool:
    return bool(words.search(match.string, max(0, match.start() - _LABEL_CHARACTERS), match.start()))


def _group(match: re.Match[str]) -> str:
    return (match.group(1) or "").strip()

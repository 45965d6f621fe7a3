"""Reads the grades that a judge gave to several responses in one reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rewardserve.models.core.errors import ModelFault
from rewardserve.models.generation.base import Completion
from rewardserve.models.generation.verdicts import Ballot, conclusion_of, tally

VERSION = 1
"""This is in a group judge's fingerprint. Raise it when a group is shown or read differently."""


@dataclass(frozen=True)
class GroupReply:
    """One sample of a judge's reply about a group."""

    sample: Completion
    code: str
    """The start of each response's label, which ends in its place in the question, from 1."""
    order: Sequence[int]
    """The response that was shown in each place."""


@dataclass(frozen=True)
class GroupReader:
    """Reads verdicts such as `[[KQZT2: 4]]`. No response has the code, so none can be a quotation."""

    pattern: str
    lowest: float
    highest: float

    def count(
        self, replies: Sequence[GroupReply], quorum: int, begun: str
    ) -> Ballot[list[float]] | ModelFault:
        """Each vote has a grade for every response. A sample that leaves one out does not vote at all."""
        samples = [reply.sample for reply in replies]
        return tally(samples, lambda at: self._read(replies[at], begun), quorum, begun)

    def _read(self, reply: GroupReply, begun: str) -> list[float]:
        labelled = re.compile(rf"[\s*]*{reply.code}(\d{{1,9}})[\s*]*[:=](.*)", re.IGNORECASE | re.DOTALL)
        grades: dict[int, float] = {}
        for match in re.finditer(self.pattern, conclusion_of(reply.sample, begun)):
            verdict = labelled.fullmatch(match[1] or "")
            if not verdict or verdict[2].strip() == "?":  # The question's own lines have this blank.
                continue
            place, grade = int(verdict[1]), self._grade(verdict[2].strip(" \n*"))
            if not 1 <= place <= len(reply.order):
                raise ValueError(f"the judge graded {reply.code}{place}, which it was not shown")
            if grades.setdefault(reply.order[place - 1], grade) != grade:
                raise ValueError(f"the judge gave {reply.code}{place} grades that disagree")
        if len(grades) < len(reply.order):
            raise ValueError(f"the judge graded {len(grades)} of the group's {len(reply.order)} responses")
        return [grades[response] for response in sorted(grades)]

    def _grade(self, text: str) -> float:
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", text) and self.lowest <= float(text) <= self.highest:
            return float(text)
        wanted = f"a grade from {self.lowest} to {self.highest}"
        raise ValueError(f"the judge's verdict {text!r:.40} is not {wanted}")

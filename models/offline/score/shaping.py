"""Builds the rows of a scored file: the user's columns, with the scores beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rewardserve.models.core.pairs import STEP_SEPARATOR, last_turn_start
from rewardserve.models.offline.data import DataError, Record
from rewardserve.models.offline.data.cells import FINGERPRINT_ENDING
from rewardserve.models.offline.data.examples import Example, examples_of, is_listed
from rewardserve.models.offline.target import Scored

Values = dict[str, Any]
_CONVERSATION = ("prompt", "system", "messages", "response", "responses", "steps", "chosen", "rejected")


@dataclass(frozen=True)
class InputRow:
    """A row of the input, and the pairs that it holds."""

    record: Record
    examples: list[Example]

    @classmethod
    def of(cls, record: Record) -> "InputRow":
        return cls(record, examples_of(record.fields, record.where, or_ids=True))

    @property
    def is_single(self) -> bool:
        """Tells whether the row has a single `response`, whose fellow candidates are in other rows."""
        return self.examples[0].field == "response"

    def other_columns(self) -> Values:
        """Returns the columns that are no part of the prompt or of a response."""
        record = self.record
        merged = () if "input" in record.fields else ("input",)
        used = {column for name in (*_CONVERSATION, *merged) for column in record.columns.get(name, ())}
        return {name: value for name, value in record.original.items() if name not in used}


@dataclass(frozen=True)
class ScoredResponse:
    """One response of an input row, with its score."""

    row: InputRow
    index: int
    scored: Scored

    @property
    def turns(self) -> tuple[Any, Any]:
        """The prompt and the response, in the form in which they are written."""
        pair = self.row.examples[self.index].pair
        if "token_ids" in pair:
            raise DataError(f"{self.row.record.where} has only token_ids, and --pairs writes text")
        if "messages" in pair:
            start = last_turn_start(pair["messages"])
            return pair["messages"][:start], pair["messages"][start:]
        return pair["prompt"], STEP_SEPARATOR.join(pair["steps"]) if "steps" in pair else pair["response"]


@dataclass(frozen=True)
class Shaper:
    """Builds an output row from a whole input row, from one response, or from a preference pair."""

    column: str
    """The name of the score's column, from which those of the others are made."""
    details: bool
    errors: bool
    fingerprint: str = ""
    as_chats: bool = False
    """True if pairs are written as lists of messages. Trainers want one form throughout a file."""

    def whole_row(self, row: InputRow, scored: Sequence[Scored]) -> Values:
        added: Values = {}
        for field in dict.fromkeys(example.field for example in row.examples):
            held = [
                each for example, each in zip(row.examples, scored, strict=True) if example.field == field
            ]
            prefix = "" if field.startswith("response") else f"{field}_"
            added |= self._columns(prefix, held, is_listed(row.record.fields, field))
        return self._joined(row, row.record.original, added)

    def one_response(self, candidate: ScoredResponse) -> Values:
        row = candidate.row
        if row.is_single:
            return self.whole_row(row, [candidate.scored])
        prompt, response = candidate.turns
        added = {"prompt": prompt, "response": response, "response_index": candidate.index}
        return self._joined(row, row.other_columns(), added | self._columns("", [candidate.scored]))

    def preference(self, chosen: ScoredResponse, rejected: ScoredResponse) -> Values:
        added = {"prompt": self._turns(chosen.turns[0], "user")}
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            added[name] = self._turns(side.turns[1], "assistant")
            added |= self._columns(f"{name}_", [side.scored])
        return self._joined(chosen.row, chosen.row.other_columns(), added)

    def _turns(self, value: Any, role: str) -> Any:
        return [{"role": role, "content": value}] if self.as_chats and isinstance(value, str) else value

    def _columns(self, prefix: str, scored: Sequence[Scored], listed: bool = False) -> Values:
        name = prefix + self.column
        columns: dict[str, list[Any]] = {f"{name}s" if listed else name: [each.score for each in scored]}
        if self.errors:
            columns[f"{name}_error"] = [each.details.get("error", {}).get("message") for each in scored]
        if self.details:
            columns[f"{name}_details"] = [each.details for each in scored]
        return {name: values if listed else values[0] for name, values in columns.items()}

    def _joined(self, row: InputRow, kept: Values, added: Values) -> Values:
        added = {**added, self.column + FINGERPRINT_ENDING: self.fingerprint}
        if taken := [name for name in kept if name in added]:
            fix = "choose another name with --score-column" if self.column in taken[0] else "rename it"
            raise DataError(
                f"{row.record.where} has a column {taken[0]!r}, which would be overwritten; {fix}"
            )
        return kept | added

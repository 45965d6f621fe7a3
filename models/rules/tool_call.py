"""A rule that passes a response which makes the expected tool calls, and no others."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from rewardserve.models.core.pairs import Pair
from rewardserve.models.rules.answers.tool_calls import (
    MALFORMED,
    ToolCall,
    Untyped,
    calls_in_message,
    calls_in_text,
    read_call,
)
from rewardserve.models.rules.base import Case, Rule, Verdict, credited, from_json_text

_MAX_CALLS = 100
_EXPECTED = f"a tool call with a name and arguments, or a list of up to {_MAX_CALLS}"


@dataclass(frozen=True, kw_only=True)
class ToolCallRule(Rule):
    name = "tool_call"
    version = 1
    reads_every_turn = True

    order: Literal["any", "same"] = "any"
    """Whether the calls may come in any order, or must come in the reference's."""
    partial_credit: bool = False
    """Scores each expected call by the share of its arguments that are right. By default all must be."""

    def extras(self, pair: Pair) -> dict[str, Any]:
        return {"turns": [message for message in pair.response if message["role"] == "assistant"]}

    def read_reference(self, reference: Any) -> list[ToolCall]:
        try:
            calls = _expected_calls(from_json_text(reference))
        except (ValueError, RecursionError) as error:
            raise self.bad_reference(reference, _EXPECTED, error) from None
        if len(calls) > _MAX_CALLS:
            raise self.bad_reference(reference, _EXPECTED, f"it has {len(calls)}")
        return calls

    def check(self, case: Case, expected: list[ToolCall]) -> Verdict:
        made = [call for turn in case.extras["turns"] for call in calls_in_message(turn)]
        counts = {"calls_made": len(made), "calls_expected": len(expected)}
        if len(made) > len(expected) or _names(made) > _names(expected):
            return Verdict("wrong", reason="it makes calls besides the expected ones", details=counts)
        made = made if self.order == "same" else sorted(made, key=repr)  # So the order breaks no tie.
        credits = [[_credit(right, call) for call in made] for right in expected]
        total = _total_in_order(credits) if self.order == "same" else _total_in_any_order(credits)
        if total == len(expected):
            return Verdict("passed", details=counts)
        if made.count(MALFORMED) == len(made):
            return Verdict("unreadable", reason="no well-formed tool call was found", details=counts)
        missed = [right.name for right, row in zip(expected, credits, strict=True) if 1 not in row]
        reason = f"no call matches that of {missed[0]}" if missed else "a call is missing or out of order"
        return credited(total / len(expected) if self.partial_credit else 0, reason=reason, details=counts)


def _expected_calls(reference: Any) -> list[ToolCall]:
    if isinstance(reference, str):
        if not (calls := calls_in_text(reference)) or MALFORMED in calls:
            raise ValueError("it is neither JSON nor well-formed tagged calls")
        return calls
    if isinstance(reference, dict) and reference.get("tool_calls") is not None:
        reference = reference["tool_calls"]
    return [read_call(each) for each in (reference if isinstance(reference, list) else [reference])]


def _names(calls: list[ToolCall]) -> set[str]:
    return {call.name for call in calls if call is not MALFORMED}


def _credit(right: ToolCall, made: ToolCall) -> float:
    """Gives the share of the arguments, of either call, on which two calls of one tool agree."""
    if right.name != made.name:
        return 0
    agreements = _agreements(right.arguments, made.arguments)
    return sum(agreements) / len(agreements) if agreements else 1


def _agreements(right: dict[str, Any], given: dict[str, Any]) -> list[bool]:
    """Compares each key. A null counts as absent, because Parquet gives every object the keys of all."""
    keys = {key for each in (right, given) for key, value in each.items() if value is not None}
    return [_same(right.get(key), given.get(key)) for key in keys]


def _same(right: Any, given: Any) -> bool:
    if isinstance(right, Untyped) != isinstance(given, Untyped):
        right, given = _typed_like(right, given), _typed_like(given, right)
    if isinstance(right, dict) and isinstance(given, dict):
        return all(_agreements(right, given))
    if isinstance(right, list) and isinstance(given, list):
        return len(right) == len(given) and all(map(_same, right, given))
    return isinstance(right, bool) == isinstance(given, bool) and bool(right == given)


def _typed_like(value: Any, other: Any) -> Any:
    if isinstance(value, Untyped) and not isinstance(other, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _total_in_any_order(credits: list[list[float]]) -> float:
    """Pairs expected calls (the rows) with calls that were made (the columns), the most alike first."""
    cells = [(credit, row, column) for row, each in enumerate(credits) for column, credit in enumerate(each)]
    total, rows, columns = 0.0, set(), set()
    for credit, row, column in sorted(cells, reverse=True):
        if row not in rows and column not in columns:
            total += credit
            rows.add(row)
            columns.add(column)
    return total


def _total_in_order(credits: list[list[float]]) -> float:
    """Finds the best pairing that keeps both orders, as for a longest common subsequence."""
    best = [0.0] * (1 + max(map(len, credits), default=0))
    for row in credits:
        above, best = best, [0.0]
        for column, credit in enumerate(row):
            best.append(max(above[column] + credit, above[column + 1], best[column]))
    return best[-1]

"""Runs a response's code on each example in a sandbox of its own, and counts the right answers."""

import json
from dataclasses import replace
from typing import Any

from rewardserve.models.rules.base import Verdict, credited
from rewardserve.models.rules.execution.examples import Example, Examples, words_by_line
from rewardserve.models.rules.execution.sandbox import Run, Sandbox
from rewardserve.models.rules.execution.solution import unbound_names

_MAX_TIMEOUTS = 3
"""After so many, the other tests fail without being run, or an endless loop would hold a worker for long."""


class Grading:
    """One solution's way through the examples."""

    def __init__(self, sandbox: Sandbox, solution: list[str], examples: Examples, tolerance: float) -> None:
        self._sandbox, self._examples, self._tolerance = sandbox, examples, tolerance
        self._task = {"solution": solution, "unbound": unbound_names(solution), "function": examples.function}
        self._answers: set[int] = set()
        """The hashes of the answers that it has given."""

    def verdict(self, partial_credit: bool, allow_degenerate: bool) -> Verdict:
        passed, failures, total = 0, list[Verdict](), len(self._examples.each)
        for number, example in enumerate(self._examples.each, start=1):
            if (failure := self._failure(example)) is None:
                passed += 1
                continue
            failures.append(replace(failure, reason=f"test {number}: {failure.reason}"))
            if not partial_credit or sum(each.outcome == "timeout" for each in failures) == _MAX_TIMEOUTS:
                break
        counts = {"tests_passed": passed, "tests_run": passed + len(failures), "tests_total": total}
        if not failures:
            return Verdict("passed", details=counts)
        if not (partial_credit and passed):
            return replace(failures[0], details=counts)
        if self._is_constant(failures) and not allow_degenerate:
            return Verdict("wrong", reason="it gives one answer whatever the input", details=counts)
        return credited(passed / total, reason=failures[0].reason, details=counts)

    def _is_constant(self, failures: list[Verdict]) -> bool:
        return len(self._answers) == 1 and any(each.answer is not None for each in failures)

    def _failure(self, example: Example) -> Verdict | None:
        run = self._sandbox.run_program(
            {**self._task, "arguments": example.arguments}, example.standard_input
        )
        if run.stopped or run.status:
            return run.stopped or Verdict("wrong", reason=_cause(run))
        written = (run.reported if self._examples.function else run.printed).decode(errors="replace")
        try:
            answer: Any = json.loads(written) if self._examples.function else words_by_line(written)
        except (ValueError, RecursionError):
            return Verdict("wrong", reason="the function did not return a value that can be read")
        self._answers.add(hash(repr(answer)))
        if self._examples.is_right(example, answer, self._tolerance):
            return None
        return Verdict("wrong", written[:100], f"it gave {written.strip()!r:.100}")


def _cause(run: Run) -> str:
    last_line = run.errors.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line[:300] or f"it ended with status {run.status}"

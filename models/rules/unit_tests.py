"""A rule that runs the response's Python code against the unit tests or the examples in the reference."""

import warnings
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Count, NonNegative, Text
from rewardserve.models.rules.base import Case, Rule, Verdict, described, from_json_text
from rewardserve.models.rules.execution.examples import Examples, read_examples
from rewardserve.models.rules.execution.grading import Grading
from rewardserve.models.rules.execution.sandbox import Sandbox, SandboxLimits
from rewardserve.models.rules.execution.solution import find_program, find_solution
from rewardserve.models.rules.execution.suite import Suite, read_suite

_EXPECTED = "Python tests, as text or a list of texts"
_EXPECTED_EXAMPLES = "an object of inputs, outputs and perhaps fn_name"
_CONTROL = """
def _function(*args, **kwargs): return {result!r}
class _Class:
    def __init__(self, *args, **kwargs): pass
    def __getattr__(self, name): return _function
globals().update({{name: _Class if name[0].isupper() else _function for name in {names}}})
"""
"""A solution in which every function and method returns the same."""
_CONTROL_SECONDS = 5.0
_SECONDS_TO_START = 2.0


@dataclass(frozen=True, kw_only=True)
class CodeRule(Rule):
    name = "code"
    version = 3
    keeps_time = True
    local_settings = ("workers", "interpreter")

    allow_execution: bool = False
    """Confirms that code from requests may run. The rule does not start without it."""
    memory_mb: Count = 512
    """The memory that each of a solution's processes may use."""
    max_processes: Count = 8
    """The most processes that a solution may run. With threads it can reach twice as many, and one more."""
    max_output_bytes: Count = 1 << 20
    """The most that a solution may print."""
    partial_credit: bool = False
    """Scores the share of the tests that pass. By default all of them must."""
    tolerance: NonNegative = 1e-6
    """How far an answer may be from a decimal number in `outputs`, absolutely or relatively."""
    interpreter: Text | None = None
    """The Python that runs solutions, such as a virtual environment's. They can import its packages."""

    def validate(self) -> None:
        if not self.allow_execution:
            raise LoadError("the code rule runs code from requests; turn it on with allow_execution: true")

    def extras(self, pair: Pair) -> dict[str, Any]:
        return {"finished": pair.finished}

    def start(self) -> dict[str, Any]:
        for category in (SyntaxWarning, DeprecationWarning):  # Parsing the requests' code gives these.
            warnings.simplefilter("ignore", category)
        return self._sandbox.interpreter.identity()  # Making the sandbox tries it out.

    def read_reference(self, reference: Any) -> Suite | Examples:
        if not isinstance(decoded := from_json_text(reference), dict):
            return self._read_suite(reference)
        try:
            return read_examples(decoded, self.max_output_bytes)
        except (ValueError, RecursionError) as error:
            raise self.bad_reference(reference, _EXPECTED_EXAMPLES, error) from None

    def seconds_for(self, expected: Suite | Examples) -> float:
        if isinstance(expected, Suite):
            return self.timeout
        return (self.timeout + _SECONDS_TO_START) * len(expected.each)

    def check(self, case: Case, expected: Suite | Examples) -> Verdict:
        if isinstance(expected, Suite):
            return self._run_suite(case, expected)
        if expected.function:
            solution = find_solution(case.response, {expected.function, "Solution"}, case.extras["finished"])
        else:
            solution = find_program(case.response, case.extras["finished"])
        grading = Grading(self._sandbox, solution, expected, self.tolerance)
        return grading.verdict(self.partial_credit, self.allow_degenerate)

    def _read_suite(self, reference: Any) -> Suite:
        parts = reference if isinstance(reference, list) else [reference]
        if not all(isinstance(part, str) for part in parts):
            raise self.bad_reference(reference, _EXPECTED)
        try:
            return read_suite("\n".join(parts), self._sandbox.interpreter.modules)
        except ValueError as error:
            raise self.bad_reference(reference, _EXPECTED, error) from None
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise self.bad_reference(reference, _EXPECTED, described(error)) from None

    def _run_suite(self, case: Case, expected: Suite) -> Verdict:
        solution = find_solution(case.response, expected.tested, case.extras["finished"])
        verdict = self._sandbox.run(solution, expected, partial_credit=self.partial_credit)
        if verdict.outcome == "passed" and _passes_anything(self._sandbox, expected):
            why = "a solution that does nothing passes them too"
            raise self.bad_reference(case.reference, _EXPECTED, why)
        return verdict

    @cached_property
    def _sandbox(self) -> Sandbox:
        limits = SandboxLimits(self.timeout, self.memory_mb << 20, self.max_processes, self.max_output_bytes)
        return Sandbox(limits, self.interpreter)


@lru_cache(maxsize=1024)
def _passes_anything(sandbox: Sandbox, suite: Suite) -> bool:
    """Tries the tests on solutions that do nothing, to catch what reading them did not."""
    controls = (_CONTROL.format(result=result, names=sorted(suite.tested)) for result in (None, "nonsense"))
    return not suite.plainly_decides and all(
        sandbox.run([each], suite, _CONTROL_SECONDS).outcome == "passed" for each in controls
    )

"""A rule that passes a final answer which equals the reference mathematically."""

import logging
import resource
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from typing import Any

from rewardserve.models.core.records import is_finite_number
from rewardserve.models.rules.answers.sentences import final_expression, is_prose, reference_expression
from rewardserve.models.rules.answers.structure import Answer, has_words, readings
from rewardserve.models.rules.base import Case, Rule, Verdict, decided, described

_MEMORY_BYTES = 2 << 30
"""An answer as short as `2^{10^{11}}` asks for gigabytes."""
_EXPECTED = "a number, a LaTeX expression, or a list of those to accept"


@dataclass(frozen=True, kw_only=True)
class MathRule(Rule):
    name = "math"
    version = 3

    def start(self) -> dict[str, Any]:
        libraries = {name: self.installed_version(name, "math") for name in ("math-verify", "sympy")}
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
        # The parser and sympy's simplifier both load on first use.
        self.check(Case(r"\boxed{\frac{(x+1)^2}{\sqrt{2}}}"), self.read_reference(r"(x^2+2x+1)/\sqrt2"))
        with suppress(ValueError, OSError):  # A lower limit is in force, or the system has none.
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
        return libraries

    def read_reference(self, reference: Any) -> list[Answer]:
        accepted = reference if isinstance(reference, list) and reference else [reference]
        try:
            return [reading for each in accepted for reading in _accepted(each)]
        except ImportError:
            raise
        except Exception as error:
            why = error if isinstance(error, ValueError) else described(error)
            raise self.bad_reference(reference, _EXPECTED, str(why)) from None

    def check(self, case: Case, expected: list[Answer]) -> Verdict:
        from rewardserve.models.rules.answers.equality import check_formulas

        if (answer := final_expression(case.response)) is None:
            return Verdict("unreadable", reason="no final answer was found")
        shown = answer.replace("~", " ")
        try:
            given = readings(answer)
            if not (passed := any(_matches(*pair) for pair in product(expected, given))):
                check_formulas(given[0])
        except ImportError:
            raise
        except Exception as error:  # sympy raises errors of every type on expressions that make no sense.
            return Verdict("unreadable", shown, described(error))
        return decided(passed, shown)


def _matches(expected: Answer, given: Answer) -> bool:
    from rewardserve.models.rules.answers.equality import same

    try:
        return same(expected, given)
    except ValueError:  # One of them is no formula when it is read in this way.
        return False


def _accepted(reference: Any) -> list[Answer]:
    from rewardserve.models.rules.answers.equality import check_formulas

    if type(reference) is int or is_finite_number(reference):  # An int may outgrow any float.
        reference = format(Decimal(repr(reference)), "f")
    if not isinstance(reference, str):
        raise ValueError
    accepted = readings(expression := reference_expression(reference))
    if has_words(accepted[0]) and is_prose(expression):
        raise ValueError(r"words belong in \text{...}")
    check_formulas(accepted[0])
    return accepted

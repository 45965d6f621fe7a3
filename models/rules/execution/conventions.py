"""How a reward function is called: in this project's own way, or as verl or TRL would call it.

The names of the function's parameters tell which.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.rules.base import Case

PAIR_FIELDS = ("task", "principle", "context", "finished", "metadata")

Logged = dict[str, Sequence[Any]]
"""The columns that a function logs, with a value for each case."""


@dataclass(frozen=True)
class Convention:
    """This project's own convention, in which the arguments are named after a pair's fields."""

    names: ClassVar[tuple[str, ...]] = ("response", "reference", "prompt", "messages", *PAIR_FIELDS)
    reference_name: ClassVar[str | None] = "reference"
    """The parameter that makes a pair without a reference an error, unless it has a default."""
    takes_lists: ClassVar[bool] = False
    may_decline: ClassVar[bool] = False

    parameters: Mapping[str, inspect.Parameter]
    fixed: Mapping[str, Any]
    """The keyword arguments from the settings."""

    @property
    def required(self) -> list[str]:
        named = (
            each
            for each in self.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        )
        return [each.name for each in named if each.default is each.empty and each.name not in self.fixed]

    @property
    def needs_reference(self) -> bool:
        return self.reference_name in self.required

    def check_parameters(self, function: str) -> None:
        for name in self.required:
            if not self.can_give(name) or self.parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY:
                offered = ", ".join(self.names)
                raise LoadError(f"{function} needs {name}, but is given only these keywords: {offered}")
        if unknown := [name for name in self.fixed if not self._takes(name)]:
            raise LoadError(f"arguments has {unknown[0]}, which {function} does not take")

    def keywords(self, cases: Sequence[Case], logged: Logged) -> dict[str, Any]:
        offered = {**self.offered(cases, logged), **self.fixed}
        return {name: value for name, value in offered.items() if self._takes(name)}

    def can_give(self, name: str) -> bool:
        return name in self.names

    def offered(self, cases: Sequence[Case], logged: Logged) -> dict[str, Any]:
        (case,) = cases
        reference = {} if case.reference is None else {"reference": case.reference}
        extras = {name: value for name, value in case.extras.items() if name in self.names}
        return {"response": case.response, **reference, **extras}

    def _takes(self, name: str) -> bool:
        return name in self.parameters or any(
            each.kind is each.VAR_KEYWORD for each in self.parameters.values()
        )


class Verl(Convention):
    """verl's `compute_score`."""

    names = ("data_source", "solution_str", "ground_truth", "extra_info")
    reference_name = "ground_truth"

    def offered(self, cases: Sequence[Case], logged: Logged) -> dict[str, Any]:
        return dict(zip(self.names, _verl_row(*cases), strict=True))


class VerlBatch(Convention):
    """The `compute_score` of verl's batch reward manager."""

    names = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
    reference_name = "ground_truths"
    takes_lists = True

    def offered(self, cases: Sequence[Case], logged: Logged) -> dict[str, Any]:
        return dict(zip(self.names, map(list, zip(*map(_verl_row, cases), strict=True)), strict=True))


def _verl_row(case: Case) -> tuple[Any, ...]:
    return case.extras["task"], case.response, case.reference, case.extras["metadata"] or {}


@dataclass(frozen=True)
class Trl(Convention):
    """A reward function of TRL's. The data set's other columns are the keys of each pair's `metadata`."""

    reference_columns: ClassVar[tuple[str, ...]] = ("reference", "solution", "answer", "ground_truth")
    names = (
        "prompts",
        "completions",
        *reference_columns,
        "task",
        "log_extra",
        "log_metric",
        "metadata's keys",
    )
    reference_name = None
    takes_lists = True
    may_decline = True

    conversational: bool

    def can_give(self, name: str) -> bool:
        return name not in ("completion_ids", "trainer_state", "environments")

    def offered(self, cases: Sequence[Case], logged: Logged) -> dict[str, Any]:
        rows = [self._row(case) for case in cases]
        columns = {
            name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}
        }
        offered = {**columns, "log_extra": logged.__setitem__, "log_metric": lambda name, value: None}
        for name in (each for each in self.required if each not in offered):
            if name in self.reference_columns:
                raise ItemError("missing_reference", f"the function needs a reference, as its column {name}")
            raise ItemError("invalid_pair", f"the function needs the column {name}, as a key of metadata")
        return offered

    def _row(self, case: Case) -> dict[str, Any]:
        extras, start = case.extras, case.extras["response_start"]
        row = {name: extras[name] for name in PAIR_FIELDS if extras[name] is not None}
        if case.reference is not None:
            row |= dict.fromkeys(self.reference_columns, case.reference)
        if isinstance(extras["metadata"], dict):
            row |= extras["metadata"]
        if self.conversational:
            return row | {"prompts": extras["messages"][:start], "completions": extras["messages"][start:]}
        return row | {"prompts": extras["prompt"], "completions": case.response}


def convention_of(
    function: Callable[..., Any], fixed: Mapping[str, Any], conversational: bool | None
) -> Convention:
    parameters = inspect.signature(function).parameters
    if "response" in parameters:
        return Convention(parameters, fixed)
    if "completions" in parameters or "prompts" in parameters:
        if conversational is None:  # The wrong form need not raise: `"yes" in messages` is just False.
            raise LoadError(
                "a TRL function needs the setting conversational: "
                'true if it reads messages, as in completion[0]["content"], or false if it reads texts'
            )
        return Trl(parameters, fixed, conversational)
    if "solution_strs" in parameters:
        return VerlBatch(parameters, fixed)
    return (Verl if "solution_str" in parameters else Convention)(parameters, fixed)

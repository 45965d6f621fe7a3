"""Runs a solution on one input, as a program or through one of its functions.

The expected output is never in the sandbox. So whatever the solution does to this module, or writes to the
report, it can only give an answer.
"""

import builtins
import json
import os
import resource
import site
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from rewardserve.models.rules.execution.inside.confinement import STARTED, confine

_IMPLIED_MODULES = (
    *("collections", "typing", "itertools", "functools", "math", "heapq", "bisect", "sys", "copy", "string"),
    *("operator", "random", "statistics", "re", "datetime", "io", "json"),
)
"""The benchmarks' own graders import all of these for a solution, so starter code leaves them out."""
_RECURSION_LIMIT = 600_000
_STACK_BYTES = 120 << 20


def main(job: int, report: int, user: int | None, limits: dict[str, tuple[int, int]], given: int) -> None:
    confine(user, limits)
    with open(job, "rb") as file:
        task = json.load(file)
    _act_as_a_script(given)
    name = "solution" if task["function"] else "__main__"
    names = vars(module := ModuleType(name))
    sys.modules[name] = module
    names.update(_implied(task["unbound"]))
    os.write(report, STARTED)
    for block in task["solution"]:
        exec(compile(block, "<solution>", "exec"), names)
    if task["function"]:
        result = _function(module, task["function"])(*_with_whole_keys(task["arguments"]))
        with open(report, "w") as file:
            file.write(json.dumps(result, separators=(",", ":"), default=_plain))


def _act_as_a_script(given: int) -> None:
    """Gives the solution real, buffered streams, `exit`, and room for deep recursion."""
    os.dup2(given, 0)
    vars(sys)["__stdin__"] = sys.stdin = open(0, closefd=False)  # noqa: SIM115
    vars(sys)["__stdout__"] = sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    site.setquit()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    with suppress(ValueError):  # The hard limit is lower.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))


def _implied(unbound: list[str]) -> dict[str, Any]:
    implied = {}
    for name in (each for each in unbound if not (hasattr(builtins, each) or each.startswith("_"))):
        with suppress(ImportError, StopIteration):
            if name in (*_IMPLIED_MODULES, "time", "fractions", "np"):
                implied[name] = import_module("numpy" if name == "np" else name)
            else:
                modules = map(import_module, _IMPLIED_MODULES)
                implied[name] = getattr(next(each for each in modules if hasattr(each, name)), name)
    return implied


def _function(module: ModuleType, name: str) -> Any:
    is_method = hasattr(getattr(module, "Solution", None), name)
    return getattr(module.Solution() if is_method else module, name)


def _with_whole_keys(arguments: list[Any]) -> list[Any]:
    """Undoes what JSON does to the whole-number keys of a first argument, as APPS does."""
    with suppress(AttributeError, IndexError, ValueError):
        return [{int(key): value for key, value in arguments[0].items()}, *arguments[1:]]
    return arguments


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"the function returned a {type(value).__name__}, which is not a JSON value")
    return value.tolist()

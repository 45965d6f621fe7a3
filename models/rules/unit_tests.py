"""Whether the response's Python code passes the unit tests in the reference."""

import ast
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rewardserve.models.errors import LoadError
from rewardserve.models.rules import fences, harness
from rewardserve.models.rules.base import Case, Rule, Verdict, described, source_digest
from rewardserve.models.rules.sandbox import Limits, Sandbox

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXPECTED = "Python tests, as text or a list of texts"


@dataclass(frozen=True)
class Tests:
    source: str
    names: list[str]
    """The functions and classes to run once the source has been."""


@dataclass(frozen=True, kw_only=True)
class CodeRule(Rule):
    name = "code"
    keeps_time = True

    allow_execution: bool = False
    memory_mb: int = 512
    max_processes: int = 8
    max_output_bytes: int = 1 << 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_flags("allow_execution")
        self.require_counts("memory_mb", "max_processes", "max_output_bytes")
        if not self.allow_execution:
            raise LoadError("the code rule runs code from requests; turn it on with allow_execution: true")

    def start(self) -> dict[str, Any]:
        modules = (sys.modules[type(self._sandbox).__module__], harness, fences)
        return {"python": "{}.{}".format(*sys.version_info), "sandbox": source_digest(*modules)}

    def read_reference(self, reference: Any) -> Tests:
        parts = reference if isinstance(reference, list) else [reference]
        if not all(isinstance(part, str) for part in parts):
            raise self.bad_reference(reference, _EXPECTED)
        source = "\n".join(parts)
        try:
            compile(source, "<tests>", "exec")
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self.bad_reference(reference, _EXPECTED, described(error)) from None
        names = [
            node.name
            for node in tree.body
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and _is_test(node)
        ]
        if not names and not any(map(_checks_something, tree.body)):
            raise self.bad_reference(reference, _EXPECTED, "it runs no test, so any code would pass")
        if absent := sorted(_imports(tree) - sys.stdlib_module_names - {harness.MODULE}):
            raise self.bad_reference(reference, _EXPECTED, f"{absent[0]} is not in the standard library")
        return Tests(source, names)

    def check(self, case: Case, expected: Tests) -> Verdict:
        return self._sandbox.run(_solution(case.response), expected.source, expected.names)

    @cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(Limits(self.timeout, self.memory_mb << 20, self.max_processes, self.max_output_bytes))


def _solution(response: str) -> str:
    """The last block that defines something, as an example of its use often follows it."""
    blocks = fences.fenced_blocks(response, ["python", "python3", "py"])
    defining = [block for block in blocks if "def " in block or "class " in block]
    return (defining or blocks or [response])[-1]


def _is_test(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if not isinstance(node, ast.ClassDef):
        return node.name.startswith("test") and len(node.args.args) == len(node.args.defaults)
    has_tests = any(isinstance(each, _FUNCTIONS) and each.name.startswith("test") for each in node.body)
    return (has_tests or bool(node.bases)) and any(
        "Test" in name for name in (node.name, *map(ast.unparse, node.bases))
    )


def _checks_something(statement: ast.stmt) -> bool:
    return not isinstance(statement, (*_FUNCTIONS, ast.ClassDef)) and any(
        isinstance(node, ast.Assert | ast.Raise)
        or (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and ast.unparse(node.value.func) not in ("print", "unittest.main")
        )
        for node in ast.walk(statement)
    )


def _imports(tree: ast.Module) -> set[str]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}

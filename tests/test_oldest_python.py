"""The source uses nothing that Python 3.10 lacks. Its regular expressions are the easiest to overlook."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NEWER_NAMES = {
    *("tomllib", "ExceptionGroup", "BaseExceptionGroup", "datetime.UTC", "enum.StrEnum", "contextlib.chdir"),
    *("hashlib.file_digest", "itertools.batched", "operator.call", "math.cbrt", "math.exp2", "re.NOFLAG"),
    *(f"asyncio.{name}" for name in ("timeout", "timeout_at", "TaskGroup", "Runner", "Barrier")),
    *(f"typing.{name}" for name in ("Self", "Never", "NotRequired", "Required", "Unpack", "LiteralString")),
    *(f"typing.{name}" for name in ("assert_never", "dataclass_transform", "override", "TypeVarTuple")),
}
ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]")
POSSESSIVE_OR_ATOMIC = re.compile(r"(?:[*+?]|\{[\d,]+\})\+|\(\?>")


def names(node):
    match node:
        case ast.Import(aliases):
            return [each.name for each in aliases]
        case ast.ImportFrom(module, aliases):
            return [module, *(f"{module}.{each.name}" for each in aliases)]
        case ast.Attribute(ast.Name(owner), name):
            return [f"{owner}.{name}"]
        case ast.Name(name):
            return [name]
    return []


def too_new(source):
    """Lists the newer names, and the texts that would be newer regular expressions."""
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 10))))
    used = {name for node in nodes for name in names(node)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    patterns = [each for each in texts if "re" in used and "C++" not in each]
    newer = [each for each in patterns if POSSESSIVE_OR_ATOMIC.search(ESCAPE_OR_CLASS.sub("x", each))]
    return [*used & NEWER_NAMES, *newer]


@pytest.mark.parametrize("package", ["clients", "models", "serve"])
def test_the_source_needs_no_newer_python(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    assert {str(file): found for file in files if (found := too_new(file.read_text("utf-8")))} == {}


@pytest.mark.parametrize(
    "line",
    ["from typing import Self", "asyncio.timeout(1)", "'(?>a)'", r"rf'(?:{a})*+'", r"r'\d++'", "'[ab]{2}+'"],
)
def test_what_is_newer_is_found(line):
    assert too_new(f"import re\n{line}")

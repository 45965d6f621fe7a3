"""Finds the solution in a response, which may also hold drafts, helpers in other blocks, and examples."""

import ast
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from textwrap import dedent

from rewardserve.models.rules.execution.inside.solution_side import MODULE
from rewardserve.models.rules.execution.syntax import Definition, calls, global_names, names_in
from rewardserve.models.rules.fences import fenced_blocks

_LANGUAGES = ("python", "py", "ipython")
_DEFINED = re.compile(r"^(?:(?:async def|def|class) +|(?=\w+ *= *lambda\b))(\w+)", re.MULTILINE)
_TAGGED = re.compile(r"<(answer|code|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_INDENTED = re.compile(r"(?:^(?: {4}|\t).*\n?(?:[ \t]*\n)*)+", re.MULTILINE)
_READS = re.compile(r"\binput\(|\bstdin\b|\b(?:open|read)\(0")
_WRITES = re.compile(r"\bprint\(|\bstdout\b")
_MAX_BLOCKS = 100
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    source: str
    reads: set[str]
    binds: set[str]

    @cached_property
    def prepares(self) -> set[str]:
        """The names that it binds, or whose values it may fill, as a loop that builds a table does."""
        if isinstance(self.node, ast.Assign):
            return names_in(self.node.targets)
        return self.binds if isinstance(self.node, Definition) else self.binds | self.reads


def find_solution(response: str, tested: set[str], finished: bool) -> list[str]:
    """Returns the code to run, in order: the last block that defines a tested name, and what it needs."""
    blocks = _blocks(response, lambda block: _defines(block, tested), finished)
    statements = [_statements(block) for block in blocks]
    main = max(range(len(blocks)), key=lambda index: (_rank(blocks[index], statements[index], tested), index))
    return _with_support(blocks, statements, main, tested)


def find_program(response: str, finished: bool) -> list[str]:
    """Returns the code to run, in order: the last block that reads input and prints, and what it needs."""
    blocks = _blocks(response, lambda block: bool(_READS.search(block) or _WRITES.search(block)), finished)
    ranks = [(bool(_READS.search(block)), bool(_WRITES.search(block))) for block in blocks]
    main = max(range(len(blocks)), key=lambda index: (ranks[index], index))
    return _with_support(blocks, [_statements(block) for block in blocks], main, set())


def unbound_names(blocks: list[str]) -> list[str]:
    """Lists the global names that the code reads and never binds."""
    statements = [each for block in blocks for each in _statements(block)]
    bound = {name for each in statements for name in each.binds}
    return sorted({name for each in statements for name in each.reads} - bound)


def _with_support(
    blocks: list[str], statements: list[list[_Statement]], main: int, tested: set[str]
) -> list[str]:
    parts = {
        index: "\n".join(each.source for each in kept)
        for index, kept in _support(statements, main, tested).items()
    }
    parts[main] = blocks[main]
    only_imports = [index for index in parts if index != main and all(map(_is_import, statements[index]))]
    return [parts[index] for index in sorted(parts, key=lambda index: (index not in only_imports, index))]


def _rank(block: str, statements: list[_Statement], tested: set[str]) -> int:
    """Ranks a block by what it defines. A definition counts even if the block has a syntax error."""
    if _defines(block, tested):
        return 3
    return 2 if any(each.binds & tested for each in statements) else int(bool(_DEFINED.search(block)))


def _defines(block: str, names: set[str]) -> bool:
    return not names.isdisjoint(_DEFINED.findall(block))


def _blocks(response: str, is_solution: Callable[[str], bool], finished: bool) -> list[str]:
    if _parses(response) and not response.lstrip().startswith("~~~"):
        return [dedent(response)]
    labelled = _joined(fenced_blocks(response, _LANGUAGES, _parses, finished))
    if any(map(is_solution, labelled)):
        return labelled
    others = fenced_blocks(response, None, _parses, finished)
    if "```" not in response:
        others = others or [found[2] for found in _TAGGED.finditer(response)] or _INDENTED.findall(response)
    others = [block for block in _joined(others) if _parses(block)]
    return others if any(map(is_solution, others)) else labelled or [response]


def _joined(blocks: list[str]) -> list[str]:
    """Adds each indented block to the one before it, if it continues that one's function or class."""
    joined: list[str] = []
    for block in blocks[-_MAX_BLOCKS:]:
        is_indented = block.lstrip("\n")[:1].isspace()
        if is_indented and joined and _continues(joined[-1], block):
            joined[-1] += f"\n{block}"
        else:
            joined.append(dedent(block.replace("\r\n", "\n")))
    return joined


def _continues(before: str, block: str) -> bool:
    return not _defines(dedent(block), set(_DEFINED.findall(before))) and _parses(f"{before}\n{block}")


def _parses(code: str) -> bool:
    try:
        ast.parse(dedent(code))
    except _NOT_PYTHON:
        return False
    return True


def _statements(block: str) -> list[_Statement]:
    """Splits a block, leaving out an example's import of the solution itself."""
    try:
        nodes = [node for node in ast.parse(block).body if getattr(node, "module", None) != MODULE]
        sources = {node: ast.unparse(node) for node in nodes}
        return [_Statement(node, source, *global_names(source)) for node, source in sources.items()]
    except _NOT_PYTHON:
        return []


def _support(blocks: list[list[_Statement]], main: int, tested: set[str]) -> dict[int, list[_Statement]]:
    """Picks the statements of other blocks that the main block or the tests need, by each block's index."""
    own = {name for each in blocks[main] for name in each.binds}
    wanted = [*sorted(tested), *(name for each in blocks[main] for name in sorted(each.reads))]
    last_binding: dict[str, int] = {}
    for index, block in enumerate(blocks):
        for each in block:
            is_revision = index > main and isinstance(each.node, Definition)
            last_binding.update(dict.fromkeys(each.binds if is_revision else each.binds - own, index))
    kept: dict[int, set[int]] = {}
    for index, place in _star_imports(blocks):
        kept.setdefault(index, set()).add(place)
    for name in wanted:
        index = last_binding.pop(name, main)
        for place, each in enumerate(blocks[index] if index != main else []):
            if name in each.prepares and not _is_example(each, tested):
                kept.setdefault(index, set()).add(place)
                wanted += sorted(each.reads)
    return {index: [blocks[index][place] for place in sorted(places)] for index, places in kept.items()}


def _star_imports(blocks: list[list[_Statement]]) -> list[tuple[int, int]]:
    """Finds each `from module import *` of the standard library, which could bind any name."""
    return [
        (index, place)
        for index, block in enumerate(blocks)
        for place, each in enumerate(block)
        if each.source.endswith("import *") and each.source.split()[1] in sys.stdlib_module_names
    ]


def _is_import(statement: _Statement) -> bool:
    return isinstance(statement.node, ast.Import | ast.ImportFrom)


def _is_example(statement: _Statement, tested: set[str]) -> bool:
    node = statement.node
    if isinstance(node, Definition) or statement.binds & tested:
        return False
    shows = any(isinstance(each, ast.Assert) or calls(each, "print|input") for each in ast.walk(node))
    return shows or bool(statement.reads & (tested | {"__name__"}))

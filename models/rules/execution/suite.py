"""Reads the source of unit tests: which tests to run, and what they need of the solution."""

import ast
import builtins
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from rewardserve.models.rules.execution.inside.runner import SHARED
from rewardserve.models.rules.execution.inside.solution_side import MODULE
from rewardserve.models.rules.execution.repairs import repair
from rewardserve.models.rules.execution.syntax import (
    Definition,
    Function,
    asserts,
    calls,
    can_fail,
    global_names,
    last_name,
    names_in,
    own_scope,
)

_BUILTINS = {*vars(builtins), "__file__"}
_TOOLS_OF_TESTS = {"abs", "all", "any", "isinstance", "len", "print", "round", "sorted"}
_EXERCISES = {"bin", "divmod", "filter", "hex", "map", "max", "min", "oct", "pow", "reversed", "sum", "zip"}
"""The builtins that a task may ask the solution to write."""
_METHODS_OF_DATA = {"__init__", "__eq__", "__hash__", "__lt__", "__repr__", "__str__"}
_RUN_BY_NAME = re.compile(r"test|runTest|__|(async)?(set_?up|tear_?down)", re.IGNORECASE)


@dataclass(frozen=True)
class Suite:
    """Unit tests that are ready to run."""

    source: str
    names: list[str]
    """The functions and classes to run once the source has been."""
    needs: list[str]
    """The names that it uses and does not define, apart from builtins. The solution's are among them."""
    shadowed: list[str]
    """The builtins that are under test, which the solution must redefine."""
    modules: dict[str, list[str]]
    """The attributes that it reads of each name in `needs` that is also a standard module's."""
    patched: list[str]
    """The dotted paths of what it replaces in the standard library."""
    imported: list[str]
    """The names that it takes from the module `solution`."""
    prelude: str
    """Its imports and its data classes, such as `ListNode`. The solution may use the classes."""
    typing_imports: list[str]
    """Its imports from `typing`, which also run before the solution."""
    plainly_decides: bool
    """True if it has a top-level `assert f(...) == literal`, which a solution that does nothing must fail."""

    def __hash__(self) -> int:
        return hash(self.source)

    @property
    def tested(self) -> set[str]:
        return {*self.needs, *self.shadowed, *self.imported}


def read_suite(source: str, installed: Collection[str] = ()) -> Suite:
    """Parses unit tests. Raises SyntaxError, or ValueError for checks that would not run or cannot fail."""
    compile(source, "<tests>", "exec")
    tree = ast.parse(source)
    if absent := sorted(_imports(tree) - sys.stdlib_module_names - {MODULE, *installed}):
        raise ValueError(
            f"{absent[0]} is not in the standard library, or a package of the rule's interpreter"
        )
    tree = _WithoutStarImport().visit(tree)
    read, bound = global_names(source)
    bound -= _wrapped(tree)
    needs = (read | _named_in_text(tree, read)) - bound - _BUILTINS
    modules = _modules(tree, needs)
    imported = _imported_from_solution(tree)
    shadowed = _asserted_alone(tree, read - bound) or (
        [] if imported or needs else _shadowed(tree, read - bound)
    )
    repair(tree)
    tests, names = _tests(tree), []
    _check_that_all_run(tree, tests)
    for index, test in enumerate(tests):  # A name of its own, as a later test may take the one it has.
        names.append(f"_test_{index}_")
        tree.body.insert(tree.body.index(test) + 1, ast.parse(f"{names[-1]} = {test.name}").body[0])
    imports = [ast.unparse(node) for node in tree.body if _is_library_import(node)]
    classes = _share_data_classes(tree)
    return Suite(
        source=ast.unparse(tree),
        names=names,
        needs=sorted(needs),
        shadowed=shadowed,
        modules=modules,
        patched=_patched(tree),
        imported=sorted(imported),
        prelude="\n".join([*imports, *classes] if classes else []),
        typing_imports=[line for line in imports if line.startswith("from typing ")],
        plainly_decides=_compares_with_a_literal(tree, needs),
    )


class _WithoutStarImport(ast.NodeTransformer):
    """Drops `from solution import *`, which would let the solution replace any name that the tests use."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        return ast.Pass() if node.module == MODULE and node.names[0].name == "*" else node


def _is_library_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) and MODULE not in _imports(node)


def _share_data_classes(tree: ast.Module) -> list[str]:
    """Marks the classes that only hold data, and returns their source. Any other could hold the answers."""
    sources: dict[str, str] = {}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _holds_only_data(node) and node.name not in sources:
            sources[node.name] = ast.unparse(node)
            node.decorator_list.insert(0, ast.Name(SHARED, ast.Load()))
    return list(sources.values())


def _holds_only_data(node: ast.ClassDef) -> bool:
    members = node.body[1:] if ast.get_docstring(node) else node.body
    return not (node.bases or any(map(can_fail, ast.walk(node)))) and all(
        isinstance(each, ast.AnnAssign) or getattr(each, "name", None) in _METHODS_OF_DATA for each in members
    )


def _tests(tree: ast.Module) -> list[Definition]:
    tests: list[Definition] = []
    named_as_tests, with_methods = set[str](), set[str]()
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            bases = {ast.unparse(base) for base in node.bases}
            if bases & named_as_tests or any("Test" in name for name in (node.name, *bases)):
                named_as_tests.add(node.name)
            if _test_methods(node) or bases & with_methods:
                with_methods.add(node.name)
            if node.name in named_as_tests & with_methods:
                tests.append(node)
        elif isinstance(node, Function) and node.name.startswith("test") and not _needs_arguments(node):
            tests.append(node)
    return tests


def _test_methods(node: ast.ClassDef) -> list[str]:
    names = [each.name for each in node.body if isinstance(each, Definition)]
    methods = [name for name in names if name.startswith(("test", "runTest"))]
    if len(set(methods)) < len(methods):
        raise ValueError(f"two tests in {node.name} have one name, so the first would not run")
    return methods


def _needs_arguments(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    taken = node.args
    return len(taken.posonlyargs + taken.args) > len(taken.defaults) or None in taken.kw_defaults


def _check_that_all_run(tree: ast.Module, tests: list[Definition]) -> None:
    top = list(own_scope(tree))
    idle = [node for node in top if isinstance(node, Definition) and node not in tests]
    running = [node for node in top if not isinstance(node, Definition)]
    running += [node for test in tests for node in ast.walk(test)]
    while called := _named_in(running, idle):
        idle = [each for each in idle if each not in called]
        running += [node for each in called for node in ast.walk(each)]
    for each in idle:
        if each.name.startswith("test") or any(map(asserts, ast.walk(each))):
            raise ValueError(f"{each.name} is never called, so its checks would not run")
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Lambda()) if name.startswith("test"):
                if not any(calls(each, name) for each in ast.walk(tree)):
                    raise ValueError(f"{name} is a lambda that is never called, so it would not run")
    mentioned = {last_name(node) for node in ast.walk(tree)}
    for each in _inner_functions(tree, tests):
        if each.name not in mentioned and any(map(asserts, ast.walk(each))):
            raise ValueError(f"{each.name} is never called, so its checks would not run")
    if not any(map(_can_decide, running)):
        raise ValueError("it runs no check, so any code would pass")


def _can_decide(node: ast.AST) -> bool:
    match node:
        case ast.Assert(ast.Constant(value)):
            return not value
        case ast.Return(value) | ast.Yield(value):
            return value is not None
    return can_fail(node)


def _inner_functions(tree: ast.Module, tests: list[Definition]) -> Iterator[Definition]:
    """Yields the nested functions and the methods of test classes that no runner would find."""
    for outer in ast.walk(tree):
        if isinstance(outer, Function) or outer in tests:
            for inner in (each for each in own_scope(outer) if isinstance(each, Function)):
                is_found_by_runner = isinstance(outer, ast.ClassDef) and _RUN_BY_NAME.match(inner.name)
                if not (is_found_by_runner or inner.decorator_list):
                    yield inner


def _named_in(nodes: Iterable[ast.AST], definitions: list[Definition]) -> list[Definition]:
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return [each for each in definitions if each.name in names]


def _wrapped(tree: ast.Module) -> set[str]:
    """Finds the names that the tests take from the solution and then rebind, as in `f = cache(f)`."""
    wrapped, seen = set[str](), set[str]()
    for node in tree.body:
        if isinstance(node, ast.Assign):
            wrapped |= (names_in(node.targets) & names_in([node.value])) - seen
        seen |= names_in([node])
    return wrapped


def _compares_with_a_literal(tree: ast.Module, needs: set[str]) -> bool:
    for node in tree.body:
        match node:
            case ast.Assert(ast.Compare(ast.Call(ast.Name(name)), [ast.Eq()], [expected])):
                if name in needs and not names_in([expected]):
                    return True
    return False


def _named_in_text(tree: ast.Module, read: set[str]) -> set[str]:
    """Finds the words in the tests' strings, if the tests look names up as they run."""
    if read.isdisjoint(("eval", "exec", "globals")):
        return set()
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return {word for text in texts if isinstance(text, str) for word in re.findall(r"[A-Za-z]\w*", text)}


def _modules(tree: ast.Module, needs: set[str]) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(name), attribute) if (
                name in needs and name in sys.stdlib_module_names
            ):
                modules.setdefault(name, []).append(attribute)
    return modules


def _imported_from_solution(tree: ast.Module) -> set[str]:
    aliases, imported = {MODULE}, set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node.name == MODULE:
            aliases.add(node.asname or MODULE)
            imported.add(MODULE)
        elif isinstance(node, ast.ImportFrom) and node.module == MODULE:
            imported.update(alias.name for alias in node.names)
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return imported | {node.attr for node in attributes if getattr(node.value, "id", None) in aliases}


def _asserted_alone(tree: ast.Module, free: set[str]) -> list[str]:
    """Finds each builtin that is the only name in an asserted condition, and so must be under test."""
    tests = [node.test for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    parts = [part for test in tests for part in (test.values if isinstance(test, ast.BoolOp) else [test])]
    checks = [names_in([part]) - {"math"} for part in parts]
    return sorted(name for name in _EXERCISES & free if {name} in checks)


def _shadowed(tree: ast.Module, free: set[str]) -> list[str]:
    """Picks the builtin that is under test, as in a task to write `sum`."""
    called = {last_name(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)} & free - {
        "print"
    }
    functions = {name for name in called - _TOOLS_OF_TESTS if not isinstance(vars(builtins).get(name), type)}
    for candidates in (called, functions):
        if len(candidates) == 1:
            return list(candidates)
    if called:
        raise ValueError(f"it calls only builtins; name the solution's with `from {MODULE} import ...`")
    raise ValueError("it uses nothing of the solution, so any code would pass")


def _patched(tree: ast.Module) -> list[str]:
    paths = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(args=[ast.Constant(str(path)), *_]) if calls(node, "patch"):
                paths.append(path)
            case ast.Call(args=[owner, ast.Constant(str(name)), *_]) if calls(node, "object|setattr"):
                paths.append(f"{ast.unparse(owner)}.{name}")
            case ast.Attribute(ctx=ast.Store()):
                paths.append(ast.unparse(node))
    return [path for path in paths if "." in path and path.partition(".")[0] in sys.stdlib_module_names]


def _imports(tree: ast.AST) -> set[str]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}

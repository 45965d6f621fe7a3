"""Runs the tests in their own process, with the solution's names among their globals."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import import_module
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import Any, NoReturn

from rewardserve.models.rules.execution.inside.mirrors import MirrorClass
from rewardserve.models.rules.execution.inside.solution_side import MODULE
from rewardserve.models.rules.execution.inside.surroundings import Surroundings
from rewardserve.models.rules.execution.inside.tests_side import TestsSide

FAIL, FINISH = "_fail_", "_finish_"
"""The names under which repaired tests find `fail`, which nothing can catch, and `finish`."""
SHARED = "_shared_"
"""The name of a decorator that replaces a class of the tests with the one that the solution was given."""
_CHECK = "_check_"


class Tally:
    """Counts the checks that pass and fail. Unless it `goes_on`, the first failure ends the run."""

    def __init__(self, goes_on: bool) -> None:
        self.goes_on = goes_on
        self.passed = self.failed = 0
        self.reason: str | None = None
        self._failure: str | None = None

    def fail(self, reason: str) -> NoReturn:
        """Fails the check that is running, even if something catches the error."""
        self._failure = self._failure or reason
        raise AssertionError(reason)

    @contextmanager
    def check(self, counts_a_pass: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.goes_on:
                raise
            self._failure = self._failure or f"{type(error).__name__}: {error}"
        self.count(int(counts_a_pass))

    def count(self, passes: int) -> None:
        """Counts a failure if there has been one since the last count, or else these passes."""
        if self._failure:
            self.failed += 1
            self.reason, self._failure = self.reason or self._failure[:300], None
        else:
            self.passed += passes


def run(job: dict[str, Any], channel: TestsSide, fail: Callable[[str], NoReturn]) -> dict[str, Any]:
    """Returns the counts of the checks. Without partial credit, it returns only if all of them pass."""
    tally = Tally(job["partial_credit"])
    source = job["source"]
    if "unittest" in source:
        vars(import_module("unittest"))["main"] = lambda *args, **kwargs: None  # The cases are run below.
    surroundings = Surroundings(channel.ask, source, job["patched"])
    tests = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(tests)
    names.update(
        {
            "__file__": "tests.py",
            FAIL: tally.fail if tally.goes_on else fail,
            FINISH: finish,
            _CHECK: tally.check,
        }
    )
    shared = _run_prelude(job["prelude"], names)
    names[SHARED] = lambda cls: shared.get(cls.__name__, cls)
    blocks = (*job["typing_imports"], *job["solution"])
    solution = sys.modules[MODULE] = channel.ask("load", blocks, tuple(shared.items()))
    channel.before_request = surroundings.share_changes
    for name in job["needs"]:
        if module := _module_with(name, job["modules"].get(name)):
            names[name] = module
        else:
            with suppress(AttributeError):
                names[name] = getattr(solution, name)
    for name in job["shadowed"]:
        names[name] = getattr(solution, name)
    exec(compile(_counting(source) if tally.goes_on else source, "<tests>", "exec"), names)
    for name in job["names"]:
        _run_test(names[name], tally)
    tally.count(0)
    return {"passed": tally.passed, "failed": tally.failed, "reason": tally.reason}


def _counting(source: str) -> Any:
    """Makes each top-level assertion a check. A call, branch or loop counts only if it fails."""
    import ast

    tree = ast.parse(source)
    for index, node in enumerate(tree.body):
        is_action = isinstance(node, ast.If | ast.For | ast.While | ast.With | ast.Try)
        if is_action or isinstance(node, ast.Assert) or isinstance(getattr(node, "value", None), ast.Call):
            wrapper: Any = ast.parse(f"with {_CHECK}({isinstance(node, ast.Assert)}): pass").body[0]
            wrapper.body, tree.body[index] = [node], wrapper
    return tree


def _run_prelude(prelude: str, names: dict[str, Any]) -> dict[str, type]:
    """Returns the classes that it defines, up to the first that needs a name from elsewhere."""
    with suppress(Exception):
        exec(compile(prelude, "<tests>", "exec"), names)
    return {name: cls for name, cls in names.items() if type(cls) is type and cls.__module__ == "__main__"}


def finish(result: Any) -> None:
    """Runs what a test left undone, such as a coroutine or a generator, and fails if it gave False."""
    if result is False or (type(result) in (list, tuple) and any(each is False for each in result)):
        raise AssertionError("a test returned False")
    if type(result) in (CoroutineType, AsyncGeneratorType):
        import_module("asyncio").run(_finish_async(result))
    elif type(result) is GeneratorType:
        for each in result:
            is_call = type(each) is tuple and each and callable(each[0])  # As nose's generator tests yield.
            finish(each[0](*each[1:]) if is_call else each)


async def _finish_async(result: Any) -> None:
    if type(result) is CoroutineType:
        finish(await result)
    else:
        async for each in result:
            finish(each)


def _module_with(name: str, attributes: list[str] | None) -> ModuleType | None:
    """Imports a module that the tests use without importing, if it has all that they take from it."""
    with suppress(ImportError):
        if attributes and all(hasattr(import_module(name), each) for each in attributes):
            return import_module(name)
    return None


def _run_test(test: Any, tally: Tally) -> None:
    unittest = sys.modules.get("unittest")
    if isinstance(test, MirrorClass):
        raise TypeError(f"{test.__name__} takes its base class from the solution")
    if not isinstance(test, type):
        with tally.check():
            finish(test())
    elif unittest and issubclass(test, unittest.TestCase):
        _run_cases(unittest, test, tally)
    else:
        for name in dir(test):
            if name.startswith("test"):
                with tally.check():
                    _run_method(test(), name)


def _run_method(instance: Any, name: str) -> None:
    if set_up := getattr(instance, "setup_method", None):
        set_up(*[getattr(instance, name)][: set_up.__code__.co_argcount - 1])
    finish(getattr(instance, name)())


def _run_cases(unittest: Any, cls: type, tally: Tally) -> None:
    from inspect import iscoroutinefunction

    cases = unittest.defaultTestLoader.loadTestsFromTestCase(cls)
    for case in cases:
        method = getattr(case, name := case.id().rpartition(".")[2])
        if not (hasattr(case, "asyncSetUp") and iscoroutinefunction(method)):
            setattr(case, name, _finishing(method))
    result = cases.run(unittest.TestResult())
    # A solution could raise SkipTest itself.
    failures = [*result.errors, *result.failures, *result.skipped]
    by_test = {getattr(case, "test_case", case).id(): (case, why) for case, why in reversed(failures)}
    for case, why in reversed(by_test.values()):
        with tally.check():
            raise AssertionError(f"{case}: {why.strip()[-200:]}")
    tally.count(max(0, result.testsRun - len(by_test)))


def _finishing(method: Callable[[], Any]) -> Callable[[], None]:
    return wraps(method)(lambda: finish(method()))

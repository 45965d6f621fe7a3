"""Starts the sandbox's two processes, one for the tests and one for the solution, within their limits.

The tests' process reports on a descriptor that the solution's does not have: `STARTED` before any of the
solution runs, and the job's token and the counts after the last test. It reads the job only after the
fork, so neither the tests nor the token are ever in the solution's memory.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any, NoReturn

from rewardserve.models.rules.execution.inside.codec import Codec
from rewardserve.models.rules.execution.inside.confinement import STARTED, confine
from rewardserve.models.rules.execution.inside.runner import run
from rewardserve.models.rules.execution.inside.solution_side import SolutionSide
from rewardserve.models.rules.execution.inside.tests_side import TestsSide


def main(job: int, report: int, user: int | None, limits: dict[str, tuple[int, int]]) -> None:
    confine(user, limits)
    requests, replies = os.pipe(), os.pipe()
    if os.fork():
        os.close(requests[0])
        os.close(replies[1])
        _test(job, report, replies[0], requests[1])
    for descriptor in (job, report, requests[1], replies[0]):
        os.close(descriptor)
    SolutionSide(requests[0], replies[1], Codec(in_tests=False)).answer_requests()


def _test(job_descriptor: int, report: int, reading: int, writing: int) -> NoReturn:
    with open(job_descriptor, "rb") as file:
        job = json.load(file)
    write, leave = os.write, os._exit

    def fail(reason: str) -> NoReturn:
        write(report, reason[:300].encode(errors="replace"))
        leave(1)

    def fail_with(error: Any) -> NoReturn:
        with suppress(BaseException):
            fail(f"{type(error).__name__}: {error}")
        fail(type(error).__name__)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The solution could otherwise raise it in the tests.
    threading.excepthook = lambda failure: fail_with(failure.exc_value)
    _import_only_the_library()
    write(report, STARTED)
    try:
        counts = run(job, TestsSide(reading, writing, job["source"], fail), fail)
    except BaseException as error:
        fail_with(error)
    write(report, (job["token"] + json.dumps(counts)).encode())
    leave(0)


def _import_only_the_library() -> None:
    """Keeps the tests from importing a file that the solution wrote, even if they extend `sys.path`."""
    library = [folder for folder in sys.path if folder]

    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        return PathFinder.find_spec(name, path or library, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = SimpleNamespace(find_spec=find_spec)

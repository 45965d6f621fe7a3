"""Runs untrusted Python in bubblewrap: no network, and of the host's files only the interpreter's."""

import inspect
import json
import marshal
import math
import os
import secrets
import selectors
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from typing import IO, Any, cast

from rewardserve.models.core.errors import LoadError
from rewardserve.models.rules.base import Verdict, credited
from rewardserve.models.rules.execution import inside
from rewardserve.models.rules.execution.inside.confinement import STARTED
from rewardserve.models.rules.execution.interpreter import Interpreter
from rewardserve.models.rules.execution.suite import Suite, read_suite

_START_SECONDS = 20
_OPEN_FILES = 64
_SCRATCH_BYTES = 16 << 20
_NOBODY = "65534"
_FORK = "import os\nif not os.fork(): os._exit(0)\nx = 1"
_REPORT_BYTES = 1 << 16
_HARNESS = (
    *("confinement", "values", "mirrors", "codec", "channel"),
    *("solution_side", "tests_side", "surroundings", "runner", "harness"),
)
"""The modules that run unit tests, each after those that it imports."""
_PROGRAM = ("confinement", "program")
_BOOTSTRAP = f"""
import marshal, sys
program, arguments = marshal.loads(sys.stdin.buffer.read())
package = sys.modules["rewardserve"] = sys.modules[{inside.__name__!r}] = type(sys)("inside")
for name, code in marshal.loads(program):
    module = sys.modules[name] = type(sys)(name)
    setattr(package, name.rpartition(".")[2], module)
    exec(code, vars(module))
module.main(*arguments)
"""


class SandboxError(Exception):
    """The sandbox failed, which says nothing of the code that it was given."""


@dataclass(frozen=True)
class SandboxLimits:
    """What one run may use. Memory is each process's address space, and threads count as processes."""

    seconds: float
    memory_bytes: int
    processes: int
    output_bytes: int


@dataclass(frozen=True)
class Run:
    """How a program in the sandbox ended, and what it wrote."""

    status: int | None
    printed: bytes = b""
    errors: bytes = b""
    reported: bytes = b""
    stopped: Verdict | None = None
    """The verdict on a program that reached a limit, and so has no status."""


class Sandbox:
    """Runs a solution, with its tests or on one input, in a new bubblewrap container each time."""

    def __init__(self, limits: SandboxLimits, interpreter: str | None = None) -> None:
        """Raises LoadError unless it has been seen to work."""
        if (bwrap := shutil.which("bwrap")) is None:
            raise LoadError("the code rule needs a sandbox: install bubblewrap 0.8 or later (Linux only)")
        self._limits = limits
        self._as_root = os.geteuid() == 0
        self.interpreter = Interpreter(interpreter)
        self._harness = self.interpreter.compiled(_sources(_HARNESS))
        self._program = self.interpreter.compiled(_sources(_PROGRAM))
        try:
            self._command = [bwrap, *_isolation(self._as_root), *self.interpreter.arguments(), _BOOTSTRAP]
            self._try_out()
        except (SandboxError, OSError) as error:
            raise LoadError(
                f"the code rule has no working sandbox (bubblewrap 0.8 or later): {error}"
            ) from None

    def run(
        self,
        solution: Sequence[str],
        suite: Suite,
        seconds: float | None = None,
        partial_credit: bool = False,
    ) -> Verdict:
        """Runs the tests on the solution's blocks. Raises SandboxError."""
        limits = replace(self._limits, seconds=seconds or self._limits.seconds)
        return self._test(solution, suite, limits, partial_credit)

    def run_program(self, task: dict[str, Any], standard_input: str) -> Run:
        """Runs a task of `inside/program.py`. Raises SandboxError."""
        return self._run(self._program, task, self._limits, standard_input.encode(errors="replace"))

    def _try_out(self) -> None:
        patient, suite = replace(self._limits, seconds=_START_SECONDS), read_suite("assert x == 1")
        verdict = self._test(["import decimal, unittest\nx = 1"], suite, patient)
        if verdict.outcome != "passed":
            raise SandboxError(f"a correct program did not pass within its limits: {verdict.reason}")
        if self._test([_FORK], suite, replace(patient, processes=1)).outcome == "passed":
            raise SandboxError("this system does not enforce the limit on processes")

    def _test(
        self, solution: Sequence[str], suite: Suite, limits: SandboxLimits, partial_credit: bool = False
    ) -> Verdict:
        token = secrets.token_hex(16)
        job = {**asdict(suite), "solution": solution, "token": token, "partial_credit": partial_credit}
        run = self._run(self._harness, job, limits)
        if run.stopped:
            return run.stopped
        if run.status or not run.reported.startswith(token.encode()):
            reason = _text(run.reported[:300]) or f"ended with status {run.status} before the tests did"
            return Verdict("wrong", reason=reason)
        if not partial_credit:
            return Verdict("passed")
        counts = json.loads(run.reported[len(token) :])
        passed = counts["passed"] if counts["failed"] else max(1, counts["passed"])
        total, reason = passed + counts["failed"], _text((counts["reason"] or "").encode(errors="replace"))
        return credited(passed / total, None, reason or None, {"tests_passed": passed, "tests_total": total})

    def _run(self, program: bytes, job: dict[str, Any], limits: SandboxLimits, *inputs: bytes) -> Run:
        reading, writing = os.pipe()
        with open(reading, "rb", 0) as report:
            with open(writing, "wb", 0), ExitStack() as files:
                contents = (json.dumps(job).encode(), *inputs)
                first, *others = (files.enter_context(_read_only(each)).fileno() for each in contents)
                arguments = (first, writing, self._user(), self._rlimits(limits), *others)
                process = subprocess.Popen(
                    self._command,
                    stdin=files.enter_context(_read_only(marshal.dumps((program, arguments), 4))),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[first, writing, *others],
                    env={},
                )
            with process:
                try:
                    return _watch(process, report, limits)
                finally:
                    process.kill()  # All within the sandbox goes with it.

    def _user(self) -> int | None:
        """Picks a new user, as the limit on processes exempts root and counts all of a user's runs."""
        return (1 << 30) + secrets.randbelow(1 << 29) if self._as_root else None

    def _rlimits(self, limits: SandboxLimits) -> dict[str, tuple[int, int]]:
        """Returns each resource's soft and hard limit."""
        fixed = {
            "RLIMIT_AS": limits.memory_bytes,
            "RLIMIT_CPU": math.ceil(limits.seconds) * limits.processes + _START_SECONDS,
            "RLIMIT_FSIZE": _SCRATCH_BYTES,
            "RLIMIT_NOFILE": _OPEN_FILES,
            "RLIMIT_CORE": 0,
        }
        # The tests' process counts as well, and so does bubblewrap's own first one in a user namespace.
        processes = limits.processes + (1 if self._as_root else 2)
        # With threads, the channel adds a partner for each and a listener in each process.
        with_channel = processes + limits.processes + 1
        return {name: (limit, limit) for name, limit in fixed.items()} | {
            "RLIMIT_NPROC": (processes, with_channel)
        }


def _sources(modules: Sequence[str]) -> list[tuple[str, str]]:
    names = [f"{inside.__name__}.{name}" for name in modules]
    return [(name, inspect.getsource(import_module(name))) for name in names]


def _read_only(content: bytes) -> IO[bytes]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        return open(f"/proc/self/fd/{file.fileno()}", "rb")


def _watch(process: "subprocess.Popen[bytes]", report: IO[bytes], limits: SandboxLimits) -> Run:
    """Waits for the end. The clock starts with the solution, so a slow start does not count."""
    printed, errors, reported = bytearray(), bytearray(), bytearray()
    started, deadline = False, time.monotonic() + _START_SECONDS
    with selectors.DefaultSelector() as selector:
        for stream, kept in ((process.stdout, printed), (process.stderr, errors), (report, reported)):
            selector.register(cast(IO[bytes], stream), selectors.EVENT_READ, kept)
        while selector.get_map():
            if not (ready := selector.select(deadline - time.monotonic())):
                if not started:
                    raise SandboxError(f"it did not start in {_START_SECONDS} s")
                return Run(
                    None, stopped=Verdict("timeout", reason=f"still running after {limits.seconds:g} s")
                )
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
            if not started and reported.startswith(STARTED):
                started, deadline = True, time.monotonic() + limits.seconds
            written = max(len(printed) + len(errors), len(reported) - _REPORT_BYTES)
            if started and written > limits.output_bytes:
                reason = f"wrote more than {limits.output_bytes} bytes of output"
                return Run(None, stopped=Verdict("wrong", reason=reason))
    status = process.wait()
    if not started or status < 0:  # A signal that ends the code itself comes as a positive status.
        raise SandboxError(f"it ended with status {status}: {_text((printed + errors)[-300:])}")
    return Run(status, bytes(printed), bytes(errors), bytes(reported.removeprefix(STARTED)))


def _text(written: bytes | bytearray) -> str:
    return written.decode(errors="replace").strip()


def _isolation(as_root: bool) -> list[str]:
    arguments = "--die-with-parent --new-session --hostname sandbox --cap-drop ALL"
    arguments += " --unshare-net --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try"
    if as_root:  # The harness spends these on becoming an ordinary user, and so loses them.
        arguments += " --cap-add CAP_SETUID --cap-add CAP_SETGID"
    else:
        arguments += f" --unshare-user --disable-userns --uid {_NOBODY} --gid {_NOBODY}"
    arguments += f" --perms 1777 --size {_SCRATCH_BYTES} --tmpfs /tmp --chdir /tmp"
    arguments += " --dir /dev --symlink /tmp /dev/shm"
    for device in ("/dev/null", "/dev/zero", "/dev/urandom"):
        arguments += f" --dev-bind {device} {device}"
    return arguments.split()

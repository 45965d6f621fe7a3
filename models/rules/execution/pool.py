"""Runs a rule in worker processes, which are killed when they overrun. A thread could not be."""

import asyncio
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import IO, Any, cast

from rewardserve.models.core.cores import usable_cores
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault
from rewardserve.models.rules.base import Case, Rule, Verdict
from rewardserve.models.rules.execution import worker

_START_SECONDS = 300
_MAX_SECONDS = 2_000_000
"""About the longest that a selector can wait."""
_MAX_DEFAULT_WORKERS = 8
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {worker.__name__} import main; main()"


def encode(case: Case) -> bytes:
    try:
        return json.dumps(vars(case)).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ItemError("invalid_pair", f"a rule can be given only JSON values: {error}") from None


def batch_of(cases: Iterable[bytes]) -> bytes:
    """Joins encoded cases for one worker to check together. A case by itself is a batch already."""
    return b"\t".join(cases)


class Pool:
    """A rule's worker processes. One starts at once, and others as they are needed.

    Each worker belongs to the thread that started it, as Linux ends it when that thread ends.
    """

    def __init__(self, rule: Rule, pools: int = 1) -> None:
        """Takes one of `pools` equal shares of the workers, as too many would make right answers time out."""
        self._rule = rule
        self._size = max(1, (rule.workers or min(_MAX_DEFAULT_WORKERS, usable_cores())) // pools)
        self._threads = ThreadPoolExecutor(self._size, thread_name_prefix="rule")
        self._workers: dict[int, _Worker] = {}
        self._lock = threading.Lock()
        self._closed = False
        self.identity: dict[str, Any] = {}
        """The versions that decide scores besides the settings. Every worker must report the same."""
        try:
            self._threads.submit(self._own_worker).result()
        except BaseException as error:
            self.close()
            if isinstance(error, ModelFault):
                raise LoadError(error.message) from None
            raise

    async def check(self, batches: Sequence[bytes]) -> list[list[Verdict] | ItemError]:
        """Checks each batch. A call queues one for each worker, so a huge call holds up no small one."""
        loop, waiting = asyncio.get_running_loop(), enumerate(batches)
        results: dict[int, list[Verdict] | ItemError] = {}

        async def check_in_turn() -> None:
            for index, batch in waiting:
                if self._closed:
                    results[index] = _closed()
                else:
                    results[index] = await loop.run_in_executor(self._threads, self._check, batch)

        await asyncio.gather(*(check_in_turn() for _ in range(min(self._size, len(batches)))))
        return [results[index] for index in range(len(batches))]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for each in self._workers.values():
                each.kill()
        self._threads.shutdown()
        while self._workers:
            self._workers.popitem()[1].close()

    def _check(self, batch: bytes) -> list[Verdict] | ItemError:
        try:
            return self._own_worker().check(batch)
        except ItemError as error:
            return error

    def _own_worker(self) -> "_Worker":
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise _closed()
            if current := self._workers.get(thread):
                if current.usable:
                    return current
                current.close()
            fresh = self._workers[thread] = _Worker(self._rule)
        identity = fresh.start()
        self.identity = self.identity or identity
        if identity != self.identity:
            fresh.kill()
            raise _fault(f"the {self._rule.name} rule's code has changed since it was loaded; start again")
        return fresh


class _Worker:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._unread = b""
        self._killed = False
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *_import_path()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONHASHSEED": "0"},
                start_new_session=True,  # Ctrl-C passes it by, and what it starts is killed with it.
            )
        except OSError as error:
            raise _fault(f"no worker could be started for the {rule.name} rule: {error}") from None
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    @property
    def usable(self) -> bool:
        return not self._killed and self._process.poll() is None

    def start(self) -> dict[str, Any]:
        self._send(json.dumps([self._rule.name, asdict(self._rule)]).encode())
        try:
            identity = self._receive(_START_SECONDS)
        except ItemError:
            self.kill()
            raise
        if identity is None:
            raise _fault(f"the {self._rule.name} rule did not start in {_START_SECONDS} s")
        return identity

    def check(self, batch: bytes) -> list[Verdict]:
        rule = self._rule
        self._send(batch)
        if (allowed := self._receive(rule.timeout)) is None:
            raise ItemError("invalid_reference", f"the reference could not be read in {rule.timeout:g} s")
        seconds = min(allowed["seconds"], _MAX_SECONDS)
        if reply := self._receive(seconds + (worker.GRACE_SECONDS if rule.keeps_time else 0)):
            return [Verdict(**verdict) for verdict in reply["verdicts"]]
        if rule.keeps_time:
            raise _fault(f"the {rule.name} rule's worker stopped answering")
        return [Verdict("timeout", reason=f"not decided in {seconds:g} s")] * (1 + batch.count(b"\t"))

    def kill(self) -> None:
        self._killed = True
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a dead group.
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._replies.close()
        with suppress(BrokenPipeError):
            self._requests.close()

    def _send(self, line: bytes) -> None:
        with suppress(BrokenPipeError):  # Receiving then says how it ended.
            self._requests.write(line + b"\n")
            self._requests.flush()

    def _receive(self, seconds: float) -> dict[str, Any] | None:
        """Returns the next reply, or None if the time ran out and the worker was killed for it."""
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            while b"\n" not in self._unread:
                if not selector.select(deadline - time.monotonic()):
                    self.kill()
                    return None
                if not (chunk := os.read(self._replies.fileno(), 1 << 16)):
                    raise _fault(f"the {self._rule.name} rule's worker ended with status {self._status()}")
                self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        reply: dict[str, Any] = json.loads(line)
        if "refusal" in reply:
            raise ItemError(*reply["refusal"])
        if "fault" in reply:
            raise _fault(reply["fault"])
        return reply

    def _status(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        return self._process.wait()


def _import_path() -> list[str]:
    """Puts the working folder last, so that a rule is found there but a stray file shadows no library."""
    folder = os.getcwd()
    return [*(entry for entry in sys.path if os.path.realpath(entry) != folder), folder]


def _fault(message: str) -> ModelFault:
    return ModelFault("rule_failed", message)


def _closed() -> ModelFault:
    return _fault("the model was closed before this item was checked")

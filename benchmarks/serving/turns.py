"""Has the systems take turns, round by round, since a shared machine's speed drifts over minutes."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx

from benchmarks.serving.cases import Case
from benchmarks.serving.measure import measure
from benchmarks.serving.process import BenchmarkError, ServerProcess, free_port
from benchmarks.serving.results import Results, SystemResults
from benchmarks.serving.systems import System


class _Contestant:
    """A running system, whose processes are suspended outside its turns."""

    def __init__(self, name: str, system: System, out: Path, stack: ExitStack) -> None:
        self.name, self._system = name, system
        self.found = SystemResults()
        port = free_port()
        self._server = ServerProcess(system.command(port), system.environment(), out / f"{name}.log")
        stack.callback(self._server.stop)
        limits = httpx.Limits(max_connections=None, keepalive_expiry=0.5)
        self._http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, limits=limits, trust_env=False)
        )

    def start(self, warm_up: Case) -> None:
        with self._turn():
            self.found.start_seconds = self._server.wait_until_ready(self._http, self._system.ready_path)
            self.found.description = self._system.describe(self._http)
            self._say(f"ready after {self.found.start_seconds:.0f} s")
            measure(self._system, self._http, warm_up)

    def play(self, case: Case, round_number: int) -> None:
        if self.found.failure:
            return
        with self._turn():
            measured = measure(self._system, self._http, replace(case, rounds=[case.rounds[round_number]]))
            if round_number:
                self.found.measurements[-1].seconds.extend(measured.seconds)
                self.found.measurements[-1].latencies.extend(measured.latencies)
            else:
                self.found.measurements.append(measured)
            self.found.peak_bytes = self._server.peak_bytes
            self._say(f"{case.workload}, {case.traffic}: {measured.tokens_per_second:,.0f} tokens/s")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._server.resume()
        try:
            yield
        except (BenchmarkError, httpx.HTTPError) as error:
            self.found.failure = str(error) or type(error).__name__
            self._say(f"FAILED: {self.found.failure}")
        self._server.suspend()

    def _say(self, line: str) -> None:
        print(f"{self.name}: {line}", file=sys.stderr, flush=True)


def run_in_turns(
    systems: Mapping[str, System],
    warm_up: Case,
    workloads: Sequence[Mapping[str, Sequence[Case]]],
    results: Results,
    out: Path,
) -> None:
    """Each workload gives every system's cases. One that fails is recorded as such, and the others go on."""
    with ExitStack() as stack:
        contestants = []
        for name, system in systems.items():
            if any(workload[name] for workload in workloads):
                contestants.append(contestant := _Contestant(name, system, out, stack))
                results.systems[name] = contestant.found
                contestant.start(warm_up)
        for workload in workloads:
            turns = [
                [(each, case, number) for case in workload[each.name] for number in range(len(case.rounds))]
                for each in contestants
            ]
            for contestant, case, number in filter(None, itertools.chain(*itertools.zip_longest(*turns))):
                contestant.play(case, number)
                results.save(out / "results.json")

"""Mixed sizes, bad input, disconnects and replica kills on loopback: python -m benchmarks.soak [--minutes 30]

Every text is new, and every score is checked against plain transformers. It exits with 1 for a wrong or
lost score, or if memory grew by 5% after the warm-up.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.rig import MIB, Rig, parser_for, resident_mib, save, serving, small_model
from benchmarks.serving.workloads import WORDS
from rewardserve.clients import APIError, AsyncRewardClient

Pair = tuple[str, str]

CALLERS = 8
TOLERANCE = 1e-3
"""Scores have a standard deviation of about 1."""
MOST_GROWTH = 0.05
WARM_UP_SHARE = 0.2
KILLS = 8
LEAST_SECONDS_BETWEEN_KILLS = 60
PATIENCE_SECONDS = 300
MUST_NOT_GROW = ("total", "replica", "proxy", "collector")
SERVER_FLAGS = (
    "--replicas 2 --device cpu --dtype float32 --max-length 1024 --prefix-cache-mb 16 "
    "--max-queued-tokens 16384 --max-body-mb 4"
)
BAD_BODIES = {
    b'{"prompt": "cut off': 400,
    b"\xff\xfe\x00": 400,
    b"[" * 1000: 413,
    b" " * (4 * MIB + 1): 413,
    json.dumps({"pairs": [0] * 16_385}).encode(): 413,
    rb'{"prompt": "\ud800", "response": ""}': 422,
    b'{"prompt": "a", "response": "b", "unknown": 1}': 422,
    b'{"prompt": "a", "response": "b", "model": "unknown"}': 404,
    json.dumps({"prompt": "a", "response": "word " * 20_000}).encode(): 422,
}


class Reference:
    """Plain transformers, one pair at a time. It keeps up with the server only for a small model."""

    def __init__(self, folder: Path) -> None:
        torch.set_num_threads(1)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
        self._thread = ThreadPoolExecutor(1)

    def text(self, pair: Pair) -> str:
        turns = [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        return str(self._tokenizer.apply_chat_template(turns, tokenize=False))

    async def score(self, pair: Pair) -> float:
        def plain() -> float:
            inputs = self._tokenizer(self.text(pair), add_special_tokens=False, return_tensors="pt")
            return float(self._model(**inputs).logits)

        return await asyncio.wrap_future(self._thread.submit(plain))


class Traffic:
    """Each public method is one thing that a caller does. It raises if the outcome is not the right one."""

    def __init__(self, client: AsyncRewardClient, http: httpx.AsyncClient, reference: Reference) -> None:
        self._client, self._http, self._reference = client, http, reference
        self._chance = random.Random(0)
        self._started = time.monotonic()
        self.counts = Counter({"scores checked": 0, "wrong scores": 0, "failed calls": 0})
        self.failures: list[str] = []
        self.largest_error = 0.0

    async def call_until(self, end: float) -> None:
        weights = {
            self.one_pair: 40,
            self.groups: 15,
            self.ranking: 10,
            self.trainer: 10,
            self.bad_items: 5,
            self.bad_body: 8,
            self.disconnect: 8,
            self.deadline: 3,
            self.in_pieces: 1,
        }
        while time.monotonic() < end:
            (action,) = self._chance.choices(list(weights), list(weights.values()))
            try:
                await asyncio.wait_for(action(), PATIENCE_SECONDS)
                self.counts[action.__name__] += 1
            except Exception as error:
                self.counts["failed calls"] += 1
                self.failures = [*self.failures[:49], f"{action.__name__}: {error!r:.300}"]

    async def one_pair(self) -> None:
        pairs = self._pairs(1, longest=900)
        await self._check(pairs, (await self._client.score(pairs)).scores)

    async def groups(self) -> None:
        pairs, step = self._pairs(self._chance.choice([8, 16, 64])), int(time.monotonic() - self._started)
        await self._check(pairs, (await self._client.score(pairs, run="soak", step=step)).scores)

    async def ranking(self) -> None:
        pairs = self._pairs(8)
        results = (await self._client.rerank(pairs[0][0], [response for _, response in pairs])).results
        await self._check(pairs, [each.score for each in sorted(results, key=lambda each: each.index)])

    async def trainer(self) -> None:
        pairs = self._pairs(1)
        reply = await self._post("/get_reward", json={"query": [self._reference.text(pairs[0])]})
        await self._check(pairs, reply.raise_for_status().json()["rewards"])

    async def in_pieces(self) -> None:
        """Not through the client, which would divide it first."""
        pairs = self._pairs(600)
        reply = await self._post("/score", json={"pairs": pairs})
        await self._check(pairs, reply.raise_for_status().json()["scores"])

    async def bad_items(self) -> None:
        pairs, bad = self._pairs(4), [("too long", "word " * 2000), {"prompt": "no response"}]
        mixed: list[Any] = [bad[0], *pairs, bad[1]]
        first, *scores, last = (await self._client.score(mixed, on_error=None)).scores
        expect("the scores of bad items", (first, last), (None, None))
        await self._check(pairs, scores)
        try:
            await self._client.score(mixed)
        except APIError as error:
            return expect("the bad items", [item.index for item in error.items], [0, 5])
        raise AssertionError("bad items were scored")

    async def bad_body(self) -> None:
        content, status = self._chance.choice(list(BAD_BODIES.items()))
        expect(
            f"the status for {content[:30]!r}",
            (await self._post("/score", content=content)).status_code,
            status,
        )

    async def disconnect(self) -> None:
        call = self._http.post("/score", json={"pairs": self._pairs(self._chance.choice([8, 300]))})
        with suppress(asyncio.TimeoutError, httpx.TransportError):
            await asyncio.wait_for(call, self._chance.uniform(0, 0.1))

    async def deadline(self) -> None:
        pairs = self._pairs(64)
        reply = await self._post("/score", json={"pairs": pairs}, headers={"x-timeout-seconds": "0.02"})
        if reply.status_code != 504:
            await self._check(pairs, reply.raise_for_status().json()["scores"])

    def _pairs(self, count: int, longest: int = 200) -> list[Pair]:
        def text(most: int) -> str:
            words = self._chance.choices(WORDS.split(), k=round(most ** self._chance.random()))
            return " ".join([*words, str(self._chance.randrange(10**6))])

        prompts = [text(60) for _ in range(0, count, 8)]
        return [(prompts[at // 8], text(longest)) for at in range(count)]

    async def _post(self, path: str, **request: Any) -> httpx.Response:
        """Tries again after a 503 or a replica's death. A 500 of the server's own is a failure."""
        while True:
            with suppress(httpx.TransportError):
                reply = await self._http.post(path, **request)
                from_proxy = reply.status_code >= 500 and "server-timing" not in reply.headers
                if reply.status_code != 503 and not from_proxy:
                    return reply
                self.counts[f"retries after {reply.status_code}"] += 1
            await asyncio.sleep(0.5)

    async def _check(self, pairs: Sequence[Pair], scores: Sequence[float | None]) -> None:
        for pair, score in zip(pairs, scores, strict=True):
            expect("a score's type", type(score), float)
            error = abs((score or 0.0) - await self._reference.score(pair))
            self.counts["scores checked"] += 1
            self.counts["wrong scores"] += not error <= TOLERANCE
            self.largest_error = max(self.largest_error, error)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: {found!r}, not {wanted!r}")


class Memory:
    """Follows only processes that are there from the start and are never killed, so no kill hides a leak."""

    def __init__(self, rig: Rig, spared: psutil.Process) -> None:
        everyone = rig.processes().items()
        self._roles = {process: role for process, role in everyone if role != "replica" or process == spared}
        self._samples: list[tuple[float, dict[psutil.Process, float]]] = []

    def sample(self, share_done: float) -> None:
        self._samples.append((share_done, {process: resident_mib(process) for process in self._roles}))

    def by_role(self) -> list[tuple[float, Counter[str]]]:
        alive = [process for process, size in self._samples[-1][1].items() if size]
        series = []
        for share_done, sizes in self._samples:
            totals = Counter[str]()
            for process in alive:
                totals.update({self._roles[process]: round(sizes[process]), "total": round(sizes[process])})
            series.append((share_done, totals))
        return series

    def growth(self) -> dict[str, float]:
        """From the median of the first tenth of the samples after the warm-up to that of the last tenth."""
        warm = [totals for share_done, totals in self.by_role() if WARM_UP_SHARE <= share_done <= 1]
        window = max(1, len(warm) // 10)
        return {
            role: statistics.median(each[role] for each in warm[-window:])
            / statistics.median(each[role] for each in warm[:window])
            - 1
            for role in (warm[-1] if warm else ())
        }


async def kill_replicas(rig: Rig, spared: psutil.Process, seconds: float, counts: Counter[str]) -> None:
    kills = max(1, min(KILLS, int(seconds / LEAST_SECONDS_BETWEEN_KILLS) - 1))
    for _ in range(kills):
        await asyncio.sleep(seconds / (kills + 1))
        for victim in rig.processes("replica").keys() - {spared}:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
                counts["replicas killed"] += 1


def broken_promises(counts: Counter[str], growth: dict[str, float]) -> list[str]:
    broken = [f"{counts[name]} {name}" for name in ("wrong scores", "failed calls") if counts[name]]
    broken += [f"no {name}" for name in ("scores checked", "replicas killed") if not counts[name]]
    for role in MUST_NOT_GROW:
        if role not in growth:
            broken.append(f"the {role} did not last the run")
        elif growth[role] >= MOST_GROWTH:
            broken.append(f"{role} memory grew by {growth[role]:.1%}")
    return broken


async def soak(rig: Rig, reference: Reference, seconds: float, output: Path) -> list[str]:
    async with (
        rig.client() as http,
        AsyncRewardClient(rig.url, timeout=PATIENCE_SECONDS, http_client=rig.client()) as client,
    ):
        while (await client.models()).replicas != 2:
            await asyncio.sleep(0.5)
        spared, traffic = next(iter(rig.processes("replica"))), Traffic(client, http, reference)
        memory, started = Memory(rig, spared), time.monotonic()
        callers = [traffic.call_until(started + seconds) for _ in range(CALLERS)]
        work = asyncio.gather(kill_replicas(rig, spared, seconds, traffic.counts), *callers)
        while not work.done():
            await asyncio.wait([work], timeout=max(2, seconds / 360))
            memory.sample(share_done := (time.monotonic() - started) / seconds)
            results = {
                "finished": work.done(),
                "minutes": round(share_done * seconds / 60, 2),
                "counts": dict(traffic.counts),
                "largest_error": traffic.largest_error,
                "failures": traffic.failures,
                "memory_growth": {role: round(share, 4) for role, share in memory.growth().items()},
            }
            series = [{"seconds": round(share * seconds), **totals} for share, totals in memory.by_role()]
            save({**results, "resident_mib": series}, output)
        await work
    print(json.dumps(results, indent=1))
    return broken_promises(traffic.counts, memory.growth())


def main() -> None:
    parser = parser_for(__doc__, "soak.json")
    parser.add_argument("--minutes", type=float, default=30, help="the first fifth is the warm-up")
    arguments = parser.parse_args()
    with small_model(64) as model, serving(model, [*SERVER_FLAGS.split(), *arguments.server_flags]) as rig:
        broken = asyncio.run(soak(rig, Reference(model), arguments.minutes * 60, arguments.output))
    print("; ".join(broken) or "No score was wrong or lost, and memory held.")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()

"""The client in a training run: its own cost for each pair, and whether a server's death loses a score.

python -m benchmarks.rl_client [--smoke] [--only overhead|restart]
"""

import argparse
import asyncio
import functools
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx

from benchmarks.serving.process import BenchmarkError, ServerProcess, free_port
from rewardserve.clients import AsyncRewardClient, RewardClient

Pair = tuple[str, str]

PROCESSES = 8
GROUP = 8
PEER_BATCH = 256
ROUNDS = 5
TOLERANCE = 1e-4
MOST_MICROSECONDS = 50
SAMPLED = 50

_spawning = multiprocessing.get_context("spawn")
_scored: Any = None
"""In a worker, the count of pairs that all workers have scored."""


def short_pairs(count: int) -> list[Pair]:
    numbers = random.Random(0)
    return [(f"What is {n // GROUP} + 17?", f"It is {numbers.randrange(10**5)}.") for n in range(count)]


class _Canned(BaseHTTPRequestHandler):
    """Replies in the real shapes, with no model behind it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._reply({"default": "m", "models": []})

    def do_POST(self) -> None:
        count = self.rfile.read(int(self.headers["content-length"])).count(b'"response"')
        usage = {"tokens": 30 * count, "computed_tokens": 20 * count}
        scores = [random.gauss(0, 1) for _ in range(count)]
        details = [{"tokens": 30, "truncated_tokens": 0, "warnings": []}] * count
        self._reply({"model": "m", "fingerprint": "f", "usage": usage, "scores": scores, "details": details})

    def _reply(self, body: object) -> None:
        content = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def _serve_canned(port_out: Connection) -> None:
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Canned)
    port_out.send(server.server_port)
    server.serve_forever()


@contextmanager
def canned_server() -> Iterator[str]:
    port_in, port_out = _spawning.Pipe()
    process = _spawning.Process(target=_serve_canned, args=(port_out,), daemon=True)
    process.start()
    port_out.close()
    try:
        yield f"http://127.0.0.1:{port_in.recv()}"
    finally:
        process.kill()
        process.join()


def bare_scores(url: str, pairs: Sequence[Pair], batch: int = PEER_BATCH) -> list[float]:
    """The peer: no groups, retries or checks, and no details kept."""
    scores = []
    with httpx.Client(timeout=60) as http:
        for start in range(0, len(pairs), batch):
            body = {"pairs": [{"prompt": p, "response": r} for p, r in pairs[start : start + batch]]}
            scores += http.post(f"{url}/score", json=body).raise_for_status().json()["scores"]
    return scores


def one_call(url: str, pairs: Sequence[Pair]) -> Sequence[float | None]:
    with RewardClient(url) as client:
        return client.score(pairs).scores


async def one_async_call(url: str, pairs: Sequence[Pair]) -> Sequence[float | None]:
    async with AsyncRewardClient(url) as client:
        return (await client.score(pairs)).scores


async def single_calls(url: str, pairs: Sequence[Pair]) -> Sequence[float | None]:
    scores = []
    async with AsyncRewardClient(url) as client:
        for start in range(0, len(pairs), PEER_BATCH):
            calls = [client.score([pair]) for pair in pairs[start : start + PEER_BATCH]]
            scores += [reply.scores[0] for reply in await asyncio.gather(*calls)]
    return scores


def overhead(pairs: Sequence[Pair]) -> bool:
    """The server has a process of its own, so all of this one's processor time is the client's."""
    few = pairs[: len(pairs) // 5]
    ways: dict[str, Callable[[str], Sequence[float | None]]] = {
        f"bare httpx and json, {PEER_BATCH} a request": lambda url: bare_scores(url, pairs),
        "RewardClient, one call": lambda url: one_call(url, pairs),
        "AsyncRewardClient, one call": lambda url: asyncio.run(one_async_call(url, pairs)),
        "bare httpx and json, 1 a request": lambda url: bare_scores(url, pairs[:500], 1),
        f"AsyncRewardClient, {PEER_BATCH} single calls at once": lambda url: asyncio.run(
            single_calls(url, few)
        ),
    }
    costs: dict[str, list[float]] = {name: [] for name in ways}
    with canned_server() as url:
        for _ in range(ROUNDS):
            for name, way in ways.items():
                started = time.process_time()
                count = len(way(url))
                costs[name].append((time.process_time() - started) / count * 1e6)
    medians = [statistics.median(each) for each in costs.values()]
    print(f"Microseconds of processor time a pair (median of {ROUNDS}), and the ratio to the first row:")
    for name, cost in zip(costs, medians, strict=True):
        print(f"  {name:<48}{cost:8.1f}{cost / medians[0]:8.1f}x")
    return max(medians[1:3]) < MOST_MICROSECONDS


def save_tiny_model(folder: Path) -> None:
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForSequenceClassification

    from benchmarks.serving.checkpoints import SMOLLM2

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    config = LlamaConfig(num_labels=1, initializer_range=0.1, **sizes, **text)
    LlamaForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _share_count(count: Any) -> None:
    global _scored
    _scored = count


def _work(client: RewardClient, pairs: Sequence[Pair]) -> Sequence[float | None]:
    counted = 0

    def count(done: int, total: int) -> None:
        nonlocal counted
        with _scored.get_lock():
            _scored.value += done - counted
        counted = done

    return client.score(pairs, progress=count).scores


def from_processes(
    client: RewardClient, pairs: Sequence[Pair], disturb: Callable[[], None] | None = None
) -> list[Any]:
    """Each process gets a pickled copy of the client, and makes one call."""
    share = -(-len(pairs) // (PROCESSES * GROUP)) * GROUP
    shares = [pairs[start : start + share] for start in range(0, len(pairs), share)]
    count, started = _spawning.Value("q", 0), time.perf_counter()
    with _spawning.Pool(PROCESSES, _share_count, (count,)) as pool:
        work = pool.map_async(functools.partial(_work, client), shares, chunksize=1)
        if disturb:
            while count.value < len(pairs) // 3 and not work.ready():
                time.sleep(0.005)
            disturb()
            time.sleep(1)  # For replies that were already on their way.
            if count.value == len(pairs):
                raise BenchmarkError("the work was done before the server died: use more pairs")
            print(f"  killed with {count.value:,} scored", flush=True)
        scores = [score for each in work.get() for score in each]
    seconds = time.perf_counter() - started
    print(
        f"  {'disturbed' if disturb else 'undisturbed'}: {len(scores):,} scores in {seconds:.0f} s",
        flush=True,
    )
    return scores


def restart(pairs: Sequence[Pair], folder: Path) -> bool:
    print(f"{len(pairs):,} pairs from {PROCESSES} processes (the server's logs are in {folder}):", flush=True)
    port, servers = free_port(), []
    url = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory())
        save_tiny_model(Path(model))
        command = [sys.executable, "-m", "rewardserve.serve", "serve", model, "--port", str(port)]

        def start() -> None:
            log = folder / f"server{len(servers)}.log"
            servers.append(ServerProcess([*command, "--device", "cpu", "--dtype", "float32"], {}, log))
            stack.callback(servers[-1].stop)

        def kill_and_start() -> None:
            servers[-1].kill()
            start()

        start()
        servers[0].wait_until_ready(stack.enter_context(httpx.Client(base_url=url)), "/ready")
        client = stack.enter_context(RewardClient(url, timeout=900))
        client.wait_until_ready()
        calm = from_processes(client, pairs)
        disturbed = from_processes(client, pairs, kill_and_start)
        # Both runs could be out of order in the same way, so some pairs are also scored without the client.
        sample = random.Random(0).sample(range(len(pairs)), SAMPLED)
        alone = bare_scores(url, [pairs[index] for index in sample], 1)
    between_runs = max(abs(a - b) for a, b in zip(calm, disturbed, strict=True))
    from_alone = max(abs(disturbed[index] - score) for index, score in zip(sample, alone, strict=True))
    print(f"  largest difference between the runs: {between_runs:.1e}")
    print(f"  largest from {SAMPLED} pairs sent alone by bare httpx: {from_alone:.1e}")
    print(f"  standard deviation of the scores: {statistics.pstdev(calm):.2f}")
    return len(disturbed) == len(pairs) and max(between_runs, from_alone) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="8,000 pairs in place of 100,000")
    parser.add_argument("--only", choices=["overhead", "restart"])
    arguments = parser.parse_args()
    pairs = short_pairs(8000 if arguments.smoke else 100_000)
    passed = True
    if arguments.only != "restart":
        passed &= overhead(pairs)
    if arguments.only != "overhead":
        passed &= restart(pairs, Path(tempfile.mkdtemp(prefix="rl-client-")))
    print("PASSED" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Measures how long a model takes to sleep and to wake, beside loading it anew, and the memory that stays.

    python -m benchmarks.sleep                          # SmolLM2 on the CPU, where the weights go to a file
    python -m benchmarks.sleep --model llama-3.1-8b     # on a GPU: the targets are 2 s and 1 GiB
    python -m benchmarks.sleep --model qwen3-0.6b --gpu-memory-mb 4096

Memory on a GPU is that of the whole device, CUDA's context included, so nothing else should be using it.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.arguments import positive
from benchmarks.serving.checkpoints import prepare
from benchmarks.tables import table, verdict
from rewardserve.models import load
from rewardserve.models.core.cache_folder import cache_folder

WAKE_SECONDS = 2.0
ASLEEP_GIB = 1.0


def used_gib(device: str) -> float:
    if device == "cpu":
        return psutil.Process().memory_info().rss / 2**30
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="smollm2", choices=("smollm2", "qwen3-0.6b", "llama-3.1-8b", "tiny")
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--gpu-memory-mb", type=positive)
    parser.add_argument("--cache", type=Path, default=cache_folder() / "benchmarks")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = prepare(arguments.model, arguments.cache, device=device)
    torch.cuda.empty_cache()

    pair = [("What is 2 + 2?", "It is four.")]
    full_batches = [(f"Question {at}", "word " * 900) for at in range(64 if device == "cuda" else 1)]
    started = time.perf_counter()
    with load(folder, device=device, gpu_memory_mb=arguments.gpu_memory_mb) as model:
        before, loading = model.score(pair).scores, time.perf_counter() - started
        model.score(full_batches)
        awake, sleeps, wakes, asleep = used_gib(device), [], [], 0.0
        for _ in range(arguments.rounds):
            sleeps.append(seconds_of(model.sleep))
            asleep = max(asleep, used_gib(device))
            started = time.perf_counter()
            model.wake()
            after = model.score(pair).scores
            wakes.append(time.perf_counter() - started)
            if after != before:
                raise SystemExit(f"the score was {before} before sleeping, and {after} after")

    rows = [
        ["Load, to the first score", f"{loading:.2f} s"],
        ["First sleep", f"{sleeps[0]:.2f} s"],
        ["Sleep, median", f"{median(sleeps):.2f} s"],
        [
            "Wake, to the first score, median",
            f"{median(wakes):.2f} s ({loading / median(wakes):.1f}x faster)",
        ],
        ["Memory awake, after full batches", f"{awake:.2f} GiB"],
        ["Memory asleep, at most", f"{asleep:.2f} GiB"],
    ]
    if device == "cuda":
        rows.append([f"Wakes within {WAKE_SECONDS:g} s", verdict(median(wakes) <= WAKE_SECONDS)])
        rows.append([f"At most {ASLEEP_GIB:g} GiB stays", verdict(asleep <= ASLEEP_GIB)])
    print(table(f"{arguments.model} on {device}, {arguments.rounds} rounds", ["Measure", "Result"], rows))


if __name__ == "__main__":
    main()

"""Short calls that arrive while a long item runs, with the item split across batches and whole."""

import asyncio
import ctypes
import mmap
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu.targets.setting import Setting
from benchmarks.tables import Row, table
from rewardserve.models.engine.local_backbone import LocalBackbone
from rewardserve.models.engine.offload import release_unused_memory

_SHORT_TOKENS = 64
_PAUSE_SECONDS = {"cpu": 0.5, "cuda": 0.02}
_MIB = 2**20


def measure(setting: Setting) -> str:
    config, length = setting.bench.config, max(setting.lengths)
    rows = [_run(setting, length, "split"), _run(setting, length, "whole", max_batch_tokens=length)]
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * length
    held = values * getattr(torch, setting.bench.dtype).itemsize / _MIB
    caption = (
        f"Calls of {_SHORT_TOKENS} tokens beside an item of {length:,}, with the prefix cache off. "
        f"The split item's peak includes {held:,.0f} MiB of keys and values, which a cache would hold."
    )
    calls = ["short call alone, s", "beside it: median, s", "longest, s"]
    return table(caption, ["item", *calls, "long item, s", "peak above idle, MiB"], rows)


def _run(setting: Setting, length: int, name: str, **settings: int) -> Row:
    with setting.bench.backbone(prefix_cache_mb=0, **settings) as backbone:
        alone = min(asyncio.run(_seconds(setting, backbone, _SHORT_TOKENS)) for _ in range(3))
        if setting.on_gpu:  # compiles and plans
            asyncio.run(_seconds(setting, backbone, length))
        peak = _watch_peak(setting.on_gpu)
        long, waits = asyncio.run(_beside(setting, backbone, length))
        seconds = (alone, statistics.median(waits), max(waits), long)
        return [name, *(f"{each:.3f}" for each in seconds), f"{peak() / _MIB:,.0f}"]


async def _seconds(setting: Setting, backbone: LocalBackbone, length: int) -> float:
    sequence, start = setting.bench.unrelated(length), time.perf_counter()
    (output,) = (await backbone.run([sequence])).outputs
    if isinstance(output, Exception):
        raise output
    return time.perf_counter() - start


async def _beside(setting: Setting, backbone: LocalBackbone, length: int) -> tuple[float, list[float]]:
    long, waits = asyncio.create_task(_seconds(setting, backbone, length)), []
    while not (waits and long.done()):
        await asyncio.wait([long], timeout=_PAUSE_SECONDS[setting.bench.device])
        waits.append(await _seconds(setting, backbone, _SHORT_TOKENS))
    return await long, waits


def _watch_peak(on_gpu: bool) -> Callable[[], int]:
    """Returns a function that tells how far memory has risen since, at most."""
    release_unused_memory()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        idle = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - idle
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that was still resident would hide a rise.
    idle, samples, done = _resident_bytes(), [], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(_resident_bytes())

    threading.Thread(target=sample, daemon=True).start()

    def rise() -> int:
        done.set()
        return max(samples) - idle

    return rise


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

"""Short trials at the start, which keep a kernel only where it agrees with the usual one and is faster."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.kernels.agreement import agrees
from rewardserve.models.engine.kernels.library_attention import LibraryAttention, libraries_on
from rewardserve.models.engine.kernels.portable import AttentionSpec, Kernels, KeyTables
from rewardserve.models.engine.kernels.tiles import LONG_RUN_PAIRS, LongRunAttention, Problem, TiledKernels
from rewardserve.models.engine.prefix.packing import QuerySpan

logger = logging.getLogger(__name__)

Trial = Callable[[], Tensor]
_ROUNDS = 3
_SECONDS_TO_ENTER = 10.0  # A rival may take several to compile, and those that come later are left out.
_CALLS = {"cpu": 1, "cuda": 4}
_CLEARLY_FASTER = {"cpu": 0.85, "cuda": 0.97}  # A processor's speed wanders more.
_TREES = {"cpu": (1100, 512, 8), "cuda": (4196, 4000, 24)}  # cached tokens, a long run, and short branches


@contextmanager
def dispensable(subject: str) -> Iterator[None]:
    """Logs a failure, such as running out of memory, in something that only adds speed."""
    try:
        yield
    except Exception:  # a compiler or a library can fail in any way
        logger.info("%s is not used, as it failed", subject, exc_info=True)


def winner(usual: Trial, rivals: Mapping[str, Trial]) -> str | None:
    """Names the fastest rival that gives the usual result in clearly less time, if there is one."""
    expected = usual()
    closing = time.monotonic() + _SECONDS_TO_ENTER
    entrants = {None: usual} | {
        name: each
        for name, each in rivals.items()
        if time.monotonic() < closing and _is_sound(name, each, expected)
    }
    if len(entrants) == 1:
        return None
    best = dict.fromkeys(entrants, math.inf)
    for _ in range(_ROUNDS):
        for name, trial in entrants.items():
            best[name] = min(best[name], seconds_of(trial, expected.device, _CALLS[expected.device.type]))
    logger.info("seconds in a trial, where None is the usual kernel: %s", best)
    best[None] *= _CLEARLY_FASTER[expected.device.type]
    return min(best, key=best.__getitem__)


def seconds_of(trial: Callable[[], object], device: torch.device, calls: int) -> float:
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        trial()
    wait()
    return (time.perf_counter() - start) / calls


def _is_sound(name: str, trial: Trial, expected: Tensor) -> bool:
    with dispensable(name):
        if agrees(trial(), expected):
            return True
        logger.warning("%s is not used, as its results differ from the usual kernel's", name)
    return False


def long_run_candidates(kernels: TiledKernels, device: torch.device) -> list[LongRunAttention]:
    return [*(LibraryAttention(each, kernels) for each in libraries_on(device)), *kernels.own_long_runs()]


def choose_long_runs(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, group: int, key_heads: int, width: int
) -> str | None:
    """Gives the kernels the fastest way to attend to long runs. Returns its name, unless it is their own."""
    if not isinstance(kernels, TiledKernels):
        return None
    if device.type == "cpu":  # A smaller problem keeps the trial short.
        key_heads = min(key_heads, torch.get_num_threads())
    candidates = {each.name: each for each in long_run_candidates(kernels, device)}
    name = None
    with dispensable("attention for long runs"), torch.cuda.device(device if device.type == "cuda" else -1):
        problem = _long_tree(kernels, device, dtype, group, key_heads, width)
        rivals = {name: partial(_attend_with, each, problem) for name, each in candidates.items()}
        name = winner(partial(kernels.attend, *problem), rivals)
    kernels.long_runs = candidates[name] if name else None
    return name


def _attend_with(candidate: LongRunAttention, problem: Problem) -> Tensor:
    candidate.least_pairs = 0  # The trial's runs are as short as will do.
    try:
        attended = candidate.attend(*problem)
    finally:
        candidate.least_pairs = LONG_RUN_PAIRS
    assert attended is not None
    return attended


def _long_tree(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, group: int, key_heads: int, width: int
) -> Problem:
    """Returns the attention of a long run that follows a cached prefix, and of branches at its end."""
    (cached, run, branches), branch = _TREES[device.type], 70
    stem = np.concatenate([np.arange(cached)[::-1], np.arange(run)])
    spans, mappings = [QuerySpan(0, run, cached, 0, cached)], [stem]
    for row in range(run, run + branches * branch, branch):
        spans.append(QuerySpan(row, branch, len(stem), sum(map(len, mappings)), cached, len(stem)))
        mappings.append(np.append(stem, row + np.arange(branch)))
    table = np.array(spans, np.int32)
    on_device = (kernels.arrange(table, group), np.concatenate(mappings).astype(np.int32))
    tables = KeyTables(table, *(upload(each, device) for each in on_device))
    random = partial(
        torch.randn, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device
    )
    heads = random(run + branches * branch, (group + 2) * key_heads, width)
    queries, keys_values = heads.split([group * key_heads, 2 * key_heads], dim=1)
    cache = random(cached, 2, key_heads, width)
    return queries, keys_values.unflatten(1, (2, key_heads)), cache, tables, AttentionSpec(width**-0.5)

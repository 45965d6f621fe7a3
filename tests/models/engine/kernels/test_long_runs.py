import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels import trials
from rewardserve.models.engine.kernels.library_attention import LibraryAttention, libraries_on
from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import build_pack
from rewardserve.models.engine.runners.attention import HeadShape
from tests.support.models.decoders import group
from tests.support.models.kernels import RULES, check_attention, check_long_runs, long_trees

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")

CPU = torch.device("cpu")
(FLASH,) = libraries_on(CPU)
SHAPE = HeadShape(4, 2, 32)


def watched(calls, step=1):
    def call(queries, keys, values, *, is_causal, scale):
        calls.append((queries.shape[2], keys.shape[2], is_causal))
        return FLASH.call(queries, keys, values, is_causal=is_causal, scale=scale)

    return FLASH._replace(call=call, step=step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_library_takes_long_spans_and_shared_prefixes_and_the_merge_is_exact(dtype):
    kernels, calls = NativeKernels(dtype, 32), []
    check_long_runs(kernels, LibraryAttention(watched(calls), kernels), "cpu", dtype, SHAPE)
    assert {(330, 330, True), (4 * 30, 300, False), (5 * 31, 300, False), (300, 293, False)} <= set(calls)


def test_a_library_that_plans_for_each_shape_is_shown_round_ones():
    kernels, calls = NativeKernels(torch.float32, 32), []
    check_long_runs(kernels, LibraryAttention(watched(calls, 32), kernels), "cpu", torch.float32, SHAPE)
    assert all(queries % 32 == 0 for queries, _, _ in calls)
    assert {keys for _, keys, causal in calls if not causal} == {256, 32}


@pytest.mark.parametrize("rule", ["window", "capped", "sinks"])
def test_layers_that_the_library_cannot_serve_stay_on_the_tiles(rule):
    kernels, calls = NativeKernels(torch.float32, 32), []
    kernels.long_runs = LibraryAttention(watched(calls), kernels)
    kernels.long_runs.least_pairs = kernels.long_runs.fewest_queries = 0
    check_attention(kernels, "cpu", torch.float32, RULES[rule], batches=long_trees(100))
    assert not calls


@pytest.mark.parametrize("seed", range(4))
def test_any_tree_is_divided_rightly(seed):
    kernels = NativeKernels(torch.float32, 32)
    kernels.long_runs = LibraryAttention(watched(calls := [], step=1 + 15 * (seed % 2)), kernels)
    kernels.long_runs.least_pairs, kernels.long_runs.fewest_queries = 0, 40
    chance, stem = np.random.default_rng(seed), group(420, 1, seed=seed)[0].token_ids

    def branch():
        ids = [*stem[: chance.integers(250, 430)], *chance.integers(128, size=chance.integers(1, 60))]
        return EngineInput(ids, range(chance.integers(len(ids) - 70, len(ids)), len(ids)))

    batches = [[branch() for _ in range(count)] for count in (5, 12)]
    check_attention(kernels, "cpu", torch.float32, RULES["causal"], HeadShape(2, 1, 32), batches=batches)
    assert kernels.long_runs
    assert not all(causal for _, _, causal in calls)


@pytest.mark.parametrize("error", [RuntimeError, Exception])  # Triton's errors are of the second kind.
def test_a_library_that_fails_later_is_dropped_and_costs_no_result(error):
    def refuse(*_, **__):
        raise error("no plan for this shape")

    kernels = NativeKernels(torch.float32, 32)
    kernels.long_runs = LibraryAttention(FLASH._replace(call=refuse), kernels)
    kernels.long_runs.least_pairs = kernels.long_runs.fewest_queries = 0
    check_attention(kernels, "cpu", torch.float32, RULES["causal"])
    assert kernels.long_runs is None


def test_batches_that_fit_a_small_graph_are_not_taken():
    library = LibraryAttention(FLASH, NativeKernels(torch.float32, 32))
    takes = [library.takes(build_pack(group(size - 10, 1), PrefixCache(0)).spans) for size in (2048, 2049)]
    assert takes == [False, True]


def wrong(*tensors, **options):
    attended, log_sums = FLASH.call(*tensors, **options)
    return attended, log_sums / np.log(2)


@pytest.mark.parametrize(
    ("call", "seconds", "kept"),
    [(FLASH.call, 0.5, True), (FLASH.call, 0.99, False), (wrong, 0.5, False), (None, 0.5, False)],
)
def test_the_trial_keeps_a_library_only_if_it_is_right_and_clearly_faster(monkeypatch, call, seconds, kept):
    kernels = NativeKernels(torch.float32, 16)
    monkeypatch.setattr(trials, "libraries_on", lambda _: [FLASH._replace(call=call)])
    monkeypatch.setattr(
        trials, "seconds_of", lambda trial, *_: 1 if trial.func == kernels.attend else seconds
    )
    assert trials.choose_long_runs(kernels, CPU, torch.float32, 2, 1, 16) == (FLASH.name if kept else None)
    assert bool(kernels.long_runs) == kept


def test_a_library_that_is_wrong_only_at_a_later_size_is_dropped_and_costs_no_result():
    def wrong_when_long(queries, *tensors, **options):
        attended, log_sums = FLASH.call(queries, *tensors, **options)
        return attended * (1 if queries.shape[2] < 512 else 1.2), log_sums

    kernels = NativeKernels(torch.float32, 32)
    kernels.long_runs = LibraryAttention(FLASH._replace(call=wrong_when_long), kernels)
    kernels.long_runs.least_pairs = kernels.long_runs.fewest_queries = 0
    for stem, is_kept in ((100, True), (520, False)):
        check_attention(kernels, "cpu", torch.float32, RULES["causal"], SHAPE, batches=long_trees(stem))
        assert bool(kernels.long_runs) == is_kept


def test_a_trial_that_runs_out_of_memory_keeps_the_usual_kernel(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    kernels = NativeKernels(torch.float32, 16)
    monkeypatch.setattr(trials, "seconds_of", out_of_memory)
    assert trials.choose_long_runs(kernels, CPU, torch.float32, 2, 1, 16) is None
    assert kernels.long_runs is None


def test_rivals_that_are_slow_to_compile_leave_later_ones_out(monkeypatch):
    compiled = []

    def rival(name):
        return lambda: compiled.append(name) or torch.ones(1, 1)

    monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=lambda: 6 * len(compiled)))
    monkeypatch.setattr(trials, "seconds_of", lambda *_: 1)
    trials.winner(lambda: torch.ones(1, 1), {name: rival(name) for name in "abcd"})
    assert compiled == ["a", "b"]

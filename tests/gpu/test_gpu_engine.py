import copy
import gc
import itertools

import numpy as np
import pytest
import torch

from rewardserve.models import load
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels import choose_kernels
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.runners.attention import HeadShape, TreeAttention
from rewardserve.models.engine.runners.fused import FusedDecoder
from rewardserve.models.engine.runners.tree import TreeRunner
from rewardserve.models.engine.weights.adapters import Adapters
from rewardserve.models.engine.weights.projections import Projector
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.decoders import (
    VARIANTS,
    backbone_of,
    group,
    plain_states,
    random_tree,
    run_on,
    tiny_decoder,
    variant,
    with_random_adapter,
)

PAIRS = [("What is 2 + 2?", response) for response in ("4", "banana", "It is four. " * 30)]


def relative_error(backbone, model, sequences):
    expected = plain_states(model, sequences)
    distances = np.linalg.norm(np.concatenate(run_on(backbone, sequences).outputs) - expected, axis=1)
    return (distances / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.05)])
def test_each_family_matches_plain_transformers_past_its_window(name, dtype, tolerance):
    model = variant(name)
    backbone = backbone_of(model, "cuda", dtype)
    assert (backbone.info.path, backbone.info.notes) == (VARIANTS[name][1], ())
    trees = [random_tree(0), random_tree(1, count=60), group(100, 5), group(100, 9)[5:], group(3, 1)]
    for sequences in trees:  # some fit a CUDA graph, and some have too many rows or sequences
        assert relative_error(backbone, model, sequences) < tolerance
    backbone.close()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 0.01)])
def test_without_triton_it_says_so_and_scores_the_same(monkeypatch, dtype, tolerance):
    def broken(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr("rewardserve.models.engine.kernels._triton_kernels", broken)
    model = variant("qwen3")
    backbone = backbone_of(model, "cuda", dtype)
    assert backbone.info.path == "fused"
    assert "no C compiler" in backbone.info.notes[0]
    assert relative_error(backbone, model, random_tree(0)) < tolerance


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_a_batch_neither_waits_for_the_device_nor_compiles(name, monkeypatch):
    from triton import knobs

    backbone = backbone_of(variant(name), "cuda", "bfloat16")
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for sequences in (group(50, 3), group(50, 70, 60), random_tree(3), [EngineInput([1], [0])]):
            assert all(isinstance(output, np.ndarray) for output in run_on(backbone, sequences).outputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@pytest.mark.parametrize("name", ["qwen3", "mistral", "llama-biased", "gemma2"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_deterministic_scores_are_bit_identical_in_any_company(name, dtype):
    model, sequences = variant(name), group(700, 3)
    backbone = backbone_of(model, "cuda", dtype, deterministic=True)
    assert bool(backbone.info.notes) == (name == "gemma2"), backbone.info.notes
    assert relative_error(backbone, model, group(70, 3, seed=1)) < 0.05
    alone = run_on(backbone, sequences[1:2]).outputs[0]
    for seed, count in enumerate((1, 8, 200)):  # The last is too large for a graph.
        assert run_on(backbone, sequences + random_tree(seed, count)).outputs[1].tobytes() == alone.tobytes()
    if name != "gemma2":
        in_pieces = backbone_of(model, "cuda", dtype, deterministic=True, max_batch_tokens=150)
        assert run_on(in_pieces, sequences).outputs[1].tobytes() == alone.tobytes()


@pytest.mark.parametrize("prefix_cache_mb", [0, 64])
def test_a_long_input_runs_in_pieces_between_graphs(prefix_cache_mb):
    model, reports = variant("qwen3"), []
    backbone = backbone_of(model, "cuda", max_batch_tokens=256, prefix_cache_mb=prefix_cache_mb)
    backbone.observers.append(reports.append)
    for sequences in (group(50, 2), group(1500, 40, seed=1), group(50, 4)):
        assert relative_error(backbone, model, sequences) < 2e-5
    assert max(report.computed_tokens for report in reports) == 256


def test_large_batches_are_right_with_every_rival_that_a_trial_could_keep(monkeypatch):
    monkeypatch.setattr(
        "rewardserve.models.engine.runners.fused.winner", lambda _, rivals: next(iter(rivals))
    )
    seconds = itertools.cycle([1, 2])
    monkeypatch.setattr("rewardserve.models.engine.runners.graphs.seconds_of", lambda *_: next(seconds))
    model = tiny_decoder("qwen3", head_dim=64)
    backbone = backbone_of(model, "cuda", "bfloat16", max_batch_tokens=5000)
    assert backbone.info.kernels["inside the matmuls"] == "rotation and gate and norm"
    assert backbone.info.kernels["small passes"].endswith("5000 tokens")
    for responses in (30, 48, 120):
        assert relative_error(backbone, model, group(90, responses, 100, seed=responses)) < 0.05
    adapter, merged = with_random_adapter(model, 1)
    assert relative_error(backbone.under(adapter), merged, group(90, 30, 100)) < 0.05


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 0.05), ("fp8", 0.3)])
def test_an_adapter_applies_to_batches_small_enough_for_a_graph(quantization, tolerance):
    if quantization == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    model = variant("llama")
    adapter, merged = with_random_adapter(model, 1)
    backbone = backbone_of(model, "cuda", "bfloat16", quantization=quantization)
    adapted = [EngineInput(plain.token_ids, plain.positions, adapter=adapter) for plain in group(40, 2)]
    assert relative_error(backbone, merged, adapted) < tolerance < relative_error(backbone, model, adapted)


def test_out_of_memory_splits_the_batch():
    model = tiny_decoder("llama", intermediate_size=32768, num_hidden_layers=2, initializer_range=0.02)
    backbone = backbone_of(model, "cuda", max_batch_tokens=100_000)
    sequences = group(10, 100, 100)  # 3.7 GiB of activations at once
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    batches = []
    backbone.observers.append(batches.append)
    try:
        *outputs, too_large = run_on(backbone, [*sequences, EngineInput([7] * 20000, [19999])]).outputs
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert too_large.code == "out_of_memory"
    assert len(batches) > 2
    np.testing.assert_allclose(np.concatenate(outputs), plain_states(model.cuda(), sequences), atol=2e-4)


def test_layers_on_two_devices():
    """The second device is the CPU, so that one GPU is enough to run it."""
    model = variant("qwen3")
    split = copy.deepcopy(model).cuda()
    split.layers[-1].cpu()
    split.norm.cpu()
    devices = [layer.input_layernorm.weight.device for layer in split.layers]
    kernels = {device.type: choose_kernels(device, torch.float32, 48, []) for device in devices}
    attention = TreeAttention(HeadShape.of(split), devices, kernels, torch.float32, 500)
    decoder = FusedDecoder(
        split, attention, Projector(EngineSettings("cuda", "float32"), kernels, Adapters(split))
    )
    runner = TreeRunner(decoder, PrefixCache(500), 1000)
    for sequences in (group(60, 4)[:2], group(60, 4)[2:]):
        states = np.concatenate(runner.start(sequences).outputs())
        np.testing.assert_allclose(states, plain_states(model, sequences), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_checkpoint_loads_onto_the_gpu(tmp_path, family, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    folder = save_classifier(tmp_path, family)
    with load(folder, gpus=gpus, prefix_cache_mb=4) as model:
        assert model.backbones[0].info.device == "cuda"
        assert model.score(PAIRS).scores == pytest.approx(reference_scores(folder, PAIRS), abs=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "bert"])
@pytest.mark.parametrize(
    ("quantization", "tolerance"), [("int8", 0.15), ("nf4", 0.8), ("int8-weights", 0.1), ("fp8", 0.4)]
)
def test_quantized_scores_are_near_and_do_not_depend_on_neighbours(tmp_path, family, quantization, tolerance):
    if quantization in ("int8", "nf4"):
        pytest.importorskip("bitsandbytes")
    if quantization == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    folder = save_classifier(tmp_path, family)
    with load(folder, dtype="bfloat16", quantization=quantization, prefix_cache_mb=0) as model:
        assert (model.backbones[0].info.path == "padded") == (family == "bert")
        assert model.score(PAIRS).scores == pytest.approx(reference_scores(folder, PAIRS), abs=tolerance)
        beside = [model.score([PAIRS[0], ("Q", letter * 40)]).scores[0] for letter in "#@"]
        assert beside[0] == beside[1]

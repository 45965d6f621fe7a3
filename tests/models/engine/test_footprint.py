"""The sizes are worked out for a GPU of which only the free memory is known."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from benchmarks.shapes import SHAPES
from rewardserve.models import LoadError, load
from rewardserve.models.checkpoints.families import open_family
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine import footprint, hardware
from rewardserve.models.engine.weights.loading import load_weights
from tests.support.models.checkpoints import save_classifier

MIB = 2**20
CONFIG = SHAPES["qwen3-0.6b"]
WEIGHTS = 596_049_920 * 2


@pytest.fixture
def _a_free_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 140 * 2**30)


def fitted(**settings):
    return footprint.within_bound(
        EngineSettings(device="cuda", dtype="bfloat16", **settings), CONFIG, WEIGHTS
    )


def test_weights_are_counted_at_their_loaded_width():
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModel.from_config(CONFIG).named_parameters()}
    sizes = [
        footprint.weight_bytes(shapes, CONFIG, EngineSettings(dtype="bfloat16", quantization=each))
        for each in ("none", "int8")
    ]
    in_projections = 28 * 1024 * (2048 + 1024 + 1024 + 2048 + 3 * 3072)
    assert sizes == [WEIGHTS, WEIGHTS - in_projections]


@pytest.mark.parametrize("quantization", ["int8-weights", "w8a8"])
def test_experts_and_spared_layers_are_counted_as_they_are_held(tmp_path, quantization):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    family = open_family(str(save_classifier(tmp_path, "qwen3_moe", **experts)))
    shapes = {name: each.shape for name, each in family.checkpoint.tensors.items()}
    settings = EngineSettings("cpu", "float32", quantization=quantization)
    model = load_weights(family.load_model, family.config, settings)
    narrow = [each.values for each in model.modules() if hasattr(each, "scales")]
    held = sum(each.nbytes for each in (*model.parameters(), *narrow))
    assert footprint.weight_bytes(shapes, family.config, settings) == pytest.approx(held, rel=0.01)
    stored = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert footprint.loading_bytes(shapes, family.config, settings) == stored


@pytest.mark.parametrize(("device", "bytes_each"), [("cuda", 1), ("cpu", 2)])
def test_saved_fp8_is_counted_in_eight_bits_where_it_is_kept_so(device, bytes_each):
    config = copy.deepcopy(CONFIG)
    config.quantization_config = {"quant_method": "fp8"}
    shapes = {"layers.0.mlp.up_proj.weight": (300, 100), "layers.0.mlp.experts.0.up_proj.weight": (30, 100)}
    size = footprint.weight_bytes(shapes, config, EngineSettings(device, "bfloat16"))
    assert size == 30_000 * bytes_each + 3_000 * 2


@pytest.mark.usefixtures("_a_free_gpu")
@pytest.mark.parametrize("bound", [2200, 4096, 20_000])
@pytest.mark.parametrize("given", [{}, {"prefix_cache_mb": 64}, {"max_batch_tokens": 512}])
def test_the_batch_and_the_cache_fit_the_bound_and_given_sizes_stay(bound, given):
    settings = fitted(gpu_memory_mb=bound, **given)
    activations = settings.max_batch_tokens * 4 * (3 * 3072 + 6 * 1024)
    assert (WEIGHTS + activations) / MIB + settings.prefix_cache_mb + 768 <= bound
    assert settings.prefix_cache_mb > 0
    assert {name: getattr(settings, name) for name in given} == given


@pytest.mark.usefixtures("_a_free_gpu")
@pytest.mark.parametrize("given", [{"gpu_memory_mb": 1500}, {"gpu_memory_mb": 4096, "prefix_cache_mb": 4000}])
def test_a_bound_that_cannot_be_kept_is_refused_with_one_that_can(given):
    with pytest.raises(LoadError, match=r"needs (\d+)") as raised:
        fitted(**given)
    least = int(str(raised.value).split("needs ")[1].split()[0])
    assert fitted(**{**given, "gpu_memory_mb": least}).max_batch_tokens >= 256


def test_the_bound_changes_no_fingerprint_and_nothing_on_the_cpu(tmp_path):
    with (
        load(save_classifier(tmp_path), device="cpu") as free,
        load(tmp_path, device="cpu", gpu_memory_mb=1) as bound,
    ):
        assert (bound.fingerprint, bound.backbones[0].info) == (free.fingerprint, free.backbones[0].info)

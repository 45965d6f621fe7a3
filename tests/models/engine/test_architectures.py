import json
from functools import partial

import numpy as np
import pytest
import torch

from rewardserve.models import load
from rewardserve.models.checkpoints.vision import VISION_MODELS
from rewardserve.models.engine.architectures import TREE_BACKENDS
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.runners.attention import CacheLayout
from tests.support.models.checkpoints import edit_weights, reference_scores, save_classifier
from tests.support.models.decoders import (
    FORKING,
    VOCABULARY,
    assert_matches_plain,
    backbone_of,
    group,
    long_rope,
    plain_states,
    run_on,
    tiny_decoder,
    variant,
    with_random_adapter,
)

NAMED = ["qwen3-moe", "mixtral", "olmo2", "olmo3", "phi3", "smollm3", "glm4", "ministral", "gpt-oss"]
NAMED += ["gemma3-multimodal", "gemma4-multimodal"]
WITH_EXPERTS = ["qwen3-moe", "mixtral", "gpt-oss", "gemma4-experts", "glm4-moe"]


def eight_responses(seed):
    """Responses of unequal lengths, some of which begin alike, after a header that all prompts have."""
    random = np.random.default_rng(seed)
    prompt = [*range(12), *random.integers(VOCABULARY, size=150)]
    openings = [random.integers(VOCABULARY, size=length) for length in (1, 3, 5)]
    tails = [[*openings[index % 3], *random.integers(VOCABULARY, size=6 + index)] for index in range(8)]
    return [EngineInput(prompt + tail, [len(prompt + tail) - 1], reusable=len(prompt)) for tail in tails]


def computed_tokens(name, **settings):
    """Counts for one prompt, and then for three others in one call."""
    backbone = backbone_of(variant(name), **settings)
    calls = [eight_responses(0), [one for seed in (1, 2, 3) for one in eight_responses(seed)]]
    return np.array([run_on(backbone, call).computed_tokens for call in calls])


@pytest.fixture(scope="module")
def computed_by_qwen3():
    counts = computed_tokens("qwen3")
    assert counts[0] < sum(map(len, eight_responses(0))) / 5
    return counts


@pytest.mark.parametrize("name", [*NAMED, *FORKING])
def test_every_family_computes_about_as_few_tokens_as_qwen3_across_batches(name, computed_by_qwen3):
    assert (computed_tokens(name, max_batch_tokens=48) <= 1.15 * computed_by_qwen3).all()


@pytest.mark.parametrize("settings", [{}, {"max_batch_tokens": 48, "prefix_cache_mb": 0}], ids=str)
def test_so_does_a_hybrid_in_one_batch_and_with_no_cache(settings, computed_by_qwen3):
    assert (computed_tokens("qwen3.5", **settings) <= 1.15 * computed_by_qwen3).all()


@pytest.mark.parametrize(
    ("model_type", "backend", "rope"),
    [("phi3", "packed", {}), ("phimoe", "forked", {"short_mscale": 1.1, "long_mscale": 1.3})],
)
def test_longrope_shares_a_prompt_only_among_inputs_on_one_side_of_its_threshold(model_type, backend, rope):
    model = tiny_decoder(model_type, num_local_experts=4, **long_rope(100, **rope))
    backbone = backbone_of(model, max_batch_tokens=64, prefix_cache_mb=8)
    assert backbone.info.path == backend, backbone.info.notes
    short, long = group(90, 3, 10), group(90, 3, 11)
    at_prompts_end = [plain_states(model, [EngineInput(each[0].token_ids, [89])]) for each in (short, long)]
    assert np.abs(np.subtract(*at_prompts_end)).max() > 0.01
    for adapter, merged in [(None, model), with_random_adapter(model, 1)]:
        adapted = backbone.under(adapter) if adapter else backbone
        assert assert_matches_plain(adapted, merged, short[:2] + long[:2]).computed_tokens == 2 * 90 + 42
        assert assert_matches_plain(adapted, merged, [long[2], short[2]]).computed_tokens == 21


def test_dynamic_positions_are_shared_up_to_the_models_limit():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_decoder("llama", max_position_embeddings=110, rope_parameters=rope)
    assert assert_matches_plain(backbone_of(model), model, group(100, 3)).computed_tokens == 130


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_run_as_two_grouped_matmuls_a_layer_in_bfloat16_too(name, monkeypatch):
    model, grouped, calls = variant(name), torch.nn.functional.grouped_mm, []
    backbone = backbone_of(model, dtype="bfloat16")
    assert backbone.info.path == "packed", backbone.info.notes
    monkeypatch.setattr(
        torch.nn.functional, "grouped_mm", lambda *given, **more: calls.append(1) or grouped(*given, **more)
    )
    run_on(backbone, group(10, 2))
    assert len(calls) == 2 * sum(path.endswith(".experts") for path, _ in model.named_modules()) > 0


def test_a_quantization_says_that_it_leaves_the_experts_out():
    backbone = backbone_of(variant("mixtral"), quantization="int8-weights")
    mebibytes = 3 * 4 * 3 * 192 * 256 * 4 / 2**20  # layers, experts, projections, their shape, bytes
    assert backbone.info.path == "packed"
    assert (
        f"not held as int8-weights. They are in float32 and take {mebibytes:.0f} MiB"
        in backbone.info.notes[0]
    )


def test_experts_that_were_saved_in_fp8_are_widened_and_it_says_so(tmp_path):
    config = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    saved, widened = (save_classifier(tmp_path / name, "qwen3_moe", **config) for name in ("fp8", "wide"))

    def round_experts(tensors, widen):
        for name in [name for name in tensors if ".experts." in name]:
            scale = tensors[name].abs().max().view(1, 1) / 448
            values = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors |= {name: values.float() * scale} if widen else {name: values, f"{name}_scale_inv": scale}

    edit_weights(saved, partial(round_experts, widen=False))
    edit_weights(widened, partial(round_experts, widen=True))
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (saved / "config.json").write_text(json.dumps(json.loads((saved / "config.json").read_text()) | declared))
    pairs = [("what is 2 + 2", "4"), ("what is 2 + 2", "banana")]
    with load(saved) as model:
        assert model.score(pairs).scores == pytest.approx(reference_scores(widened, pairs), abs=1e-4)
        assert model.backbones[0].info.path == "packed"
        assert "The experts are not held as fp8" in model.backbones[0].info.notes[0]


def test_layers_that_reuse_keys_take_no_cache_of_their_own():
    assert CacheLayout(variant("gemma4")).values_per_token == 2 * (2 * 2 * 32) + 2 * (2 * 2 * 64)


def test_no_model_that_is_given_images_takes_the_tree():
    assert not VISION_MODELS.keys() & TREE_BACKENDS.keys()

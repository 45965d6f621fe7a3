"""Checkpoints that were saved quantized. Where a format's library runs on a CPU, it writes them."""

import shutil
from functools import partial

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, Mxfp4Config

from rewardserve.models import LoadError, load
from rewardserve.models.checkpoints.families import open_family
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.weights import loading
from rewardserve.models.engine.weights.quantization import Fp8Linear, SavedLinear
from rewardserve.models.offline.check.reference import load_plain
from tests.support.models.adapters import save_adapter
from tests.support.models.checkpoints import (
    edit_weights,
    reference_scores,
    save_classifier,
    save_language_model,
)
from tests.support.models.heads import PAIRS, chat_ids, edit_config

FP8 = torch.float8_e4m3fn
BLOCK = (48, 40)  # It divides none of the weights.
DOWN = "model.layers.1.mlp.down_proj.weight"


def scores_of(folder, **settings):
    with load(folder, **{"dtype": "float32", **settings}) as model:
        return model.score(PAIRS).scores, model.describe()["engine"]


def twins(tmp_path, save=save_classifier, family="llama", **config):
    """Returns a folder to quantize, and its copy for the same weights in floating point."""
    wide = save(tmp_path / "wide", family, **config)
    return shutil.copytree(wide, tmp_path / "saved"), wide


def save_in_blocks(saved, wide, endings=("proj.weight",)):
    """Writes the layout of DeepSeek-V3 and Qwen3's FP8 models, one block at a time."""
    rounded = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(endings)]:
            weight = rounded[name] = tensors[name].clone()
            scales = []
            for band, stored in zip(weight.split(BLOCK[0]), tensors[name].split(BLOCK[0]), strict=True):
                scales.append([block.abs().max() / 448 for block in band.split(BLOCK[1], 1)])
                blocks = zip(band.split(BLOCK[1], 1), stored.split(BLOCK[1], 1), scales[-1], strict=True)
                for block, steps, scale in blocks:
                    steps.copy_((block / scale).to(FP8))
                    block.copy_(steps * scale)
            tensors[name], tensors[f"{name}_scale_inv"] = tensors[name].to(FP8), torch.tensor(scales)

    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    edit_config(edit_weights(saved, quantize), quantization_config=declared)
    edit_weights(wide, lambda tensors: tensors.update({name: rounded[name].contiguous() for name in rounded}))
    return saved, wide


def save_compressed(saved, wide, preset, ignore=("score",), **weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    model = AutoModelForSequenceClassification.from_pretrained(wide).requires_grad_(False)
    scheme, rounded = preset_name_to_scheme(preset, ["Linear"]), {}
    scheme.weights = scheme.weights.model_copy(update=weights)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore)))
    steps = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1) - 1
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            for part, tensor in layer.named_parameters():
                if part.endswith(("_scale", "_zero_point")):
                    tensor.data.fill_(part.endswith("_scale"))
            layer.weight_scale.data.uniform_(1, 1.5).mul_(layer.weight.abs().max() / steps)
            rounded[f"{name}.weight"] = fake_quantize(layer.weight, layer.weight_scale, None, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(saved)
    compressor.update_config(saved)
    edit_weights(wide, lambda tensors: tensors.update({name: rounded[name].contiguous() for name in rounded}))
    return saved, wide


def save_bitsandbytes(saved, wide, **options):
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    config = BitsAndBytesConfig(**options)
    model = AutoModelForSequenceClassification.from_pretrained(
        wide, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(saved)
    rounded = {}
    for name, weight in model.named_parameters():
        if hasattr(weight, "SCB"):
            rounded[name] = int8_vectorwise_dequant(weight.data, weight.SCB)
        elif hasattr(weight, "quant_state"):
            rounded[name] = dequantize_4bit(weight.data, weight.quant_state).float()
    edit_weights(wide, lambda tensors: tensors.update({name: rounded[name].contiguous() for name in rounded}))
    return saved, wide


@pytest.fixture(params=["widened", "kept"])
def either_way(request, monkeypatch):
    """A CPU widens the weights once. A GPU keeps them in 8 bits, which this makes the CPU do too."""
    if request.param == "kept":
        monkeypatch.setattr(loading, "keeps_saved_format", lambda *_: True)


@pytest.fixture(scope="module")
def in_blocks(tmp_path_factory):
    return save_in_blocks(*twins(tmp_path_factory.mktemp("blocks"), attention_bias=True))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("preset", "weights", "name"),
    [
        ("FP8", {}, "fp8"),
        ("FP8_DYNAMIC", {}, "fp8"),
        ("FP8_BLOCK", {"block_structure": list(BLOCK)}, "fp8"),
        ("W8A8", {}, "scaled int8"),
    ],
)
def test_compressed_tensors_load_by_tensor_channel_and_block(tmp_path, preset, weights, name):
    saved, wide = save_compressed(*twins(tmp_path), preset, ignore=["re:.*0.self_attn.k_proj"], **weights)
    scores, engine = scores_of(saved)
    assert scores == pytest.approx(reference_scores(wide, PAIRS), abs=1e-4)
    assert (engine["path"], engine["quantization"], engine["saved_quantization"]) == ("fused", "none", name)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("family", "config", "endings", "path"),
    [
        ("qwen2", {}, ("proj.weight", "score.weight"), "fused"),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
            None,
            "packed",
        ),
        ("bert", {}, ("dense.weight", "query.weight", "classifier.weight"), "padded"),
    ],
)
def test_blocks_load_on_every_backend_with_experts_and_heads(tmp_path, family, config, endings, path):
    saved, wide = save_in_blocks(*twins(tmp_path, family=family, **config), endings or ("proj.weight",))
    scores, engine = scores_of(saved)
    assert scores == pytest.approx(reference_scores(wide, PAIRS), abs=1e-4)
    assert engine["path"] == path


def test_a_language_model_generates_and_scores_from_its_scaled_output_layer(tmp_path):
    saved, wide = save_in_blocks(*twins(tmp_path, save_language_model), ("proj.weight", "lm_head.weight"))
    expected, _ = scores_of(wide, kind="logprob")
    assert scores_of(saved, kind="logprob")[0] == pytest.approx(expected, abs=1e-3)
    edit_config(saved, "generation_config.json", eos_token_id=[5, 6])
    ours, plain = (
        open_family(str(folder), name="language-model").load_language_model(**kept)
        for folder, kept in ((saved, {"keep_quantized": True}), (wide, {}))
    )
    ids = torch.tensor(chat_ids(wide)[:1])
    torch.testing.assert_close(ours(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)
    assert ours.generation_config.eos_token_id == [5, 6]


def test_kept_weights_stay_in_eight_bits(in_blocks):
    model = open_family(str(in_blocks[0])).load_model(dtype=torch.bfloat16, keep_quantized=True)
    layer = model.layers[1].mlp.down_proj
    assert (layer.values.dtype, layer.scales.dtype, layer.weight.dtype) == (
        FP8,
        torch.float32,
        torch.bfloat16,
    )


def test_layers_that_w8a8_spares_are_widened_only_once(in_blocks):
    family, settings = open_family(str(in_blocks[0])), EngineSettings("cpu", "float32", quantization="w8a8")
    spared = loading.load_weights(family.load_model, family.config, settings).layers[0].self_attn.q_proj
    plain = AutoModelForSequenceClassification.from_pretrained(in_blocks[1]).model.layers[0].self_attn.q_proj
    assert type(spared) is torch.nn.Linear
    torch.testing.assert_close(spared.state_dict(), plain.state_dict())


def test_gpt_oss_as_it_is_published_in_mxfp4_runs_on_the_tree(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
    saved, random = save_classifier(tmp_path, "gpt_oss", **experts), torch.Generator().manual_seed(0)
    stored = partial(torch.randint, generator=random, dtype=torch.uint8)

    def quantize(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
            count, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = stored(256, (count, outputs, inputs // 32, 16))
            tensors[f"{name}_scales"] = stored(120, 124, (count, outputs, inputs // 32))

    edit_config(edit_weights(saved, quantize), quantization_config={"quant_method": "mxfp4"})
    plain = AutoModelForSequenceClassification.from_pretrained(
        saved, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32
    ).float()
    scores, engine = scores_of(saved)
    expected = [plain(torch.tensor([ids])).logits.item() for ids in chat_ids(saved)]
    assert scores == pytest.approx(expected, abs=1e-4)
    assert (engine["path"], engine["saved_quantization"]) == ("packed", "mxfp4")
    with pytest.raises(LoadError, match=r"no scales: .*down_proj_blocks"):
        load(edit_weights(saved, lambda tensors: tensors.pop("model.layers.0.mlp.experts.down_proj_scales")))


def test_fp8_takes_over_bytes_that_are_scaled_by_row():
    values, scales = torch.tensor([[1.0, 3.0, -20.0]]).to(FP8), torch.tensor([[0.3]])
    layer = Fp8Linear.quantize(SavedLinear(values, scales, None, 3, torch.bfloat16))
    assert (layer.values.float().tolist(), layer.scales.tolist()) == ([[1, 3, -20]], scales[0].tolist())


@pytest.mark.parametrize("quantization", ["w8a8", "int8-weights", "nf4"])
def test_a_quantization_rounds_the_saved_weights_again(in_blocks, quantization):
    saved, wide = in_blocks
    (scores, engine), (expected, _) = (scores_of(each, quantization=quantization) for each in in_blocks)
    assert (engine["quantization"], engine["saved_quantization"]) == (quantization, "fp8")
    assert scores == pytest.approx(expected, abs=0.03)
    assert scores != pytest.approx(reference_scores(wide, PAIRS), abs=1e-4)
    with load(saved) as as_saved, load(saved, quantization=quantization) as rounded:
        assert as_saved.fingerprint != rounded.fingerprint


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"load_in_8bit": True}, "int8"),
        ({"load_in_4bit": True}, "fp4"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, "nf4"),
    ],
)
def test_bitsandbytes_loads_with_a_quantized_head_and_a_spared_layer(tmp_path, family, options, name):
    spared = ["model.layers.0.mlp", "bert.encoder.layer.0.attention"]
    saved, wide = save_bitsandbytes(*twins(tmp_path, family=family), llm_int8_skip_modules=spared, **options)
    (scores, engine), expected = scores_of(saved), reference_scores(wide, PAIRS)
    assert scores == pytest.approx(expected, abs=0.15 if name == "int8" else 1e-3)  # int8 rounds inputs too.
    assert engine["path"] == ("fused" if family == "llama" else "padded")
    assert (engine["quantization"], engine["saved_quantization"]) == ("none" if name == "fp4" else name, name)
    with load_plain({"path": saved}) as plain:
        assert plain.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)


def test_a_saved_outlier_threshold_does_not_tie_a_score_to_its_neighbours(tmp_path):
    saved, _ = save_bitsandbytes(*twins(tmp_path), load_in_8bit=True, llm_int8_threshold=2.0)
    with load(saved, prefix_cache_mb=0) as model, load(saved, quantization="int8") as named:
        scores = [model.score([PAIRS[1], (other, other)]).scores[0] for other in ("qzjx", "1+9=", "A#k!")]
        assert model.fingerprint == named.fingerprint
    assert scores == pytest.approx([scores[0]] * 3, abs=1e-4)


def test_an_adapter_runs_on_a_four_bit_base(tmp_path):
    saved, wide = save_bitsandbytes(*twins(tmp_path), load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tuned = save_adapter(tmp_path / "adapter", wide)
    expected = [tuned(torch.tensor([ids])).logits.item() for ids in chat_ids(wide)]
    assert scores_of(tmp_path / "adapter", base_model=saved)[0] == pytest.approx(expected, abs=1e-3)


def test_another_format_runs_through_its_own_library(tmp_path):
    saved, wide = save_compressed(*twins(tmp_path), "W4A16", group_size=32)
    scores, engine = scores_of(saved)
    assert scores == pytest.approx(reference_scores(wide, PAIRS), abs=1e-4)
    assert (engine["path"], engine["saved_quantization"]) == ("padded", "compressed-tensors")
    with pytest.raises(LoadError, match="cannot be given w8a8 too"):
        load(saved, quantization="w8a8")


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "saved quantized as awq.*(gptqmodel|autoawq)"),
        ({"quant_method": "novel"}, "saved quantized as novel.*Unknown quantization type"),
        ({"bits": 4}, "quantization_config in config.json is not understood"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "not understood.*block of 0"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "fits neither rows nor the blocks"),
    ],
)
def test_a_format_that_cannot_be_read_is_named(tmp_path, in_blocks, declared, message):
    folder = shutil.copytree(in_blocks[declared.get("quant_method") != "fp8"], tmp_path / "model")
    with pytest.raises(LoadError, match=message):
        load(edit_config(folder, quantization_config=declared))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{DOWN}_scale_inv"), f"no scales: {DOWN}"),
        (lambda t: t.update({"score.weight": t["score.weight"].to(FP8)}), "no scales: score.weight"),
        (lambda t: t.update({DOWN: t[DOWN].float()}), "not understood: .*down_proj.weight_scale_inv"),
        (lambda t: t[f"{DOWN}_scale_inv"].fill_(torch.nan), "not all finite"),
    ],
)
def test_bytes_are_never_read_as_numbers(tmp_path, in_blocks, edit, message):
    with pytest.raises(LoadError, match=message):
        load(edit_weights(shutil.copytree(in_blocks[0], tmp_path / "model"), edit))

"""Language models whose tensors transformers wraps or renames, alone and under adapters."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rewardserve.models import load
from rewardserve.models.checkpoints.families import open_family
from rewardserve.models.engine.weights.quantization import SavedLinear
from tests.models.checkpoints.test_quantized import save_in_blocks
from tests.support.models.checkpoints import save_language_model
from tests.support.models.decoders import FORKING, VARIANTS, tiny_config
from tests.support.models.heads import PAIRS, chat_ids
from tests.support.models.tokenizers import chat_tokenizer

PROMPT = [{"role": "user", "content": PAIRS[0][0]}]


def save_multimodal(folder, name):
    model_type, *_, config = (VARIANTS | FORKING)[name]
    config = tiny_config(model_type, **config | {"text_config": config["text_config"] | {"vocab_size": 512}})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def save_tuned(folder, model):
    config = LoraConfig(target_modules=r".*(?<!experts)\.up_proj", init_lora_weights=False)
    tuned = get_peft_model(model, config).eval()
    tuned.save_pretrained(folder)
    return tuned


@torch.no_grad()
def assert_serves_as(folder, expected_model, base):
    """Compares the response's log-probability, and the logits from which a judge would write."""
    ids = torch.tensor(chat_ids(base)[:1])
    start = len(chat_tokenizer().apply_chat_template(PROMPT, add_generation_prompt=True)["input_ids"])
    logits = expected_model(input_ids=ids).logits
    chosen = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    with load(folder, kind="logprob") as model:  # The template's last newline is no part of the response.
        assert model.score(PAIRS[:1]).scores == pytest.approx([chosen[start - 1 : -1].sum().item()], abs=1e-3)
        assert model.describe()["engine"]["path"] != "padded"
    generating = open_family(str(folder), name="language-model").load_language_model()
    torch.testing.assert_close(generating(input_ids=ids).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["ministral3-multimodal", "qwen3.5-moe-multimodal"])
def test_text_that_was_saved_in_fp8_can_stay_so_under_any_wrapper(tmp_path, name):
    wide = save_multimodal(tmp_path / "wide", name)
    saved, _ = save_in_blocks(shutil.copytree(wide, tmp_path / "saved"), wide, ("o_proj.weight",))
    family, ids = open_family(str(saved), name="language-model"), torch.tensor(chat_ids(wide)[:1])
    plain = AutoModelForImageTextToText.from_pretrained(wide).requires_grad_(False)
    for load_part, expected in [(family.load_model, plain.model), (family.load_language_model, plain)]:
        kept = load_part(keep_quantized=True)
        layers = {type(layer) for path, layer in kept.named_modules() if path.endswith("self_attn.o_proj")}
        assert layers == {SavedLinear}
        torch.testing.assert_close(kept(input_ids=ids)[0], expected(input_ids=ids)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gpt_neox", "rwkv"])
def test_an_output_layer_may_be_saved_under_another_name_than_lm_head(tmp_path, model_type):
    save_language_model(tmp_path, model_type)
    assert_serves_as(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)


def test_ministral_3_is_a_language_model(tmp_path):
    save_multimodal(tmp_path, "ministral3-multimodal")
    assert_serves_as(tmp_path, AutoModelForImageTextToText.from_pretrained(tmp_path), tmp_path)


@pytest.mark.parametrize("trained_as", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_fits_whether_or_not_it_was_trained_beside_the_vision_tower(tmp_path, trained_as):
    base = save_multimodal(tmp_path / "base", "qwen3.5-moe-multimodal")
    assert_serves_as(tmp_path / "lora", save_tuned(tmp_path / "lora", trained_as.from_pretrained(base)), base)


def test_an_adapter_with_the_names_of_an_earlier_transformers_fits(tmp_path):
    base = save_multimodal(tmp_path / "base", "gemma3-multimodal")
    tuned = save_tuned(tmp_path / "lora", AutoModelForImageTextToText.from_pretrained(base))
    file = tmp_path / "lora" / "adapter_model.safetensors"
    earlier = {
        f"base_model.model.language_model.model.layers.{name.partition('.layers.')[2]}": tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(earlier, file)
    assert_serves_as(tmp_path / "lora", tuned, base)

"""A `score.weight` on a backbone for which transformers has no classifier class."""

import json

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from rewardserve.models import LoadError, load
from tests.support.models.checkpoints import edit_weights
from tests.support.models.decoders import FORKING, VARIANTS, tiny_config
from tests.support.models.tokenizers import chat_tokenizer

PAIRS = [("why is the sky blue " * 20, answer) for answer in ("light", "banana", "it is not " * 6)]
CASES = {  # name: (the class that a trainer would have written, backend)
    "gemma4": ("Gemma4TextForSequenceClassification", "packed"),
    "gemma4-multimodal": ("Gemma4ForSequenceClassification", "packed"),
    "qwen3.5-moe": ("Qwen3_5MoeForSequenceClassification", "forked"),
    "qwen3.5-moe-multimodal": ("Qwen3_5MoeForSequenceClassification", "forked"),
    "mamba2": ("Mamba2ForSequenceClassification", "forked"),
}


def save_with_head(folder, name, saved_by, **tensors):
    model_type, *_, overrides = (VARIANTS | FORKING)[name]
    config, tokenizer = tiny_config(model_type, **overrides), chat_tokenizer()
    assert model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    text = config.get_text_config()
    text.vocab_size = text.vocab_size_per_layer_input = 512
    text.pad_token_id = tokenizer.pad_token_id
    torch.manual_seed(0)
    model_class = AutoModelForImageTextToText if "multimodal" in name else AutoModelForCausalLM
    model_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    head = 0.1 * torch.randn(1, 192)

    def swap_head(stored):
        stored.pop("lm_head.weight", None)
        stored.update({"score.weight": head} | tensors)

    edit_weights(folder, swap_head)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": [saved_by]}))
    return tokenizer, head


@pytest.mark.parametrize("name", CASES)
def test_it_scores_as_the_head_on_the_last_state(tmp_path, name):
    saved_by, backend = CASES[name]
    tokenizer, head = save_with_head(tmp_path, name, saved_by, **{"mtp.fc.weight": torch.ones(2, 2)})
    with load(tmp_path, dtype="float32") as model:
        assert model.backbones[0].info.path == backend
        scores = model.score(PAIRS).scores
    plain, expected = AutoModel.from_pretrained(tmp_path, dtype=torch.float32), []
    for prompt, response in PAIRS:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        expected.append((head @ plain(ids).last_hidden_state[0, -1]).item())
    assert scores == pytest.approx(expected, abs=2e-4)
    assert abs(scores[0] - scores[1]) > 1e-3


@pytest.mark.parametrize(
    ("saved_by", "tensors", "message"),
    [
        ("MeanPooledRewardModel", {}, "set layout to classifier"),
        ("Gemma4ForSequenceClassification", {"score.bias": torch.ones(1)}, "not understood: score.bias"),
        ("Gemma4ForSequenceClassification", {"score.weight": torch.ones(1, 7)}, "states of width 192"),
    ],
)
def test_a_head_that_may_be_read_otherwise_is_refused(tmp_path, saved_by, tensors, message):
    save_with_head(tmp_path, "gemma4", saved_by, **tensors)
    with pytest.raises(LoadError, match=message):
        load(tmp_path)

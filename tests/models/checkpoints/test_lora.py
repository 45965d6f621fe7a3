import os
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import (
    AutoModelForTokenClassification,
)

from rewardserve.models import LoadError, load
from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.families import open_family
from rewardserve.models.kinds import parse_settings
from rewardserve.models.loading import build
from rewardserve.models.offline.check.reference import load_plain
from rewardserve.models.runtime.resources import Resources
from tests.support.models.adapters import save_adapter
from tests.support.models.checkpoints import reference_scores, save_classifier, save_language_model
from tests.support.models.heads import PAIRS, WIDTH, chat_ids, edit_config, last_scores, named, seeded
from tests.support.models.tokenizers import chat_tokenizer


def peft_scores(model, inputs):
    return [model(torch.tensor([ids])).logits.item() for ids in inputs]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, peft_scores(save_adapter(folder, base), chat_ids(base))


@pytest.fixture
def adapter(tmp_path, saved):
    return shutil.copytree(saved[0], tmp_path / "adapter")


def test_adapters_and_their_base_share_one_copy_of_the_weights(tmp_path):
    base, resources = save_classifier(tmp_path / "base"), Resources()
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 1}}
    tuned = {
        "one": save_adapter(tmp_path / "one", base, target_modules=["q_proj", "v_proj"]),
        "two": save_adapter(tmp_path / "two", base, seed=1, use_rslora=True, **patterns),
    }
    expected = {name: peft_scores(model, chat_ids(base)) for name, model in tuned.items()}
    expected["base"] = reference_scores(base, PAIRS)
    models = {name: build(parse_settings({"path": tmp_path / name}), resources) for name in expected}
    assert all(model.backbones[0].shares_weights(models["base"].backbones[0]) for model in models.values())
    assert len({model.fingerprint for model in models.values()}) == 3
    for _ in range(2):  # The second round finds the others' prompts in the cache.
        for name, model in models.items():
            assert model.score(PAIRS).scores == pytest.approx(expected[name], abs=1e-4)
    models["base"].close()
    models["one"].close()
    with models["two"] as last:
        assert last.score(PAIRS).scores == pytest.approx(expected["two"], abs=1e-4)


def test_an_adapter_brings_the_head_that_its_base_lacks(saved):
    folder, expected = saved
    with load(folder) as fast, load_plain({"path": folder}) as plain:
        assert fast.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)
        assert plain.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)


def test_what_trls_reward_trainer_saves_scores_as_it_did_in_training(tmp_path):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    tokenizer = chat_tokenizer("llama3", pad_token=None)
    tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'today'")
    base = save_language_model(tmp_path / "base", tokenizer=tokenizer)
    trainer = RewardTrainer(
        str(base),
        RewardConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_list([{"chosen": "yes", "rejected": "no"}]),
        peft_config=LoraConfig(task_type="SEQ_CLS", init_lora_weights=False),
    )
    trainer.save_model(str(tmp_path / "adapter"))
    expected = peft_scores(trainer.model.eval(), chat_ids(base))
    with load(tmp_path / "adapter", dtype="float32") as model:
        assert model.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("pad", ["<|eot_id|>", None])
def test_a_pad_that_no_config_gives_is_that_of_the_bases_tokenizer(tmp_path, pad):
    tokenizer = chat_tokenizer("llama3", pad_token=pad)
    base = save_language_model(tmp_path / "base", tokenizer=tokenizer, pad_token_id=None)
    tuned = save_adapter(tmp_path / "adapter", base)
    tuned.config.pad_token_id = tokenizer.pad_token_id
    with load(tmp_path / "adapter") as model:
        assert model.score(PAIRS).scores == pytest.approx(peft_scores(tuned, chat_ids(base)), abs=1e-4)
        assert ("very last token" in "".join(model.describe()["notes"])) == (pad is None)


def test_a_token_classifiers_adapter_is_a_process_model(tmp_path, base):
    torch.manual_seed(0)
    config = LoraConfig(task_type="TOKEN_CLS", init_lora_weights=False)
    tuned = get_peft_model(AutoModelForTokenClassification.from_pretrained(base, num_labels=2), config).eval()
    tuned.save_pretrained(tmp_path)
    ids = [token for text in ("why", "it is", "\n") for token in chat_tokenizer().encode(text)]
    expected = tuned(torch.tensor([ids])).logits[0, -1].softmax(0)[1].item()
    with load(tmp_path) as model:
        assert model.score([("why", "it is")]).scores == pytest.approx([expected], abs=1e-4)


def test_a_language_models_adapter_needs_a_value_head_beside_it(tmp_path, base):
    tuned, head = save_adapter(tmp_path, base, "CAUSAL_LM"), seeded(nn.Linear(WIDTH, 1))
    with pytest.raises(LoadError, match="no trained reward head"):
        load(tmp_path)
    ids = torch.tensor(chat_ids(base)[:1])
    generator = open_family(str(tmp_path), name="language-model").load_language_model()
    torch.testing.assert_close(generator(ids).logits, tuned(ids).logits, atol=1e-4, rtol=0)

    torch.save(named("v_head.summary", head), tmp_path / "pytorch_model.bin")
    expected = last_scores(tuned.base_model.model.model, head, chat_ids(base))
    with load(tmp_path) as model:
        assert model.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora set to True"),
        ({"bias": "all"}, "bias set to 'all'"),
        ({"modules_to_save": ["embed_tokens"]}, "not understood: model.embed_tokens.weight"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "not understood: .*lora_embedding_A"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights set to 'pissa'"),
        ({"layer_replication": [[0, 2], [0, 1]]}, "layer_replication"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused(tmp_path, base, config, message):
    save_adapter(tmp_path, base, **config)
    with pytest.raises(LoadError, match=f"{message}.*merge_and_unload"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type set to 'IA3'"),
        ({"use_something_new": True}, "use_something_new"),
        ({"base_model_name_or_path": None}, "does not give base_model_name_or_path"),
        ({"base_model_name_or_path": "./moved"}, "the base .* there is no folder ./moved"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(adapter, settings, message):
    with pytest.raises(LoadError, match=message):
        load(edit_config(adapter, "adapter_config.json", **settings))


def test_an_adapter_with_half_a_layer_is_refused(adapter):
    file = adapter / "adapter_model.safetensors"
    kept = {
        name: each.clone() for name, each in load_file(file).items() if "0.mlp.up_proj.lora_B" not in name
    }
    save_file(kept, file)
    with pytest.raises(LoadError, match=r"lacks .*up_proj\.lora_B"):
        load(adapter)


def test_an_adapter_on_each_expert_is_refused_with_advice(adapter):
    file = adapter / "adapter_model.safetensors"
    renamed = {
        name.replace(".mlp.", ".mlp.experts.0."): each.clone() for name, each in load_file(file).items()
    }
    save_file(renamed, file)
    with pytest.raises(LoadError, match=r"LoRA on experts.*merge_and_unload"):
        load(adapter)


def test_an_adapter_for_another_base_is_refused(tmp_path, adapter):
    other = save_language_model(tmp_path / "other", intermediate_size=96)
    with pytest.raises(LoadError, match="fit no linear layer"):
        load(edit_config(adapter, "adapter_config.json", base_model_name_or_path=str(other)))


def test_base_model_names_a_base_that_has_moved(tmp_path):
    base, folder = save_language_model(tmp_path / "base"), tmp_path / "adapter"
    expected = peft_scores(save_adapter(folder, base), chat_ids(base))
    with load(folder) as before:
        moved = base.rename(tmp_path / "moved")
        with pytest.raises(LoadError, match="If it has moved, set base_model"):
            load(folder)
        with load(folder, base_model=moved) as after:
            assert after.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)
            assert (after.fingerprint, after.describe()["base_model"]) == (before.fingerprint, str(moved))
        with load(folder, base_model=save_language_model(tmp_path / "other", seed=1)) as other:
            assert other.fingerprint != before.fingerprint
    with pytest.raises(LoadError, match="the base that base_model names cannot be used"):
        load(folder, base_model=base)
    with pytest.raises(LoadError, match="base_model is for a LoRA adapter"):
        load(moved, base_model=moved)


def test_files_that_are_overwritten_in_place_are_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("rewardserve.models.checkpoints.digests._CLOCK_TICK_SECONDS", 0)
    base, folder = save_language_model(tmp_path / "base"), tmp_path / "adapter"
    save_adapter(folder, base)
    before, template = open_family(str(folder)), base / "chat_template.jinja"
    swapped, times = before.tokenizer.chat_template.replace("im_start", "im_begin"), template.stat()
    assert swapped != before.tokenizer.chat_template
    template.write_text(swapped)
    os.utime(template, ns=(times.st_atime_ns, times.st_mtime_ns))
    edit_config(base, rms_norm_eps=0.5)
    after = open_family(str(folder))
    assert (after.tokenizer.chat_template, after.config.rms_norm_eps) == (swapped, 0.5)


def test_adapters_read_their_tokenizer_once_and_keep_their_own_settings(tmp_path, base, saved, monkeypatch):
    reads, read = [], Checkpoint.load_tokenizer
    monkeypatch.setattr(
        Checkpoint, "load_tokenizer", lambda *given, **how: reads.append(1) or read(*given, **how)
    )
    folders = [shutil.copytree(saved[0], tmp_path / name) for name in "abc"]
    for folder, word in zip(folders, ("<shared>", "<shared>", "<own>"), strict=True):
        tokenizer = chat_tokenizer("llama3")
        tokenizer.add_tokens([word])
        tokenizer.save_pretrained(folder)
    bare = open_family(str(folders[0]), add_special_tokens=False, template_source="")
    usual, other = (open_family(str(folder)) for folder in folders[1:])
    assert len(reads) == 2
    assert usual.tokenizer.chat_template
    assert not bare.tokenizer.chat_template
    assert usual.tokenizer.encode("a") == [usual.tokenizer.bos_token_id, *bare.tokenizer.encode("a")]
    assert "<own>" in other.tokenizer.get_vocab().keys() - usual.tokenizer.get_vocab().keys()

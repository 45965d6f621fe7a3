import copy
import gc
import threading

import numpy as np
import pytest
import torch

from rewardserve.models.core.errors import LoadError, ModelFault
from rewardserve.models.engine.architectures import TREE_BACKENDS
from rewardserve.models.engine.inputs import Adapter, EngineInput
from rewardserve.models.engine.runners.fused import FusedDecoder
from tests.support.models.decoders import (
    VARIANTS,
    WINDOW,
    assert_matches_plain,
    backbone_of,
    group,
    plain_states,
    random_tree,
    run_on,
    tiny_decoder,
    variant,
    with_random_adapter,
)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_family_matches_plain_transformers_past_its_window(name):
    model = variant(name)
    backbone = backbone_of(model, max_batch_tokens=200)
    assert backbone.info.path == VARIANTS[name][1], backbone.info.notes
    earlier, reports = [], []
    backbone.observers.append(reports.append)
    for seed in range(3):
        sequences = random_tree(seed, stems=earlier)
        earlier += [one.token_ids for one in sequences]
        assert max(map(len, sequences)) > 3 * WINDOW
        assert assert_matches_plain(backbone, model, sequences).computed_tokens < sum(map(len, sequences))
    assert sum(report.cached_tokens for report in reports) > 3 * WINDOW


@pytest.mark.parametrize("seed", range(4))
def test_a_small_cache_never_changes_a_result_whatever_batches_fail_halfway(seed, monkeypatch):
    chance, run_layer = np.random.default_rng(seed), FusedDecoder._run_layer
    model = tiny_decoder("llama")
    backbone = backbone_of(model, max_batch_tokens=120, prefix_cache_mb=1)
    reports, failures = [], []
    backbone.observers.append(reports.append)

    def unreliable(self, index, *rest):
        if index and chance.random() < 0.05:
            failures.append(index)
            raise MemoryError
        return run_layer(self, index, *rest)

    monkeypatch.setattr(FusedDecoder, "_run_layer", unreliable)
    earlier = []
    for turn in range(20):
        sequences = random_tree(100 * seed + turn, stems=earlier[-12:])
        earlier += [one.token_ids for one in sequences]
        for one, output in zip(sequences, run_on(backbone, sequences).outputs, strict=True):
            if not isinstance(output, ModelFault):
                np.testing.assert_allclose(output, plain_states(model, [one]), atol=1e-4, rtol=0)
    assert failures
    assert sum(report.cached_tokens for report in reports) > 1000


def test_every_packed_family_is_tested_above():
    assert {model_type for model_type, _, _ in VARIANTS.values()} == set(TREE_BACKENDS)


def test_what_looks_both_ways_runs_padded_and_says_why():
    model = tiny_decoder("gemma3_text", use_bidirectional_attention=True)
    backbone = backbone_of(model)
    assert backbone.info.path == "padded"
    assert "both ways" in backbone.info.notes[0]
    assert_matches_plain(backbone, model, random_tree(0) + group(88, 2) + group(95, 2))


def test_a_prefix_tree_that_disagrees_at_start_is_not_used(monkeypatch):
    right = FusedDecoder.run
    monkeypatch.setattr(FusedDecoder, "run", lambda self, placed: right(self, placed) * 1.01)
    model = variant("llama")
    backbone = backbone_of(model)
    assert backbone.info.path == "forked"
    assert "failed its start-up check" in backbone.info.notes[0]
    assert_matches_plain(backbone, model, random_tree(0))


def test_without_a_compiler_it_says_so_and_scores_the_same(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = variant("qwen3")
    backbone = backbone_of(model)
    assert (backbone.info.path, backbone.info.kernels["layers"]) == ("fused", "torch")
    assert "no C++ compiler" in backbone.info.notes[0]
    assert_matches_plain(backbone, model, random_tree(0))


def test_a_prompt_is_computed_once_across_batches_and_calls():
    model, sequences = variant("llama"), group(1500, 64)
    backbone = backbone_of(model, max_batch_tokens=128)
    assert run_on(backbone, sequences[:60]).computed_tokens == 1500 + 60 * 10
    assert [assert_matches_plain(backbone, model, [one]).computed_tokens for one in sequences[60:]] == [
        10
    ] * 4


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_identical_inputs_are_computed_once(model_type):
    backbone = backbone_of(tiny_decoder(model_type), max_batch_tokens=16, prefix_cache_mb=0)
    result = run_on(backbone, group(40, 1) * 100)
    assert result.computed_tokens == 50
    assert len(np.unique(np.concatenate(result.outputs), axis=0)) == 1


@pytest.mark.parametrize("model_type", ["llama", "gemma", "stablelm"])
def test_adapters_share_weights_but_never_a_prefix(model_type):
    model = tiny_decoder(model_type)
    backbone = backbone_of(model)
    choices = [(None, model), with_random_adapter(model, 1), with_random_adapter(model, 2)]
    for plain in group(40, 2):  # the second finds all three versions of its prompt in the cache
        sequences = [EngineInput(plain.token_ids, plain.positions, adapter=adapter) for adapter, _ in choices]
        for output, (_, merged) in zip(run_on(backbone, sequences).outputs, choices, strict=True):
            np.testing.assert_allclose(output, plain_states(merged, [plain]), atol=1e-4)
    with pytest.raises(LoadError, match="fit no linear layer"):
        backbone.check_adapter(Adapter({"layers.0.mlp.up_proj": (torch.ones(4, 7), torch.ones(256, 4))}))


def test_with_no_cache_a_prompt_beyond_the_budget_is_still_shared_within_a_call():
    backbone = backbone_of(variant("llama"), max_batch_tokens=64, prefix_cache_mb=0)
    assert run_on(backbone, group(300, 20)).computed_tokens == 300 + 20 * 10


def test_a_backbone_that_is_dropped_lets_its_thread_and_weights_go():
    before = set(threading.enumerate())
    backbone = backbone_of(variant("llama"))
    (thread,) = set(threading.enumerate()) - before
    del backbone
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_heads_get_their_own_rows_and_the_following_ids():
    backbone, ids = backbone_of(variant("llama")), [5, 6, 7]
    following, states = run_on(
        backbone, [EngineInput(ids, [2, 0], lambda _, ids: ids[:, None]), EngineInput(ids, [1])]
    ).outputs
    assert following.tolist() == [[-1], [6]]
    assert states.shape == (1, 192)


def test_a_nan_does_not_spread_to_items_that_share_its_prefix():
    model = variant("llama")
    model.embed_tokens.weight[6] = torch.nan  # a token that the start-up check does not use
    prompt = list(range(10, 50))
    bad, good, later = (EngineInput([*prompt, token, 9], [41]) for token in (6, 7, 8))
    backbone = backbone_of(model)
    assert backbone.info.path == "fused"
    fault, states = run_on(backbone, [bad, good]).outputs
    assert fault.code == "non_finite"
    np.testing.assert_allclose(states, plain_states(model, [good]), atol=1e-4)
    assert_matches_plain(backbone, model, [later])


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_deterministic_scores_are_bit_identical_in_any_company(name):
    backbone = backbone_of(variant(name), deterministic=True)
    sequences = group(70, 3)
    alone = run_on(backbone, sequences[1:2]).outputs[0]
    for seed in range(3):
        assert run_on(backbone, sequences + random_tree(seed)).outputs[1].tobytes() == alone.tobytes()


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_bfloat16_is_closer_to_float32_than_transformers_bfloat16_is(name):
    model, sequences = variant(name), random_tree(0, count=4, longest_branch=40)
    narrow = copy.deepcopy(model)
    for wide, rounded in zip(model.parameters(), narrow.parameters(), strict=True):
        rounded.data = wide.data.bfloat16()
        wide.data = rounded.data.float()
    exact = plain_states(model, sequences)
    backbone = backbone_of(model, dtype="bfloat16")
    assert backbone.info.path != "padded"
    ours = np.concatenate(run_on(backbone, sequences).outputs)
    assert np.abs(ours - exact).mean() < 0.8 * np.abs(plain_states(narrow, sequences) - exact).mean()


@pytest.mark.parametrize("name", ["qwen2", "gemma"])
def test_int8_weights_equal_a_model_whose_weights_were_rounded(name):
    model = variant(name)
    backbone = backbone_of(model, quantization="int8-weights")
    assert backbone.info.path == VARIANTS[name][1]
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            step = layer.weight.abs().amax(1, keepdim=True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)
    assert_matches_plain(backbone, model, random_tree(0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "needs 100 NVIDIA GPU"),
        ({"gpus": 2}, "the device is cpu"),
        ({"quantization": "fp8"}, "fp8 needs an NVIDIA GPU"),
        ({"dtype": "half"}, "dtype must be one of"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(LoadError, match=message):
        backbone_of(variant("llama"), **settings)

"""With `deterministic`, an output has the same bits alone, in any batch, in pieces and from the cache."""

import shutil

import numpy as np
import pytest
import torch

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.runners.log_probs import NextTokenLogProbs
from tests.support.models.decoders import (
    VOCABULARY,
    backbone_of,
    group,
    random_tree,
    run_on,
    tiny_decoder,
    variant,
    with_random_adapter,
)

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")

WEIGHT = torch.randn(VOCABULARY, 192, generator=torch.Generator().manual_seed(0))
HEADS = [
    lambda states, _: states,
    lambda states, _: torch.sigmoid(states @ WEIGHT[:1].T / 9),
    NextTokenLogProbs(WEIGHT, None, torch.tanh),
]


def bits(backbone, sequences):
    return [output.tobytes() for output in run_on(backbone, sequences).outputs]


def watched(model, **settings):
    backbone, reports = backbone_of(model, deterministic=True, **settings), []
    backbone.observers.append(reports.append)
    return backbone, reports


@pytest.mark.parametrize("name", ["llama-biased", "mistral", "qwen2", "qwen3"])
def test_batching_sharing_the_cache_and_cuts_change_no_bit(name):
    model = variant(name)
    sequences = random_tree(0, count=12, longest_branch=110)
    sequences += [EngineInput([*sequences[0].token_ids, *range(128), *range(128), 5], range(259))]
    for number, sequence in enumerate(sequences[::-1]):
        sequence.head = HEADS[(number + 2) % 3]
    uncached = backbone_of(model, deterministic=True, prefix_cache_mb=0)
    alone = [bits(uncached, [sequence])[0] for sequence in sequences]
    for budget in (4096, 53):
        backbone, reports = watched(model, max_batch_tokens=budget)
        assert backbone.info.notes == ()
        assert bits(backbone, sequences) == alone
        assert bits(backbone, sequences[::-2]) == alone[::-2]
        assert max(report.items for report in reports) > 1
        assert reports[-1].cached_tokens or reports[-2].cached_tokens


def test_the_number_of_threads_changes_no_bit():
    backbone, usual = backbone_of(variant("qwen3"), deterministic=True), torch.get_num_threads()
    seen = []
    try:
        for threads in (1, 2):
            backbone.sleep()  # A thread keeps the number that it began with, and waking starts another.
            torch.set_num_threads(threads)
            backbone.wake()
            probe = EngineInput([1], [0], lambda states, _: 0 * states + torch.get_num_threads())
            assert run_on(backbone, [probe]).outputs[0][0, 0] == threads
            seen.append(bits(backbone, random_tree(1)))
    finally:
        torch.set_num_threads(usual)
    assert seen[0] == seen[1]


def test_a_prompt_is_computed_once():
    assert run_on(watched(variant("llama"))[0], group(100, 8)).computed_tokens == 100 + 8 * 10


def test_a_head_gives_the_same_values_as_without_the_setting():
    model, ids = variant("llama"), group(290, 1)[0].token_ids
    sequences = [EngineInput(ids, positions, HEADS[2]) for positions in (range(298, -1, -1), [7, 200, 7])]
    found, expected = (
        np.concatenate(run_on(backbone_of(model, **settings), sequences).outputs)
        for settings in ({"deterministic": True, "max_batch_tokens": 70}, {})
    )
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_inputs_under_an_adapter_run_alone_and_whole():
    model, sequences = variant("llama"), group(70, 3)
    backbone, reports = watched(model, max_batch_tokens=50)
    adapted = backbone.under(with_random_adapter(model, 1)[0])
    assert "under an adapter" in adapted.info.notes[0]
    assert bits(adapted, sequences)[1:2] == bits(adapted, sequences[1:2])
    assert [(report.items, report.computed_tokens) for report in reports] == [(1, 80)] * 4


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("gemma", {}, {}),
        ("llama", {}, {"dtype": "bfloat16"}),
        ("llama", {}, {"quantization": "int8-weights"}),
        ("llama", {"intermediate_size": 250}, {}),
    ],
)
def test_kernels_that_cannot_promise_it_take_one_input_a_batch_and_say_so(model_type, config, settings):
    backbone, reports = watched(tiny_decoder(model_type, **config), max_batch_tokens=25, **settings)
    assert any("do not sum in a fixed order" in note for note in backbone.info.notes)
    run_on(backbone, group(30, 2))
    assert [(report.items, report.computed_tokens) for report in reports] == [(1, 40)] * 2


def test_kernels_that_break_their_promise_are_caught_at_the_start(monkeypatch):
    gate = NativeKernels.gate
    monkeypatch.setattr(
        NativeKernels, "gate", lambda *given: gate(*given) * (1 + 1e-6 * (len(given[1]) > 100))
    )
    backbone, reports = watched(variant("llama"))
    assert "gave other bits in another batch" in backbone.info.notes[0]
    run_on(backbone, group(30, 2))
    assert [(report.items, report.computed_tokens) for report in reports] == [(1, 40)] * 2

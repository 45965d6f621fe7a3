import gc

import numpy as np
import pytest
import torch
from transformers.cache_utils import Cache

from rewardserve.models.core.errors import ModelFault
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.prefix.stems import Snapshot
from rewardserve.models.engine.runners.resumable import ResumableModel
from tests.support.models.decoders import (
    FORKING,
    assert_matches_plain,
    backbone_of,
    group,
    plain_states,
    random_tree,
    run_on,
    variant,
    with_random_adapter,
)


@pytest.fixture(scope="module")
def hybrid():
    return variant("qwen3.5")


@pytest.mark.parametrize("name", FORKING)
def test_each_family_matches_plain_transformers_from_forks_and_the_cache(name):
    model = variant(name)
    backbone = backbone_of(model, max_batch_tokens=200)
    assert backbone.info.path == "forked", backbone.info.notes
    reports = []
    backbone.observers.append(reports.append)
    first, *others = group(130, 4)
    one_token = EngineInput(first.token_ids[:131], [130], reusable=130)
    assert assert_matches_plain(backbone, model, [first]).computed_tokens == 140
    assert assert_matches_plain(backbone, model, [*others, one_token]).computed_tokens == 31
    assert assert_matches_plain(backbone, model, [one_token]).computed_tokens == 1
    assert reports[-1].cached_tokens == 130
    assert_matches_plain(backbone, model, random_tree(0, count=6, stems=[first.token_ids]))


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_no_mix_of_branches_reads_and_failures_changes_a_result(hybrid, cache_mb, monkeypatch):
    backbone = backbone_of(hybrid, max_batch_tokens=150, prefix_cache_mb=cache_mb)
    chance, run, failures = np.random.default_rng(0), ResumableModel.run, []

    def unreliable(*given):
        result = run(*given)
        if chance.random() < 0.06:
            failures.append(True)
            raise MemoryError
        return result

    monkeypatch.setattr(ResumableModel, "run", unreliable)
    earlier, scored = [], 0
    for seed in range(6):
        sequences = random_tree(seed, stems=earlier[-6:])
        earlier += [one.token_ids for one in sequences]
        for one, output in zip(sequences, run_on(backbone, sequences).outputs, strict=True):
            if not isinstance(output, ModelFault):
                np.testing.assert_allclose(output, plain_states(hybrid, [one]), atol=1e-4, rtol=0)
                scored += 1
    assert failures
    assert scored > 40


def test_responses_that_are_read_from_the_prompts_last_token_still_share_it(hybrid):
    sequences = [EngineInput(one.token_ids, range(99, 109), reusable=100) for one in group(100, 8)]
    assert assert_matches_plain(backbone_of(hybrid), hybrid, sequences).computed_tokens == 99 + 8 * 11


def test_prompts_fork_from_a_shared_system_prompt(hybrid):
    system = group(200, 1)[0].token_ids
    sequences = [
        EngineInput([*system, *one.token_ids], [319], reusable=310)
        for seed in (1, 2, 3)
        for one in group(100, 3, seed=seed)
    ]
    result = assert_matches_plain(backbone_of(hybrid), hybrid, sequences)
    assert result.computed_tokens == 210 + 3 * (100 + 3 * 10)


def test_an_adapter_never_continues_from_anothers_state(hybrid):
    backbone = backbone_of(hybrid)
    for adapter, merged in [(None, hybrid), *(with_random_adapter(hybrid, seed) for seed in (1, 2))]:
        adapted = backbone.under(adapter) if adapter else backbone
        assert assert_matches_plain(adapted, merged, group(100, 3)).computed_tokens == 130


def test_with_no_cache_a_call_holds_few_snapshots_and_leaves_none(hybrid):
    backbone = backbone_of(hybrid, max_batch_tokens=128, prefix_cache_mb=0)
    gc.collect()

    def held():
        return sum(type(each) is Snapshot for each in gc.get_objects())

    before, counts = held(), []
    backbone.observers.append(lambda _: counts.append(held() - before))
    run_on(backbone, [one for seed in range(4) for one in group(100, 4, seed=seed)])
    assert (max(counts), counts[-1]) == (1, 0)


def test_deterministic_scores_come_from_no_fork(hybrid):
    backbone, sequences = backbone_of(hybrid, deterministic=True), group(100, 3)
    assert backbone.info.path == "padded"
    alone = run_on(backbone, sequences[1:2]).outputs[0]
    assert run_on(backbone, sequences).outputs[1].tobytes() == alone.tobytes()


def test_a_fork_that_disagrees_at_start_is_not_used(hybrid, monkeypatch):
    reorder = Cache.reorder_cache

    def lossy(cache, rows):
        reorder(cache, rows)
        cache.layers[1].values *= 0.9

    monkeypatch.setattr(Cache, "reorder_cache", lossy)
    backbone = backbone_of(hybrid)
    assert backbone.info.path == "padded"
    assert "differs from plain transformers" in backbone.info.notes[0]
    assert_matches_plain(backbone, hybrid, group(100, 3))


def test_a_lost_recurrent_state_is_noticed_within_the_tolerance_of_bfloat16(hybrid, monkeypatch):
    monkeypatch.setattr(Cache, "get_recurrent_state", lambda *_, **__: None)
    backbone = backbone_of(hybrid, dtype="bfloat16")
    assert backbone.info.path == "padded"
    assert "ignores its recurrent_states" in backbone.info.notes[0]


@pytest.mark.parametrize(("shift", "backend"), [(0, "forked"), (-72, "padded")])
def test_in_bfloat16_a_fork_passes_but_not_with_wrong_positions(shift, backend, monkeypatch):
    run = ResumableModel.run
    monkeypatch.setattr(
        ResumableModel, "run", lambda self, ids, state, start: run(self, ids, state, max(start + shift, 0))
    )
    assert backbone_of(variant("bamba"), dtype="bfloat16").info.path == backend


def test_an_image_does_not_shift_the_positions_of_later_text():
    model = variant("qwen3.5-moe-multimodal")
    model.config.image_token_id = 127
    backbone, ids = backbone_of(model), [5, *[127] * 4, 6]
    image = {
        "pixel_values": torch.ones(16, 3 * 2 * 16 * 16),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (torch.tensor([ids]) == 127).long(),
    }
    seen = run_on(backbone, [EngineInput(ids, [5], model_kwargs=image)]).outputs[0]
    assert assert_matches_plain(backbone, model, group(100, 3)).computed_tokens == 130
    np.testing.assert_allclose(seen[0], model(torch.tensor([ids]), **image)[0][0, 5], atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "window-in-mask", "rwkv"])
@pytest.mark.parametrize("reads", [[409], range(150, 410), [300, 5, 300]], ids=["last", "many", "unordered"])
def test_a_long_input_is_computed_once_in_batches_within_the_budget(name, reads):
    model, reports = variant(name), []
    backbone = backbone_of(model, max_batch_tokens=64, prefix_cache_mb=0)
    backbone.observers.append(reports.append)
    long = EngineInput(group(400, 1)[0].token_ids, reads, reusable=200)
    assert max(reads) < assert_matches_plain(backbone, model, [long]).computed_tokens <= 410
    assert max(report.computed_tokens for report in reports) == 64


def test_a_short_call_and_its_failure_come_between_the_pieces_of_a_long_one(hybrid):
    backbone = backbone_of(hybrid, max_batch_tokens=64, prefix_cache_mb=0)
    long, reports, calls, done_after = group(600, 3), [], [], []

    def failing_head(states, next_ids):
        raise MemoryError

    def interrupt(report):
        reports.append(report)
        if len(reports) == 2:
            for short in (EngineInput([1, 2], [1], failing_head), EngineInput([3, 4], [1])):
                calls.append(backbone._scheduler.submit([short]))
            calls[1].add_done_callback(lambda _: done_after.append(len(reports)))

    backbone.observers.append(interrupt)
    assert assert_matches_plain(backbone, hybrid, long).computed_tokens == 630
    assert calls[0].result().outputs[0].code == "out_of_memory"
    assert done_after[0] <= 4

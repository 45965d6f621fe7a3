import json
import pickle
import random

import numpy as np
import pytest

from rewardserve.serve.config.monitor import MonitorSettings
from rewardserve.serve.monitor import run as limits
from rewardserve.serve.monitor.observations import GoldScore, Source
from rewardserve.serve.monitor.registry import RunRegistry
from rewardserve.serve.monitor.series import MAX_POINTS
from rewardserve.serve.monitor.store import encode
from tests.support.serve.runs import call


@pytest.fixture
def registry():
    return RunRegistry(MonitorSettings(max_runs=4))


def means(registry):
    return {point.first: point.reward.mean for point in registry.report("run").series}


def test_figures_match_numpy_however_the_items_are_divided(registry):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 200, (30, 4))
    rewards = 1e3 + 0.01 * lengths + rng.normal(size=(30, 1)) + rng.normal(size=(30, 4))
    rewards[:6] = rewards[:6, :1]
    items = [(row, column) for row in range(30) for column in range(4)]
    random.Random(0).shuffle(items)
    for part in np.split(np.array(items), [1, 2, 3, 50, 119]):
        pairs = [{"prompt": f"p{row}", "response": "x" * lengths[row, column]} for row, column in part]
        registry.record([call([rewards[row, column] for row, column in part], 7, pairs=pairs)])

    report = registry.report("run")
    centred = [(each - each.mean(axis=1, keepdims=True)).ravel() for each in (lengths, rewards)]
    for figures in (report.total, *report.series):
        assert (figures.items, figures.groups, figures.flat_group_share) == (120, 30, 0.2)
        assert (figures.reward.mean, figures.reward.std) == pytest.approx((rewards.mean(), rewards.std()))
        assert (figures.length.mean, figures.length.std) == pytest.approx((lengths.mean(), lengths.std()))
        assert figures.length_correlation == pytest.approx(np.corrcoef(lengths.flat, rewards.flat)[0, 1])
        assert figures.length_correlation_in_groups == pytest.approx(np.corrcoef(*centred)[0, 1])


def test_what_pairs_and_details_add(registry):
    pairs = [
        {"prompt": "a", "response": "x", "id": "low", "group": 1, "logprob": -3, "reference_logprob": -5},
        {"prompt": "b", "steps": ["x", "y"], "id": 2, "group": 1, "finished": False},
        {"text": "abcdefg"},
    ]
    details = [
        {"components": {"format": 1, "chat": 0.5}, "member_details": {"chat": {"std": 0.9}}},
        {"components": {"format": 0}, "std": 0.1, "truncated_tokens": 3},
        {"kl": 6.0, "reward": 2.5, "member_details": {"reward": {"components": {"format": 1}}}},
    ]
    registry.record([call([0.0, 1.0, 2.0], 3, pairs=pairs, details=details)])
    total = registry.report("run").total
    assert {name: each.mean for name, each in total.components.items()} == pytest.approx(
        {"format": 2 / 3, "chat": 0.5}
    )
    assert (total.kl.mean, total.disagreement.mean, total.unshaped_reward.mean) == pytest.approx(
        (4, 0.5, 2.5)
    )
    assert (total.truncated_share, total.unfinished_share, total.length.mean) == (1 / 3, 1 / 3, 4)
    assert (total.groups, total.flat_group_share) == (1, 0)
    assert [(each.id, each.step, each.value) for each in total.top_reward] == [(2, 3, 1), ("low", 3, 0)]
    assert [each.id for each in total.most_disputed] == ["low", 2]


def test_fallback_scores_count_only_as_failures(registry):
    failed = {"error": {"code": "invalid_pair", "message": "no"}}
    pairs = [{"prompt": "p", "response": "r"}, 17, {"prompt": "p", "response": "r", "id": "bad"}]
    registry.record([call([1.0, None, 99.0], 0, pairs=pairs, details=[{}, failed, failed])])
    total = registry.report("run").total
    assert (total.items, total.failed, total.reward.count, total.reward.mean) == (3, 2, 1, 1)
    assert (total.groups, total.top_reward) == (0, [])


def test_a_retry_counts_once(registry):
    first, retry = call([1.0], 0, key="k"), call([1.000001], 0, key="k")
    others = [call([1.0], 1, key="k"), call([1.0], 0), call([1.0], 0)]
    assert registry.record([first, retry, *others, others[-1]]) == [0, None, 1, 0, 0, None]
    assert registry.report("run").items == 4


def test_a_long_series_coarsens_and_loses_no_item(registry):
    values = np.random.default_rng(0).normal(size=(1500, 2))
    registry.record([call(pair.tolist(), step) for step, pair in enumerate(values)])
    series = registry.report("run").series
    assert MAX_POINTS / 2 < len(series) <= MAX_POINTS
    assert sum(point.items for point in series) == values.size
    for point in series:
        own = values[point.first : point.last + 1]
        assert (point.reward.mean, point.reward.std) == pytest.approx((own.mean(), own.std()))
        assert point.groups == len(own)


def test_calls_with_no_step_go_by_items_until_one_has_a_step(registry):
    registry.record([call([float(index // 4)] * 64) for index in range(12)])
    assert (registry.report("run").unit, means(registry)) == ("item", {0: 0, 256: 1, 512: 2})
    registry.record([call([1.0], 5), call([7.0], 6), call([9.0])])
    assert (registry.report("run").unit, means(registry)) == ("step", {5: 1, 6: 8})


def test_late_calls_join_their_steps(registry):
    steps = list(range(60))
    random.Random(0).shuffle(steps)
    registry.record([call([0.0], step) for step in [*steps, 3, 4, 59, 5, 6, 7]])
    report = registry.report("run")
    assert [point.first for point in report.series if point.items == 2] == [3, 4, 5, 6, 7, 59]
    assert (len(report.series), report.resumed) == (60, [])


@pytest.mark.parametrize("stride", [1, 4])
def test_a_resumed_run_replaces_the_steps_after_its_checkpoint(registry, stride):
    registry.record([call([0.0, 0.0], step * stride) for step in range(50)])
    registry.record([call([1.0], step * stride) for step in range(20, 30) for _ in range(2)])
    report = registry.report("run")
    assert means(registry) == {step * stride: step >= 20 for step in range(30)}
    assert {point.groups for point in report.series} == {1}
    assert [(each.reached, each.resumed_at) for each in report.resumed] == [(49 * stride, 20 * stride)]
    assert (report.last, report.items) == (29 * stride, 120)


def test_a_flood_of_names_spares_a_long_run(registry):
    registry.record([call([0.0] * 10, run="long"), *(call([0.0], run=f"n{index}") for index in range(50))])
    names = [each.run for each in registry.overview().runs]
    assert (len(names), names[0], names[-1]) == (4, "n49", "long")


def test_a_run_stops_growing_whatever_it_is_sent(monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEYS", 100)
    monkeypatch.setattr(limits, "MAX_OPEN_GROUPS", 50)
    run, sizes = limits.Run("run", 0, 0), []
    for index in range(1000, 1900):
        name = f"{index}" * 100
        pairs, details = [{"prompt": name, "response": "r", "id": name}], [{"objectives": {name: 1.0}}]
        run.record(call([1.0], 0, key=name, pairs=pairs, details=details, fingerprint=str(index)))
        if index % 300 == 0:
            sizes.append(len(encode(run)))
    assert max(sizes) < min(sizes) * 1.01 < 25_000


def test_the_registry_is_told_no_text():
    pairs = [
        {"prompt": "SECRET", "response": "SECRET", "metadata": "SECRET", "group": "SECRET", "id": "kept"}
    ]
    told = pickle.dumps(call([1.0], 0, key="SECRET", pairs=pairs, details=[{"critique": "SECRET"}]))
    assert b"kept" in told
    assert b"SECRET" not in told


def test_extreme_values_leave_the_report_finite(registry):
    pair = {"prompt": "p", "response": "r", "id": 10**400, "logprob": -1e308, "reference_logprob": 0}
    steps = [*range(20), 2**53 - 1]
    registry.record([call([1.7e308, -1.7e308], step, pairs=[pair, pair]) for step in steps])
    assert (
        json.loads(json.dumps(registry.report("run").model_dump(mode="json"), allow_nan=False))["items"] == 42
    )


def test_with_no_ensemble_the_disputed_are_those_that_gold_rates_far_lower(registry):
    registry.record([call([0.0], 0)])
    scores = [(index, index % 7, 10 * (index % 7)) for index in range(30)] + [("flatterer", 6, 0)]
    registry.record_gold([GoldScore("run", 0, Source("gold", "g"), *each) for each in scores])
    total = registry.report("run").total
    assert total.most_disputed[0].id == "flatterer"
    assert total.gold_correlation == pytest.approx(
        np.corrcoef([each[1:] for each in scores], rowvar=False)[0, 1]
    )


def test_a_call_that_ends_after_a_reload_does_not_move_its_mark(registry):
    for step, fingerprint in [(9, "old"), (11, "new"), (10, "old"), (11, "old"), (12, "new")]:
        registry.record([call([0.0, 1.0], step, fingerprint=fingerprint)])
    report = registry.report("run")
    assert [each.since for each in report.warnings if each.code == "model_changed"] == [11]
    assert [(each.fingerprint, each.first, each.last) for each in report.models] == [
        ("old", 9, 11),
        ("new", 11, 12),
    ]

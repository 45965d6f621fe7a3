import json

import numpy as np
import pytest

from rewardserve.serve.config.monitor import MonitorSettings
from rewardserve.serve.monitor.registry import RunRegistry
from tests.support.serve.browser import Page, chromium
from tests.support.serve.listening import listening
from tests.support.serve.runs import call
from tests.support.serve.server import app_client


def calls_with(novelties, wrap=lambda details: details):
    """Has a row of novelties for each step."""
    return [
        call(
            [0.0] * len(row),
            step,
            pairs=[{"prompt": "p", "response": "r", "id": f"{step}/{at}"} for at in range(len(row))],
            details=[wrap({"novelty": each}) for each in row],
        )
        for step, row in enumerate(novelties.tolist())
    ]


def report_on(calls):
    registry = RunRegistry(MonitorSettings())
    registry.record(calls)
    return registry.report("run")


def drawn(means, seed):
    """Sixteen shares a step. They are uniform where the mean is 0.5."""
    means = np.asarray(means)[:, None]
    return np.random.default_rng(seed).uniform(size=(len(means), 16)) ** (1 / means - 1)


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        (np.linspace(0.5, 0.85, 60), ["novelty_rising"]),
        ([0.5] * 150 + [*np.linspace(0.5, 0.9, 30)], ["novelty_rising"]),
        ([0.97] * 20, ["novelty_high"]),
        ([0.97] * 3, []),
        ([0.5] * 100, []),
        ([0.75] * 100, []),
        (np.linspace(0.2, 0.5, 60), []),
        (np.linspace(0.97, 0.5, 60), []),
    ],
)
def test_it_warns_when_novelty_climbs_or_stays_high(means, expected):
    for seed in range(3):
        codes = [each.code for each in report_on(calls_with(drawn(means, seed))).warnings]
        assert [code for code in codes if "novelty" in code] == expected


def test_the_curve_and_the_warning_follow_the_most_novel_member():
    values = drawn(np.linspace(0.5, 0.9, 40), 0)
    report = report_on(calls_with(values, lambda own: {"member_details": {"a": {"novelty": 0.0}, "b": own}}))
    assert [point.novelty.mean for point in report.series] == pytest.approx(values.mean(1))
    (warning,) = (each for each in report.warnings if each.code == "novelty_rising")
    before, after = warning.quoted
    assert after.value == pytest.approx(values[after.first : after.last + 1].mean())
    assert f"from {before.text} to {after.text}" in warning.message
    step, at = np.unravel_index(values[-4:].argmax(), (4, 16))
    assert warning.ids[0] == f"{36 + step}/{at}"


@pytest.mark.parametrize(("details", "version"), [({}, 1), ({"novelty": 0.25}, 2)])
def test_only_a_run_with_novelty_needs_the_new_format(tmp_path, details, version):
    settings = MonitorSettings(state_dir=str(tmp_path))
    (before := RunRegistry(settings)).record([call([1.0], 0, details=[details])])
    before.close()
    (after := RunRegistry(settings)).close()
    (file,) = tmp_path.rglob("*.jsonl")
    assert json.loads(file.read_text().splitlines()[0])["format_version"] == version
    found = after.report("run").total.novelty
    assert (found and found.mean) == details.get("novelty")


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path) as opened:
        yield opened


def test_the_playground_draws_it_with_the_figures_that_the_warning_quotes(browser, model):
    http = app_client(model)
    http.app.state.service.monitor.registry.part.record(calls_with(np.linspace(0.4, 0.98, 30)[:, None]))
    with listening(http.app) as address:
        page = Page(browser, address)
        assert "the mean novelty grew from 0.45 to 0.93" in page.texts("#run-report .notice")[0]
        assert "Novelty" in page.texts("figcaption")
        assert [each.split()[-1] for each in page.texts(".levels li")] == ["0.45", "0.93"]
        assert page.texts(".notable b")[-1] == "Most novel"

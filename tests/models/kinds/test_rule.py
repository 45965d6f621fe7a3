import datetime
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from rewardserve.models import LoadError, UnavailableError
from tests.support.models.rules import checked, pair, rule_model


@pytest.fixture(scope="module")
def exact():
    with rule_model("exact", workers=2, fail_reward=-1) as model:
        yield model


@pytest.fixture(scope="module")
def regex():
    with rule_model("regex", workers=1, timeout=1) as model:
        yield model


def test_results_keep_their_order_across_workers_and_callers(exact):
    def ask(step):
        return exact.score([pair(str(n % step), "0") for n in range(50)]).scores

    with ThreadPoolExecutor(4) as callers:
        for step, scores in enumerate(callers.map(ask, range(2, 6)), start=2):
            assert scores == [-1 if n % step else 1 for n in range(50)]


def test_a_bad_item_leaves_the_others_alone(exact):
    result = exact.score([pair("4", "4"), pair("4"), {"text": "4", "reference": "4"}], on_error=None)
    assert result.scores == [1, None, None]
    assert [each["error"]["code"] for each in result.details[1:]] == ["missing_reference", "invalid_pair"]


def test_rerank_shares_the_reference(exact):
    ranking = exact.rerank("2 + 2", ["5", "4"], shared={"reference": "4"})
    assert [(each.index, each.score) for each in ranking.results] == [(1, 1), (0, -1)]


@pytest.mark.parametrize(
    "response",
    ["<think>\nhmm\n</think>\n\n4", [{"role": "assistant", "reasoning_content": "hmm", "content": "4"}]],
)
@pytest.mark.parametrize(
    ("reasoning", "exact_sees_it", "regex_sees_it"),
    [("template", False, True), ("keep", True, True), ("strip", False, False)],
)
def test_reasoning(exact, regex, response, reasoning, exact_sees_it, regex_sees_it):
    assert checked(exact, response, "4", reasoning=reasoning)["score"] == (-1 if exact_sees_it else 1)
    assert checked(regex, response, "hmm", reasoning=reasoning)["score"] == regex_sees_it


def test_reasoning_that_never_closes_hides_its_answer(exact):
    details = checked(exact, "<think>4", "4")
    assert details["score"] == -1
    assert "never closes" in details["warnings"][0]


def test_only_the_assistants_words_are_read(exact, regex):
    turns = [("assistant", "Let me see"), ("tool", "5"), ("assistant", "4")]
    pairs = [pair([{"role": role, "content": content} for role, content in turns])]
    assert exact.render(pairs).inputs[0].text == "4"
    assert regex.render(pairs).inputs[0].text == "Let me see\n\n4"


def test_a_pattern_that_backtracks_times_out(regex):
    result = regex.score([pair("a" * 32 + "b", "^(a+)+$"), pair("aa", "^(a+)+$")])
    assert result.scores == [0, 1]
    assert result.details[0]["outcome"] == "timeout"


def test_settings_are_in_the_fingerprint(exact):
    with rule_model("exact", workers=2, fail_reward=-1, ignore_case=True) as other:
        assert other.fingerprint != exact.fingerprint
    with rule_model("exact", workers=1, fail_reward=-1) as same:
        assert same.fingerprint == exact.fingerprint


@pytest.mark.parametrize(
    ("rule", "settings", "message"),
    [
        (None, {}, "one of choice, code, constraints, exact, f1, json_schema, length, math, python, regex"),
        ("math", {"pattern": "a"}, "for the math rule, unknown setting 'pattern'"),
        ("math", {"path": "demo"}, "takes no path"),
        ("math", {"timeout": 0}, "timeout must be"),
        ("math", {"workers": 0}, "workers must be"),
        ("math", {"fail_reward": "low"}, "fail_reward must be"),
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("length", {"at_least": 3, "at_most": 2}, "in that order"),
        ("json_schema", {"schema": {"const": datetime.date(2020, 1, 1)}}, "JSON values"),
        ("code", {"allow_execution": "no"}, "true or false"),
    ],
)
def test_bad_settings_stop_the_start(rule, settings, message):
    with pytest.raises(LoadError, match=message):
        rule_model(rule, **settings)


CUT_OFF = [
    ("Let me think. Perhaps \\boxed{42}. Hmm wait, I should check whether", "42"),
    ("Okay, so first guess: the answer is 9. But that ignores the second", "9"),
    ("Try squares. 4 times 4 gives 16", "16"),
    ("Maybe it is $\\boxed{3}$? No, that cannot be right, because the", "3"),
]


def test_a_rollout_that_may_still_be_reasoning_earns_nothing():
    with rule_model("math", workers=1) as model:
        result = model.score([pair(*each, finished=False) for each in CUT_OFF])
        assert result.scores == [0] * 4
        assert "may still be reasoning" in result.details[0]["warnings"][0]
        assert model.score([pair("hm</think>\\boxed{4}, since", "4", finished=False)]).scores == [1]
        assert model.score([pair("\\boxed{4}, since", "4", finished=False)], reasoning="keep").scores == [1]


def test_nor_does_it_vote(exact):
    candidates = [{"response": "Answer: 4", "finished": False}] * 2 + ["Answer: 5"]
    votes = exact.rerank("why", candidates, shared={"reference": "4"}, vote="count").votes
    assert [(vote.answer, vote.indices) for vote in votes] == [("5", [2])]


@pytest.mark.parametrize("page", ["verifiable-rewards", "combine"])
def test_the_guides_format_patterns_ask_for_reasoning_and_then_an_answer(page):
    text = (Path(__file__).parents[3] / f"docs/guides/{page}.md").read_text()
    models = yaml.safe_load(text.split("```yaml")[-1 if page == "combine" else 1].split("```")[0])["models"]
    (settings,) = (model for model in models if model["name"] == "format")
    parsed = [{"role": "assistant", "reasoning_content": "hm", "content": "5"}]
    right = ["<think>hm</think>5", "reasoning</think>5", "\n<think>\na < b\n</think>\n\n5\n", parsed]
    wrong = [
        *("5", "<think>hm", "</think>5", "<think></think>5", "<think>\n\n</think>\n\n5", " \n</think>5"),
        *("<think>hm</think>", "<think>hm</think>\n", "5<think>hm</think>5", "<think><think></think>5"),
        *("<think>hm</think>5</think>6", "<think>hm</think>5<think>", "<think></think>hm</think>5"),
    ]
    with rule_model("regex", workers=1, pattern=settings["pattern"], match=settings["match"]) as model:
        assert model.score([*map(pair, right + wrong)]).scores == [1] * len(right) + [0] * len(wrong)


FRAGILE = """
import os, pathlib

FOLDER = pathlib.Path(__file__).parent
if (FOLDER / "cannot_start").exists():
    raise OSError("no disk")

def score(response):
    if (FOLDER / "dies_once").exists():
        (FOLDER / "dies_once").unlink()
        os._exit(9)
    if (FOLDER / "down").exists():
        raise ConnectionError("the grader is down")
    return float(response)
"""


@pytest.fixture
def fragile(tmp_path, monkeypatch):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    monkeypatch.syspath_prepend(tmp_path)
    with rule_model("python", function="fragile:score", workers=1) as model:
        yield lambda *responses: model.score([*map(pair, responses)], on_error=-10).scores


def test_only_a_crash_that_the_item_causes_gets_the_fallback_score(fragile, tmp_path):
    assert fragile("no number") == [-10]
    (tmp_path / "dies_once").touch()
    assert fragile("3", "no number") == [3, -10]
    (tmp_path / "down").touch()
    with pytest.raises(UnavailableError, match="the grader is down"):
        fragile("4")
    (tmp_path / "down").unlink()
    assert fragile("4") == [4]


def test_a_worker_that_cannot_be_replaced_is_an_outage(fragile, tmp_path):
    for name in ("dies_once", "cannot_start"):
        (tmp_path / name).touch()
    with pytest.raises(UnavailableError, match="no disk"):
        fragile("4")

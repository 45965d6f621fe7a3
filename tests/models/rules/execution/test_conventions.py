"""Reward functions that were written for verl or TRL run as they are."""

import pytest

from rewardserve.models import LoadError
from tests.support.models.rules import checked, pair, refusal, rule_model

SOURCE = """
import asyncio

def verl(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    import numpy
    right = solution_str == ground_truth
    rest = {"acc": numpy.bool_(right), "seen": [data_source, extra_info], "tokens": "mine"}
    return {"score": numpy.float32(right + bonus), "gap": float("nan"), **rest}

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": a == b, "of": len(solution_strs)} for a, b in zip(solution_strs, ground_truths)]

loops = set()
async def awaited(response):
    loops.add(asyncio.get_running_loop())
    await asyncio.sleep(0)
    return {"score": len(loops)} if response != "no score" else {"reward": 1}

def longest(completions, **kwargs):
    return [len(each) / max(map(len, completions)) for each in completions]

async def columns(prompts, completions, solution, weight, log_extra, **kwargs):
    log_extra("asked", [each[-1]["content"] for each in prompts])
    kwargs["log_metric"]("calls", 1)
    return [w * (c[0]["content"] == s) if w else None for c, s, w in zip(completions, solution, weight)]

def own(response, completions=None, solution_str=None): return len(response)
def too_few(completions): return []
def by_ids(completions, completion_ids): ...
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)


def calling(name, **settings):
    return rule_model("python", function=f"theirs:{name}", workers=1, timeout=60, **settings)


def test_verls_signature_and_its_dict():
    with calling("verl", arguments={"bonus": 2}) as model:
        result = model.score([pair("4", "4", task="sums", metadata={"index": 3}), pair("5", "4")])
        assert refusal(model, "4").code == "missing_reference"
    assert result.scores == [3, 2]
    first, second = result.details
    assert (first["acc"], first["seen"], first["gap"]) == (True, ["sums", {"index": 3}], None)
    assert (second["seen"], second["tokens"], second["function_tokens"]) == ([None, {}], 0, "mine")


def test_verls_batch_signature():
    with calling("verl_batch") as model:
        result = model.score([pair("4", "4"), pair("5", "4")])
    assert (result.scores, result.details[0]["of"]) == ([1, 0], 2)


def test_an_async_function_keeps_one_loop():
    with calling("awaited") as model:
        assert model.score([pair("a"), pair("b")]).scores == [1, 1]
        assert "a dict with one as its score" in refusal(model, "no score").message


@pytest.mark.parametrize(
    ("settings", "scores"),
    [({}, [0.25, 1, 1]), ({"batches": False}, [1, 1, 1]), ({"conversational": True}, [1, 1, 1])],
)
def test_a_trl_function_sees_each_group_whole(settings, scores):
    with calling("longest", **{"conversational": False, **settings}) as model:
        assert (
            model.score([pair("a", group=1), pair("a\tb", group=2), pair("abcd", group=1)]).scores == scores
        )


def test_trls_columns_and_its_none():
    pairs = [pair(said, "4", metadata={"weight": weight}) for said, weight in [("4", 2), ("5", 2), ("4", 0)]]
    with calling("columns", conversational=True) as model:
        result = model.score(pairs, on_error=None)
        assert "the column weight" in refusal(model, "4", "4").message
        assert refusal(model, "4").code == "missing_reference"
    assert result.scores == [2, 0, None]
    assert (result.details[0]["asked"], result.details[2]["error"]["code"]) == ("Question", "no_reward")
    with calling("columns", conversational=True, none_reward=-1) as model:
        assert model.score(pairs).scores == [2, 0, -1]


def test_a_function_of_the_response_is_in_no_trainers_convention():
    with calling("own") as model:
        assert checked(model, "abc")["score"] == 3


def test_a_list_of_the_wrong_length_is_an_error():
    with calling("too_few", conversational=False) as model:
        assert "must return a list of 1" in refusal(model, "a").message


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("by_ids", {"conversational": False}, "needs completion_ids"),
        ("longest", {}, "needs the setting conversational"),
        ("verl", {"arguments": {"bonsu": 1}}, "has bonsu"),
    ],
)
def test_what_cannot_be_given_stops_the_start(name, settings, message):
    with pytest.raises(LoadError, match=message):
        calling(name, **settings)


@pytest.mark.slow
def test_one_of_trls_own_functions():
    rewards = pytest.importorskip("trl.rewards")
    texts = ["<think>\nhm\n</think>\n4", "4"]
    expected = rewards.think_format_reward([[{"role": "assistant", "content": each}] for each in texts])
    with rule_model(
        "python", function="trl.rewards:think_format_reward", conversational=True, workers=1
    ) as model:
        assert [checked(model, each)["score"] for each in texts] == expected == [1, 0]

"""The calls have the shapes of OpenRLHF 0.11.2, verl 0.9.1 and slime at commit 624b824."""

import asyncio
import runpy
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rewardserve.clients import APIError, ModelChanged, RewardClient, openrlhf, slime, trl, verl
from rewardserve.clients._internal.session import Deadline
from tests.support.models.encoding import chat, stock_text
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.serve.fake_service import FakeService, refusal

POLICY = chat_tokenizer("llama3")
PROMPT = stock_text(POLICY, chat("why"), add_generation_prompt=True)
LONG = "it is " * 100


def test_the_adapters_import_no_trainer_and_no_torch():
    code = (
        "import sys; from rewardserve.clients import openrlhf, slime, trl, verl;"
        "print(*{'openrlhf', 'ray', 'slime', 'torch', 'trl', 'verl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_openrlhf_loads_the_reward_function_from_its_file(served, monkeypatch):
    monkeypatch.setenv("REWARDSERVE_URL", f"{served.url}?on_error=-3&run=one")
    reward_func = runpy.run_path(openrlhf.__file__)["reward_func"]
    reply = reward_func([f"{PROMPT}ok<|eot_id|>"], [PROMPT], ["4"])
    assert reply["rewards"] == reply["scores"] == served.expected(("why", "ok"))
    assert (served.pairs[0]["reference"], served.calls[0].options.run) == ("4", "one")
    assert reward_func([PROMPT + LONG], [PROMPT], [""])["rewards"] == [-3]


def test_openrlhfs_function_is_held_to_the_key_and_the_fingerprint(served, caplog):
    for settings, status in (({"api_key": "other"}, 401), ({"expect_fingerprint": "other"}, 409)):
        with pytest.raises(APIError) as caught:
            openrlhf.RewardFunction(served.url, **settings)([f"{PROMPT}ok"], [PROMPT], [""])
        assert caught.value.status == status
        logged = [record.message for record in caplog.records if record.levelname == "ERROR"]
        assert str(caught.value) in logged[-1]  # OpenRLHF itself would hide it.


@pytest.mark.parametrize("word", ["1", "0"])
def test_a_hook_that_takes_no_arguments_follows_a_change_only_if_told_to(served, monkeypatch, word):
    monkeypatch.setenv("REWARDSERVE_URL", served.url)
    monkeypatch.setenv("REWARDSERVE_ALLOW_MODEL_CHANGE", word)
    assert slime._client.__wrapped__(None)._core.shared.pins.allow_change == (word == "1")
    call = partial(runpy.run_path(openrlhf.__file__)["reward_func"], [f"{PROMPT}ok"], [PROMPT], [""])
    call()
    monkeypatch.setattr(served.service, "policy", served.service.policy._replace(fingerprint="another"))
    with nullcontext() if word == "1" else pytest.raises(ModelChanged):
        call()


def test_a_hook_is_held_to_the_policy_tokenizer_too(served, monkeypatch):
    stated = RewardClient(served.url).score([("why", "ok")]).fingerprint
    functions = [openrlhf.RewardFunction(served.url, expect_fingerprint=each) for each in (None, stated)]
    for function in functions:
        assert function([f"{PROMPT}ok"], [PROMPT], [""])["rewards"] == served.expected(("why", "ok"))
    monkeypatch.setattr(served.service, "policy", None)  # As after a restart that forgets the flag.
    for function in functions:
        with pytest.raises(ModelChanged):
            function([f"{PROMPT}ok"], [PROMPT], [""])


@pytest.mark.parametrize(
    "first_call",
    [
        lambda url: trl.RewardFunction(url)(["p"], ["1"]),
        lambda url: openrlhf.RewardFunction(url)(["p1"], ["p"], [""]),
        lambda url: asyncio.run(verl.compute_score("chat", "1", None, {"raw_prompt": "p"}, url=url)),
        lambda url: asyncio.run(slime.reward(SimpleNamespace(rm_url=url), sample(0, "1", "completed"))),
    ],
)
def test_a_first_call_outlasts_minutes_of_a_servers_absence(first_call, monkeypatch):
    monkeypatch.setattr(Deadline, "elapsed", lambda self: 300)
    with FakeService() as fake:
        fake.script = [(404, "Not Found", {}), refusal(401, "unauthorized")]
        with pytest.raises(APIError, match="unauthorized"):
            first_call(fake.url)


def sample(index, response, status, versions=("12",)):
    return SimpleNamespace(
        prompt=PROMPT,
        response=response,
        label=None,
        index=index,
        group_index=5,
        metadata={},
        status=SimpleNamespace(value=status),
        weight_versions=list(versions),
    )


@pytest.mark.parametrize("route", ["", "/slime/reward"])
def test_slimes_hook_takes_a_sample_or_a_group(served, route):
    args = SimpleNamespace(rm_url=f"{served.url}{route}?run=one")
    group = [
        sample(0, "ok<|eot_id|>", "completed"),
        sample(1, "no", "completed"),
        sample(2, "a", "truncated"),
    ]
    assert asyncio.run(slime.reward(args, group)) == served.expected(
        ("why", "ok"), ("why", "no"), ("why", "a")
    )
    sent = [(pair["id"], pair["group"], pair["finished"]) for pair in served.pairs]
    assert sent == [(0, 5, True), (1, 5, True), (2, 5, False)]
    alone = asyncio.run(slime.reward(args, sample(3, "ok", "completed", ["default"])))
    assert [alone] == served.expected(("why", "ok"))
    assert [(call.options.run, call.options.step) for call in served.calls] == [("one", 12), ("one", None)]


def test_verls_function_gives_every_sample_the_same_keys(served):
    async def score(response):
        return await verl.compute_score(
            data_source="chat",
            solution_str=response,
            ground_truth=None,
            extra_info={"question": np.array(chat("why")), "max_global_steps": 3},
            reward_router_address="unused",
            url=served.url,
            prompt_key="question",
            on_error=-3,
        )

    async def both():
        return await asyncio.gather(score("ok"), score(LONG))

    good, bad = asyncio.run(both())
    assert [good.pop("score")] == served.expected(("why", "ok"))
    assert (good, bad) == ({"truncated": 0, "failed": 0}, {"score": -3, "truncated": 0, "failed": 1})
    assert [(len(call.pairs), call.options.step) for call in served.calls] == [(2, 3)]


@pytest.mark.parametrize(("index", "sent"), [(7.0, "7.0"), (np.float64("nan"), None), (np.int64(7), 7)])
def test_verls_labels_as_data_frames_have_them_cost_no_reward(served, index, sent):
    extra_info = {"raw_prompt": "why", "index": index}
    result = asyncio.run(verl.compute_score(2, "ok", np.nan, extra_info, url=served.url, on_error=-3))
    assert [result["score"]] == served.expected(("why", "ok"))
    assert [served.pairs[0][name] for name in ("id", "task", "reference")] == [sent, "2", None]


def test_verls_function_does_not_score_without_a_prompt_or_with_nulls():
    with pytest.raises(ValueError, match=r"no 'raw_prompt' \(it has: index\)"):
        asyncio.run(verl.compute_score("chat", "ok", None, {"index": 0}))
    with pytest.raises(ValueError, match="null reward"):
        asyncio.run(verl.compute_score("chat", "ok", None, {"raw_prompt": "why"}, on_error=None))


@pytest.mark.parametrize(("ending", "finished"), [("<|eot_id|>", True), ("", False)])
def test_verls_manager_reads_the_prompt_and_the_unpadded_response(served, manager_class, ending, finished):
    config = SimpleNamespace(reward={"reward_kwargs": {"url": served.url, "model": "mixed"}})
    manager = manager_class(config=config, tokenizer=POLICY, compute_score=None, reward_router_address=None)
    ids = POLICY.encode(f"4{ending}", add_special_tokens=False)
    batch = {"responses": torch.tensor([*ids, 9, 9]), "attention_mask": torch.tensor([0, 1, *ids, 0, 0]) > 0}
    row = {
        "raw_prompt": np.array(chat("why")),
        "data_source": np.str_("sums"),
        "reward_model": {"ground_truth": "4"},
        "uid": np.str_("u"),
        "session_id": np.int64(2),
        "global_steps": np.int64(7),
    }
    result = asyncio.run(manager.run_single([SimpleNamespace(batch=batch, non_tensor_batch=row)]))
    by_rule = 1 if finished else 0  # What was cut off may still be reasoning.
    assert [result["reward_score"] - by_rule] == served.expected(("why", "4"))
    assert [served.pairs[0][name] for name in ("finished", "group", "id")] == [finished, "u", "u_2"]
    assert served.calls[0].options.step == 7

"""The fairness and arithmetic of the GPU benchmark's HTTP part. None of this needs a GPU."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.gpu import engine_alone, report
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.over_http import judge
from benchmarks.gpu.plans import CASES, CHAT, LONG, ONE_CALLER, PLANS, ROLLOUT_TOKENS, Plan
from benchmarks.gpu.results import ENGINE, Results, Timed
from benchmarks.gpu.work import RoundMaker
from benchmarks.load.callers import Traffic
from benchmarks.load.wire import Reply
from benchmarks.serving.results import OURS
from benchmarks.serving.systems import Rewardserve
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.tokenizers import chat_tokenizer

SCORES = [0.0, 1.0, 2.0, 3.0]


@pytest.fixture
def maker(tmp_path):
    for name in (CHAT, LONG):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name, "responses": ["yes", "no"]}))
    return RoundMaker(chat_tokenizer(), tmp_path)


def timed(seconds, **changes):
    return replace(Timed(1000, seconds, SCORES, [seconds]), **changes)


def verdicts(case, **systems):
    rounds = {ENGINE: [timed(1.0), timed(2.0), timed(3.0)], **systems}
    results = Results({name.replace("_", "-"): {case: each} for name, each in rounds.items()})
    return [row[1:] for row in report.targets(results, PLANS["qwen3-0.6b"])], results.sound


def test_no_text_is_sent_twice_even_from_a_file_of_one_row(maker):
    rounds = maker.rounds(list(CASES), Plan({CHAT: 4, LONG: 4} | dict.fromkeys(ROLLOUT_TOKENS, 1)), 2)
    groups = [group.items for each in rounds for group in each.groups]
    assert len({items[0].prompt[0]["content"] for items in groups}) == len(groups)
    pairs = [(item.prompt[0]["content"].split()[1], item.response) for items in groups for item in items]
    assert len(set(pairs)) == len(pairs)
    assert [each.timed for each in rounds] == [False, True, True] * len(CASES)


def test_a_call_holds_a_group_or_one_pair(maker):
    rounds = maker.rounds(["chat-groups", "chat-pairs", ONE_CALLER], Plan({CHAT: 1}), 1)
    assert [[len(call) for call in each.calls()[0]] for each in rounds[1::2]] == [[2], [1, 1], [1]]


def test_the_engine_alone_scores_the_pairs_that_the_servers_are_sent(maker, tmp_path):
    model = save_classifier(tmp_path / "model")
    _, work = maker.rounds(["chat-pairs"], Plan({CHAT: engine_alone.GROUPS_A_CALL + 1}), 1)
    [found] = engine_alone.measure(model, "cpu", "float32", [work])
    bodies = [Rewardserve.text_call(call)[1] for group in work.calls() for call in group]
    expected = reference_scores(model, [(body["prompt"], body["response"]) for body in bodies])
    assert found.scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("status", "tokens", "fault"),
    [("200", 10, None), ("503", 10, "1 x 200, 1 x 503"), ("200", 11, "it read 10 tokens, not 11")],
)
def test_a_round_counts_only_if_all_of_its_tokens_were_scored(status, tokens, fault):
    body = json.dumps({"scores": [1], "usage": {"tokens": 5}}).encode()
    found = judge(Rewardserve, Traffic([Reply("200", body, 1, 2), Reply(status, body, 2, 5)], 1), tokens)
    assert (found.fault, found.seconds) == (fault, 4)


def test_the_best_sound_vllm_is_the_peer():
    found, sound = verdicts(
        "chat-pairs",
        rewardserve=[timed(1.25), timed(2.5), timed(30)],
        vllm_1=[timed(9)] * 3,
        vllm_4=[timed(1.5), timed(3), timed(40)],
        vllm_8=[timed(0.1, fault="1 x 500")] * 3,
    )
    assert found == [
        ["share of the engine alone", "80.0%", "70.0%", "met"],
        ["against vllm-4", "1.20x", "1.50x", "MISSED"],
    ]
    assert not sound


@pytest.mark.parametrize("scores", [SCORES[::-1], [1.5] * 4, [float("nan")] * 4])
def test_a_server_with_other_scores_meets_no_target(scores):
    found, sound = verdicts("chat-groups", **{OURS: [timed(1, scores=scores)] * 3})
    assert ([row[-1] for row in found], sound) == (["not measured"] * 2, False)


@pytest.mark.parametrize(("added", "cells"), [(0.001, ["1.00 ms", "met"]), (0.003, ["3.00 ms", "MISSED"])])
def test_one_caller_is_held_to_the_engines_time_for_the_same_pair(added, cells):
    [row], sound = verdicts(ONE_CALLER, **{OURS: [timed(seconds + added) for seconds in (1, 2, 3)]})
    assert (row[1::2], sound) == (cells, True)


def test_the_engine_benchmarks_arguments_reach_it(monkeypatch):
    own = ["--workloads", "short", "16k_prompt", "--systems", "ours", "ours fp8"]
    commands = []
    monkeypatch.setattr(sys, "argv", ["gpu", *own[:3], "--shapes", "qwen3-0.6b", *own[3:]])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("subprocess.call", lambda command: commands.append(command[2:]) or 3)
    assert main() == 3
    assert commands == [["benchmarks.engine", "--shapes", "qwen3-0.6b", *own]]


BARE_HOST = """
import importlib.metadata, runpy, sys
absent = ("ray", "fastapi", "pydantic", "psutil", "prometheus_client")
sys.modules.update(dict.fromkeys(absent))
installed = importlib.metadata.version
importlib.metadata.version = lambda name: installed("no such thing" if name in absent else name)
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_a_host_without_the_servers_packages_is_told_what_it_lacks():
    ended = subprocess.run(
        [sys.executable, "-c", BARE_HOST, "--device", "cpu"], capture_output=True, text=True
    )
    assert (ended.returncode, "It lacks ray, fastapi, pydantic, psutil" in ended.stdout) == (0, True), (
        ended.stderr
    )

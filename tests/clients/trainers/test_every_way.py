"""Rubrics, groups, trajectories and token ids score alike by every way of reaching a model."""

import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlencode

import accelerate.utils
import numpy as np
import pytest
import torch

from rewardserve.clients import APIError, ClientError, RewardClient, openrlhf, slime, trl, verl
from rewardserve.serve.cli import main
from tests.support.models.catalogs import built
from tests.support.models.checkpoints import reference_scores, save_classifier, save_language_model
from tests.support.models.encoding import chat, stock_text, turn
from tests.support.models.group_judge import grade_by_length
from tests.support.models.questions import answer_logits, mock_endpoint
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.serve.listening import listening
from tests.support.serve.server import app_client
from tests.support.waiting import wait_until

POLICY = chat_tokenizer()
PROMPT = stock_text(POLICY, chat("why"), add_generation_prompt=True)
QUESTION = {"prompt_template": "{{ criterion }}? {{ response }}", "yes_tokens": ["yes"], "no_tokens": ["no"]}
MEMBERS = ("tiny", "rubric", "group", "python")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("reward"), tokenizer=POLICY)
    language = save_language_model(tmp_path_factory.mktemp("language"))
    function = {"rule": "python", "function": "tests.support.length_reward:score", "workers": 1}
    with pytest.MonkeyPatch.context() as patch, mock_endpoint(patch) as judge:
        judge.reply = grade_by_length
        catalog = built(
            {"name": "tiny", "path": folder, "max_length": 160},
            {"name": "rubric", "kind": "rubric", "path": language, **QUESTION},
            {"name": "group", "kind": "judge", "verdict": "group", "scale": [0, 9], **judge.settings},
            {"name": "python", "kind": "rule", **function},
            {"name": "all", "kind": "hybrid", "components": [{"model": one, "when": one} for one in MEMBERS]},
            {"name": "single", "kind": "hybrid", "components": ["tiny"]},
        )
        with (
            catalog as models,
            listening(app_client(*models.values(), policy_tokenizer=str(folder)).app) as url,
        ):
            yield SimpleNamespace(url=url, folder=folder, language=language, models=models, judge=judge)


class Ways:
    """Each method scores the rollouts of one prompt. A rollout is its text, with any other pair fields."""

    def __init__(self, server, manager_class, folder):
        self.url, self.models, self.manager_class, self.folder = (
            server.url,
            server.models,
            manager_class,
            folder,
        )

    def pairs(self, rollouts):
        return [
            each if "token_ids" in each else {"prompt": "why", "response": text, **each}
            for text, each in rollouts
        ]

    def in_process(self, rollouts, model, run=None, **options):
        return self.models[model].score(self.pairs(rollouts), **options).scores

    def client(self, rollouts, **options):
        with RewardClient(self.url) as client:
            return client.score(self.pairs(rollouts), **options).scores

    def file(self, rollouts, model, run=None, **options):
        source, output = self.folder / f"{model}.jsonl", self.folder / f"{model}-scored.jsonl"
        source.write_text("\n".join(map(json.dumps, self.pairs(rollouts))))
        flags = [
            f"--{name.replace('_', '-')}" + ("" if to is True else f"={to}") for name, to in options.items()
        ]
        if main(["score", model, str(source), "--url", self.url, "--output", str(output), *flags]):
            raise ClientError("the command failed")
        return [json.loads(line)["score"] for line in output.read_text().splitlines()]

    def trl(self, rollouts, **options):
        texts, fields = zip(*rollouts, strict=True)
        return trl.RewardFunction(self.url, **options)(["why"] * len(texts), texts, pair_fields=fields)

    def managers(self, size, **settings):
        rollout = SimpleNamespace(rollout=SimpleNamespace(n=size))
        reward = {"reward_kwargs": {"url": self.url, "group_tasks": ["essay"], **settings}}
        config = SimpleNamespace(reward=reward, actor_rollout_ref=rollout)
        return [self.manager_class(config=config, tokenizer=POLICY) for _ in range(2)]

    def verl(self, rollouts, **options):
        async def score():
            workers = self.managers(len(rollouts), **options)
            calls = (workers[at % 2].run_single(verl_data(*each)) for at, each in enumerate(rollouts))
            return [each["reward_score"] for each in await asyncio.gather(*calls)]

        return asyncio.run(score())

    def slime(self, rollouts, **options):
        same = {"prompt": PROMPT, "label": None, "index": 0, "group_index": 0, "weight_versions": []}
        same["status"] = SimpleNamespace(value="completed")
        samples = [
            SimpleNamespace(response=text, metadata={"pair_fields": each}, **same) for text, each in rollouts
        ]
        args = SimpleNamespace(rm_url=f"{self.url}?{urlencode(options).lower()}", group_rm=True)
        return asyncio.run(slime.reward(args, samples))

    def openrlhf(self, rollouts, **options):
        executor = openrlhf.agent_executor(self.url, **options)()
        label = {"pair_fields": rollouts[0][1]}
        outputs = asyncio.run(generate_responses(executor, [text for text, _ in rollouts], label))
        return [each["reward"] for each in outputs]


WAYS = ("in_process", "client", "file", "trl", "verl", "slime", "openrlhf")


def verl_data(text, fields, uid="one"):
    ids = POLICY.encode(f"{text}<|im_end|>")
    row = {"raw_prompt": np.array(chat("why")), "uid": uid, "data_source": "essay", "response_len": len(ids)}
    row["tool_extra_fields"] = {"pair_fields": fields}
    return [SimpleNamespace(batch={"responses": torch.tensor(ids)}, non_tensor_batch=row)]


class SingleTurnAgentExecutor:
    """Stands in for OpenRLHF's. Its engine is a list of texts, of which the shortest ends first."""

    async def execute(
        self, prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine, images=None
    ):
        for _ in (text := llm_engine.pop(0)):
            await asyncio.sleep(0)
        ids = hf_tokenizer.encode(f"{prompt}{text}<|im_end|>")
        return {
            "prompt": prompt,
            "label": label,
            "observation_tokens": ids,
            "truncated": False,
            "reward": None,
        }


async def generate_responses(executor, texts, label=""):
    arguments = {
        "prompt": PROMPT,
        "label": label,
        "sampling_params": object(),
        "max_length": 99,
        "images": None,
    }
    engine = list(texts)
    return await asyncio.gather(
        *(executor.execute(**arguments, hf_tokenizer=POLICY, llm_engine=engine) for _ in texts)
    )


@pytest.fixture
def ways(server, manager_class, monkeypatch, tmp_path):
    actors = {}

    def shared_group_scorer(*arguments):
        scorer = actors.setdefault(arguments, verl._GroupScorer(*arguments))
        return SimpleNamespace(score=SimpleNamespace(remote=scorer.score))

    monkeypatch.setattr(verl, "_shared_group_scorer", shared_group_scorer)
    agents = SimpleNamespace(SingleTurnAgentExecutor=SingleTurnAgentExecutor)
    monkeypatch.setitem(sys.modules, "openrlhf.utils.agent", agents)
    server.judge.seen.clear()
    return Ways(server, manager_class, tmp_path)


@pytest.fixture(params=WAYS)
def score(request, ways):
    return getattr(ways, request.param)


@pytest.mark.parametrize("model", ["rubric", "all"])
def test_a_rubric_on_local_weights(server, score, model):
    fields = {"task": "rubric", "rubric": ["is right", {"criterion": "is rude", "points": -2}]}

    def yes(question):
        return float(answer_logits(server.language, question, ["yes", "no"]).softmax(0)[0])

    expected = [yes(f"is right? {text}") - 2 * yes(f"is rude? {text}") for text in ("it is", "no")]
    assert score([("it is", fields), ("no", fields)], model=model) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model", ["group", "all"])
def test_a_group_is_graded_in_one_question(server, score, model):
    assert score([(text, {"task": "group"}) for text in ("ccc", "a", "bb")], model=model) == [2, 0, 1]
    assert len(server.judge.seen) == 1


def test_a_python_rule(score):
    assert score([(text, {"task": "python"}) for text in ("abc", "a")], model="all") == [3, 1]


@pytest.mark.parametrize("model", ["tiny", "single"])
def test_a_trajectory_keeps_its_ending_when_its_middle_is_cut(server, score, model):
    steps = [turn("assistant", "wait"), turn("tool", "it is " * 400), turn("assistant", "the sky")]
    tiny = server.models["tiny"]
    (shown,) = tiny.render([{"prompt": "why", "response": steps}], truncation="middle").inputs
    assert all(words in shown.text for words in ("why", "cut ...]", "the sky"))
    expected = pytest.approx(tiny.score([{"token_ids": shown.token_ids}]).scores, abs=1e-5)
    assert score([("", {"response": steps})], model=model, truncation="middle", per_turn=True) == expected


@pytest.mark.parametrize("model", ["tiny", "single"])
def test_dropped_content_can_be_an_error(score, model, capsys):
    rollouts = [("", {"response": [{"role": "assistant", "content": "so", "name": "agent"}]})]
    with pytest.raises(Exception, match=r"dropped|command failed") as raised:
        score(rollouts, model=model, on_dropped="error")
    assert "dropped" in f"{raised.value}{capsys.readouterr().err}"


@pytest.mark.parametrize("model", ["tiny", "all"])
def test_token_ids(server, score, model):
    fields = {"task": "tiny", "token_ids": POLICY.encode(f"{PROMPT}it is<|im_end|>\n")}
    expected = pytest.approx(reference_scores(server.folder, [("why", "it is")]), abs=1e-4)
    assert score([("other words", fields)], model=model) == expected


@pytest.mark.parametrize("way", ["client", "trl", "verl", "slime", "openrlhf"])
def test_the_monitor_follows_a_group(server, ways, way):
    getattr(ways, way)([(text, {"task": "group"}) for text in ("ccc", "a", "bb")], model="all", run=way)
    with RewardClient(server.url) as client:
        wait_until(lambda: way in {each["run"] for each in client.runs()["runs"]})
        total = client.run(way)["total"]
    assert (total["items"], total["reward"]["mean"], total["components"]["group"]["count"]) == (3, 1, 3)


def test_openrlhf_can_send_the_sampled_ids(server, ways):
    ids = POLICY.encode(f"{PROMPT}it is<|im_end|>")
    expected = pytest.approx(server.models["tiny"].score([{"token_ids": ids}]).scores, abs=1e-5)
    assert ways.openrlhf([("it is", {})], model="tiny", token_ids=True) == expected
    assert ways.openrlhf([("it is", {})], model="tiny") != expected


def test_openrlhf_keeps_two_rows_with_one_prompt_apart(server, ways):
    executor = openrlhf.agent_executor(server.url, model="group")()

    async def both():
        return await asyncio.gather(
            *(generate_responses(executor, each) for each in (["bb", "a"], ["ccc", "dddd"]))
        )

    assert [[each["reward"] for each in outputs] for outputs in asyncio.run(both())] == [[1, 0], [0, 1]]


def test_verl_sorts_out_mingled_groups_and_never_grades_part_of_one(server, ways):
    rollouts = [("bb", "one"), ("ccc", "two"), ("e", "three"), ("dddd", "two"), ("a", "one")]

    async def score():
        worker, _ = ways.managers(2, model="group", group_timeout=2)
        calls = (worker.run_single(verl_data(text, {}, uid)) for text, uid in rollouts)
        return await asyncio.gather(*calls, return_exceptions=True)

    results = asyncio.run(score())
    assert "did not get its 2 rollouts" in str(results.pop(2))
    assert [each["reward_score"] for each in results] == [1, 0, 1, 0]
    assert len(server.judge.seen) == 2


def test_a_verl_group_shares_its_failure_and_outlives_a_cancelled_caller(server, ways):
    async def score(model):
        worker, _ = ways.managers(2, model=model)
        scorer = worker._groups.score.remote
        pairs = [{"prompt": "why", "response": text, "group": 1} for text in ("a", "bb")]
        first, second = (asyncio.create_task(scorer(pair, None, 60)) for pair in pairs)
        await asyncio.sleep(0)
        first.cancel()
        return await second

    assert asyncio.run(score("group"))["score"] == 1
    with pytest.raises(APIError, match="needs a rubric"):
        asyncio.run(score("rubric"))


def trainer_of(size, process=0):
    trainer = SimpleNamespace(num_generations=size, accelerator=SimpleNamespace(process_index=process))
    return type("Method", (), {"__self__": trainer, "__call__": lambda *_: None})()


@pytest.fixture
def on_processes(server, monkeypatch):
    """Calls a reward function from a thread for each share of the completions, as TRL's processes do."""

    def call(shares, size, model):
        barrier, sent, own = threading.Barrier(len(shares), timeout=60), {}, threading.local()

        def gather_object(values):
            sent[own.process] = values
            barrier.wait()
            joined = [value for process in sorted(sent) for value in sent[process]]
            barrier.wait()
            return joined

        def score(process, texts):
            own.process = process
            reward = trl.RewardFunction(server.url, model=model, gather_groups=True)
            return reward(["why"] * len(texts), texts, log_metric=trainer_of(size, process))

        monkeypatch.setattr(accelerate.utils, "gather_object", gather_object)
        server.judge.seen.clear()
        with ThreadPoolExecutor(len(shares)) as threads:
            return [threads.submit(score, *each) for each in enumerate(shares)]

    return call


@pytest.mark.parametrize(("size", "grades"), [(3, [[2, 0], [1, 1], [2, 0]]), (6, [[2, 0], [1, 4], [5, 3]])])
def test_trl_gathers_a_group_from_its_processes(server, on_processes, size, grades):
    shares = [["ccc", "a"], ["bb", "eeeee"], ["ffffff", "dddd"]]
    assert [each.result() for each in on_processes(shares, size, "group")] == grades
    assert len(server.judge.seen) == 6 // size


def test_a_failure_in_one_of_trls_processes_stops_them_all(on_processes):
    for each in on_processes([["a"], ["bb"]], 2, "rubric"):
        with pytest.raises(ClientError, match="needs a rubric"):
            each.result()


def test_trl_keeps_two_rows_with_one_prompt_apart(server):
    reward, texts = trl.RewardFunction(server.url, model="group"), ["bb", "a", "ccc", "dddd"]
    assert reward(["why"] * 4, texts, reference=[1, 1, 2, 2], log_metric=trainer_of(2)) == [1, 0, 0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"rubric": "Be kind."},
        {"rubric": [4.0, float("nan")]},
        {"rubric": {"file": b"\x00"}},
        {"tools": [{"name": "hammer", "price": 3}]},
    ],
)
def test_a_column_that_has_a_fields_name_by_chance_is_not_sent(columns):
    (pair,) = trl.RewardFunction()._pairs(["why"], ["so"], {name: [each] for name, each in columns.items()})
    assert pair.keys() == {"prompt", "response", "id", "group"}


def test_a_data_frames_nan_in_a_rubric_counts_as_absent():
    rubric = [{"criterion": "is right", "points": 2, "tags": float("nan")}]
    (pair,) = trl.RewardFunction()._pairs(["why"], ["so"], {"rubric": [rubric]})
    assert pair["rubric"] == [{"criterion": "is right", "points": 2}]


def test_a_rubric_whose_json_is_broken_is_named(server):
    with pytest.raises(APIError, match=r"rubric must be a list of texts.* not '\[.is right"):
        trl.RewardFunction(server.url, model="rubric")(["why"], ["so"], rubric=['["is right'])


def test_a_judge_is_not_shown_ifevals_columns_as_an_answer(server, ways):
    columns = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    assert ways.file([("a", columns), ("bb", columns)], model="group") == [0, 1]
    assert "no_comma" not in json.dumps(server.judge.seen)

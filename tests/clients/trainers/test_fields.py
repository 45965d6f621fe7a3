"""A mixed data set, as Arrow stores it, earns the same rewards through every trainer and file format."""

import asyncio
import csv
import json
from types import SimpleNamespace

import httpx
import numpy as np
import pyarrow.parquet
import pytest
import torch
import trl as real_trl
from datasets import Dataset

from rewardserve.clients import APIError, ClientError, RewardClient, openrlhf, slime, trl, verl
from rewardserve.serve.cli import main
from tests.support.models.catalogs import built
from tests.support.models.checkpoints import reference_scores, save_classifier, save_language_model
from tests.support.models.encoding import chat, stock_ids, stock_text, turn
from tests.support.models.group_judge import grade_by_length
from tests.support.models.questions import chat_reply, mock_endpoint
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.serve.listening import listening
from tests.support.serve.server import app_client
from tests.support.trainers import tiny_config
from tests.support.waiting import wait_until

POLICY = chat_tokenizer()
PROMPT = stock_text(POLICY, chat("why"), add_generation_prompt=True)
RUBRIC = [
    {"criterion": "MET", "points": 3, "tags": ["a"]},
    {"criterion": "other", "points": 1},
    {"criterion": "also MET", "points": -1},
]
INSTRUCTIONS = {
    "instruction_id_list": ["punctuation:no_comma", "keywords:existence", "startend:end_checker"],
    "kwargs": [{}, {"keywords": ["sky"]}, {"end_phrase": "blue"}],
}
CALL = {"name": "add", "arguments": {"a": 1}}
CODE = {"inputs": ["2\n"], "outputs": ["4\n"]}
CASES = [
    ("Answer: (B)", {"task": "choice", "reference": ["B"]}, 1),
    ("the sky is red", {"task": "constraints", "reference": INSTRUCTIONS}, 2 / 3),
    (f"<tool_call>{json.dumps(CALL)}</tool_call>", {"task": "tool_call", "reference": [CALL]}, 1),
    ("blue sky", {"task": "f1", "reference": {"text": ["blue", "green"]}}, 2 / 3),
    ("```python\nprint(2 * int(input()))\n```", {"task": "code", "reference": CODE}, 1),
    ("because", {"task": "rubric", "rubric": RUBRIC}, 2 / 4),
]
RESPONSES = [response for response, *_ in CASES]
EXPECTED = pytest.approx([score for *_, score in CASES])
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TRAJECTORY = [
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    turn("tool", "2"),
]


def stored_rows():
    """One table, so the references are text, and each row has the others' keys as nulls."""
    rows = [{"reference": None, "rubric": None, **fields} for _, fields, _ in CASES]
    for row in rows:
        if isinstance(row["reference"], dict | list):
            row["reference"] = json.dumps(row["reference"])
    return Dataset.from_list(rows).to_list()


def judge(body):
    question = body["messages"][-1]["content"]
    if "Criterion:" in question:
        return chat_reply(json.dumps({"criteria_met": question.endswith("MET")}))
    return grade_by_length(body)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("reward"), tokenizer=POLICY)
    rules = {
        "choice": {},
        "constraints": {"partial_credit": True},
        "tool_call": {},
        "f1": {},
        "code": {"allow_execution": True},
    }
    components = [{"model": name, "when": name} for name in (*rules, "rubric", "group")]
    with pytest.MonkeyPatch.context() as patch, mock_endpoint(patch) as endpoint:
        endpoint.reply = judge
        with built(
            *({"name": name, "kind": "rule", "rule": name, "workers": 1, **rules[name]} for name in rules),
            {"name": "rubric", "kind": "rubric", **endpoint.settings},
            {"name": "group", "kind": "judge", "verdict": "group", "scale": [0, 9], **endpoint.settings},
            {"name": "mixed", "kind": "hybrid", "components": components},
            {"name": "tiny", "path": folder, "max_length": 96},
        ) as models:
            settings = {"policy_tokenizer": str(folder), "gold_model": "rubric", "gold_share": 1}
            with listening(app_client(*models.values(), default="mixed", **settings).app) as url:
                yield SimpleNamespace(url=url, folder=folder, models=models, endpoint=endpoint)


def sample(response, label=None, **metadata):
    status, tokens = SimpleNamespace(value="completed"), POLICY.encode(f"{PROMPT}{response}<|im_end|>\n")
    others = {"index": 0, "group_index": 5, "status": status, "weight_versions": [], "tokens": tokens}
    return SimpleNamespace(prompt=PROMPT, response=response, label=label, metadata=metadata, **others)


@pytest.fixture
def by_manager(server, manager_class):
    def score(response, row, **settings):
        config = SimpleNamespace(reward={"reward_kwargs": {"url": server.url, **settings}})
        prompt, ids = POLICY.encode(PROMPT), POLICY.encode(f"{response}<|im_end|>")
        batch = {
            "prompts": torch.tensor([7, 7, *prompt]),
            "responses": torch.tensor([*ids, 9]),
            "attention_mask": torch.tensor([0, 0, *[1] * len(prompt + ids), 0]),
        }
        item = SimpleNamespace(batch=batch, non_tensor_batch={"raw_prompt": np.array(chat("why")), **row})
        return asyncio.run(manager_class(config=config, tokenizer=POLICY).run_single([item]))["reward_score"]

    return score


def test_trl_sends_the_columns_by_name_and_the_monitor_gives_them_to_gold(server):
    columns = Dataset.from_list(stored_rows()).to_dict()
    reward = trl.RewardFunction(server.url, run="mix")
    assert reward([chat("why")] * len(CASES), RESPONSES, **columns) == EXPECTED

    def total():
        return reward.client.run("mix")["total"]

    wait_until(
        lambda: reward.client.runs()["runs"] and total()["gold"] and total()["gold_failed"] == 5, seconds=60
    )
    assert total()["gold"]["mean"] == 2 / 4
    assert [each["mean"] for each in total()["components"].values()] == EXPECTED


def test_the_monitor_follows_a_rubrics_merits_and_faults_and_the_length_of_ids(server):
    with RewardClient(server.url) as client:
        client.score([{"prompt": "why", "response": "so", "rubric": RUBRIC}], model="rubric", run="one")
        client.score([{"token_ids": [5, 6, 7], "group": 1}], model="tiny", run="ids")
        wait_until(lambda: {"one", "ids"} <= {each["run"] for each in client.runs()["runs"]})
        components, ids = client.run("one")["total"]["components"], client.run("ids")["total"]
    assert {name: each["mean"] for name, each in components.items()} == {"merits met": 0.5, "faults met": 1}
    assert ids["length"]["mean"] == 3


def test_verl_finds_the_fields_in_extra_info_or_in_a_named_column(server, by_manager):
    managed, computed = [], []
    for response, row in zip(RESPONSES, stored_rows(), strict=True):
        rubric = row["rubric"] and np.array(row["rubric"])
        stored = {"data_source": row["task"], "reward_model": {"ground_truth": row["reference"]}}
        managed.append(by_manager(response, {**stored, "extra_info": {"rubric": rubric, "task": "other"}}))
        arguments = row["task"], response, row["reference"], {"raw_prompt": "why", "checks": rubric}
        result = asyncio.run(verl.compute_score(*arguments, url=server.url, columns={"rubric": "checks"}))
        computed.append(result["score"])
    assert managed == computed == EXPECTED


def test_slimes_hook_finds_the_fields_in_the_metadata(server):
    samples = [
        sample(response, fields.get("reference"), task=fields["task"], rubric=fields.get("rubric"))
        for response, fields, _ in CASES
    ]
    assert asyncio.run(slime.reward(SimpleNamespace(rm_url=server.url), samples)) == EXPECTED


@pytest.mark.parametrize("written", [dict, json.dumps])
def test_a_label_can_hold_the_fields_where_a_trainer_sends_nothing_else(server, written):
    labels = [written({"pair_fields": fields}) for _, fields, _ in CASES]
    queries, prompts = [f"{PROMPT}{response}<|im_end|>" for response in RESPONSES], [PROMPT] * len(CASES)
    assert openrlhf.RewardFunction(server.url)(queries, prompts, labels)["rewards"] == EXPECTED
    body = {"query": queries, "prompts": prompts, "labels": labels}
    assert httpx.post(f"{server.url}/get_reward", json=body).json()["rewards"] == EXPECTED
    body = {"prompt": PROMPT, "response": "because<|im_end|>", "label": labels[-1]}
    assert httpx.post(f"{server.url}/slime/reward", json=body).json() == 2 / 4


@pytest.mark.parametrize(
    ("label", "problem"),
    [
        ('{"pair_fields": {"task"', "not valid JSON"),
        ({"pair_fields": [1]}, "must be an object"),
        ({"pair_fields": {}, "task": "f1"}, "'task' beside pair_fields"),
        ({"pair_fields": {"rubrik": ["a"]}}, "unknown field 'rubrik'"),
    ],
)
def test_a_malformed_label_fails_its_rollout_alone(server, label, problem):
    labels = [label, {"pair_fields": CASES[0][1]}]
    body = {"query": [f"{PROMPT}B<|im_end|>"] * 2, "prompts": [PROMPT] * 2, "labels": labels}
    reply = httpx.post(f"{server.url}/get_reward?on_error=-9", json=body).json()
    assert reply["rewards"] == [-9, 1]
    assert problem in reply["details"][0]["error"]["message"]


def test_an_agents_turns_and_tools_reach_the_model(server, by_manager):
    tools = [{**TOOLS[0], "padding": None}]
    fields = {"task": "tool_call", "reference": CALL}
    columns = {name: [value] for name, value in fields.items()}
    options = {"truncation": "middle", "on_dropped": "error"}
    assert trl.RewardFunction(server.url, **options)([chat("why")], [TRAJECTORY], **columns) == [1]
    added = {"pair_fields": {**fields, "response": TRAJECTORY}}
    assert by_manager("all the turns", {"tool_extra_fields": added}, **options) == 1
    args = SimpleNamespace(rm_url=f"{server.url}?truncation=middle")
    assert asyncio.run(slime.reward(args, sample("all the turns", **added))) == 1

    whole = {"pair_fields": {"messages": [*chat("why"), *TRAJECTORY], "tools": tools}}
    reward = trl.RewardFunction(server.url, columns={"tools": "offered"})
    for send in (
        lambda row: reward(["why"], [TRAJECTORY], offered=[tools], **{k: [v] for k, v in row.items()}),
        lambda row: by_manager("", {"extra_info": row, "data_source": "rubric", "tool_extra_fields": whole}),
        lambda row: asyncio.run(slime.reward(args, sample("", **row, **whole))),
    ):
        send({"task": "rubric", "rubric": ["MET"]})
        question = server.endpoint.seen[-1][2]["messages"][-1]["content"]
        assert ("tool: 2" in question, '"parameters"' in question, "padding" in question) == (
            True,
            True,
            False,
        )


def test_trl_sends_its_own_tools_or_those_of_a_mapped_column():
    def add(a: int):
        """Adds one.

        Args:
            a: The number.
        """

    def sent(trainer=None, settings=(), **columns):
        kwargs = {**columns, "log_metric": SimpleNamespace(__self__=trainer)}
        return trl.RewardFunction(**dict(settings))._pairs(["why"], ["so"], kwargs)[0].get("tools")

    (tool,) = sent(SimpleNamespace(tools=[add]))
    assert tool["function"]["parameters"]["properties"] == {
        "a": {"type": "integer", "description": "The number."}
    }
    assert sent(settings={"columns": {"tools": "tools"}}, tools=[json.dumps(TOOLS)]) == TOOLS
    assert sent(tools=[TOOLS]) is sent(SimpleNamespace(tools=[add]), {"columns": {"tools": None}}) is None


def test_sampled_ids_score_as_transformers_scores_them(server, by_manager):
    expected = pytest.approx(reference_scores(server.folder, [("why", "it is")]), abs=1e-4)
    args = SimpleNamespace(rm_url=f"{server.url}?model=tiny")
    misleading = sample("it is")
    misleading.response = "other text"
    assert [asyncio.run(slime.reward_from_ids(args, misleading))] == expected
    ids = stock_ids(POLICY, chat("why", "it is"))[:-1]  # A policy stops before the template's last newline.
    direct = pytest.approx(server.models["tiny"].score([{"token_ids": ids}]).scores[0], abs=1e-5)
    assert by_manager("it is", {}, model="tiny", token_ids=True) == direct != expected


@pytest.mark.parametrize("prompt", ["why", chat("why")])
def test_trls_own_trainer_sends_the_ids_that_it_sampled(server, tmp_path, prompt):
    config = tiny_config(
        "GRPO", tmp_path / "run", max_steps=1, per_device_train_batch_size=2, logging_steps=1
    )
    reward, sampled = trl.RewardFunction(server.url, model="tiny", token_ids=True), []
    trainer = real_trl.GRPOTrainer(
        str(save_language_model(tmp_path / "policy", tokenizer=POLICY, vocab_size=len(POLICY))),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": prompt}]),
    )
    generate = trainer._generate
    trainer._generate = lambda *given: sampled.append(generate(*given)) or sampled[-1]
    trainer.train()
    pairs = [{"token_ids": start + rest} for start, rest in zip(*sampled[0][:2], strict=True)]
    expected = np.mean(server.models["tiny"].score(pairs).scores)
    assert trainer.state.log_history[0]["reward"] == pytest.approx(expected, abs=1e-4)


def test_a_group_judge_gets_whole_groups_from_trl_and_slime(server):
    state = SimpleNamespace(num_generations=2)
    log_metric = type("Method", (), {"__self__": state, "__call__": lambda *_: None})()
    reward = trl.RewardFunction(server.url, batch_size=1)
    batch = (["why", "why", "what", "what"], ["a", "bbb", "dddd", "cc"])
    assert reward(*batch, task=["group"] * 4, log_metric=log_metric) == [0, 1, 1, 0]
    state.num_generations = 8
    with pytest.raises(ClientError, match="4 completions from groups of 8"):
        reward(*batch, task=["group"] * 4, log_metric=log_metric)

    samples = [sample(response, task="group") for response in ("ccc", "a", "bb")]
    assert asyncio.run(slime.reward(SimpleNamespace(rm_url=server.url, group_rm=True), samples)) == [2, 0, 1]
    with pytest.raises(ClientError, match="--group-rm"):
        asyncio.run(slime.reward(SimpleNamespace(rm_url=server.url), samples[0]))


def test_a_group_judge_is_refused_where_rollouts_come_one_at_a_time(server, by_manager):
    with pytest.raises(ClientError, match="verl sends each rollout by itself"):
        by_manager("a", {"data_source": "group"}, on_error=-9)
    with pytest.raises(APIError, match="OpenRLHF sends each rollout by itself"):
        openrlhf.RewardFunction(server.url, model="group", on_error=-9)([f"{PROMPT}a"], [PROMPT], [""])
    reply = httpx.post(f"{server.url}/slime/reward?model=group", json={"prompt": PROMPT, "response": "a"})
    assert "--group-rm" in reply.json()["error"]["message"]


def scored_file(server, path, rows, model):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(Dataset.from_list(rows).data.table, path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        with path.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, rows[0])
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
                )
    output = path.with_name(f"scored-{path.stem}.jsonl")
    assert main(["score", model, str(path), "--url", server.url, "--output", str(output)]) == 0
    return [json.loads(line)["score"] for line in output.read_text().splitlines()]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_files_carry_the_fields_trajectories_ids_and_groups(server, tmp_path, ending):
    def scored(name, rows, model):
        return scored_file(server, tmp_path / f"{name}.{ending}", rows, model)

    rows = [
        {"prompt": "why", "response": text, **row} for text, row in zip(RESPONSES, stored_rows(), strict=True)
    ]
    assert scored("mixed", rows, "mixed") == EXPECTED
    rows = [{"prompt": "why", "response": "the sky is red", **INSTRUCTIONS}]
    assert scored("ifeval", rows, "constraints") == pytest.approx([2 / 3])
    rows = [{"prompt": "why", "response": "so", "rubrics": each} for each in (RUBRIC, RUBRIC[:2])]
    assert scored("healthbench", rows, "rubric") == [2 / 4, 3 / 4]
    references = [CALL, {"name": "add", "arguments": {"b": 1}}]
    rows = [{"messages": [*chat("why"), *TRAJECTORY], "reference": each} for each in references]
    assert scored("agent", rows, "tool_call") == [1, 0]
    rows = [{"prompt": "why", "response": "a" * size, "group": size % 2} for size in (3, 2, 1, 4)]
    assert scored("groups", rows, "group") == [1, 0, 0, 1]
    expected = pytest.approx(reference_scores(server.folder, [("why", "it is")]), abs=1e-4)
    assert scored("ids", [{"token_ids": sample("it is").tokens}], "tiny") == expected
    by_chance = {"prompt": "why", "response": "it is", "rubric": "Be kind.", "token_ids": "[1 2]"}
    assert scored("plain", [by_chance], "tiny") == expected

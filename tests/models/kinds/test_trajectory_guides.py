"""The examples in the guides to agent trajectories and token ids."""

import json

import pytest

from rewardserve.models import load
from rewardserve.serve.cli import main
from tests.support.models.checkpoints import save_classifier
from tests.support.models.encoding import chat, turn
from tests.support.serve.listening import listening
from tests.support.serve.server import app_client
from tests.test_docs import DOCS, blocks


def run(guide, old, new):
    (code,), variables = blocks(DOCS / "guides" / guide, "python"), {}
    exec(code.replace(old, new), variables)
    return variables


def test_the_trajectory_keeps_its_ends_and_gets_a_score_for_each_turn(tmp_path, capsys):
    with load(save_classifier(tmp_path), max_length=400) as model:
        with listening(app_client(model).app) as url:
            found = run("agents.md", "http://127.0.0.1:8000", url)
        pairs = [{"messages": found["messages"][:end]} for end in (3, 5)]
        expected = model.score(pairs, truncation="middle").scores
    assert found["reply"].details[0].turn_scores == pytest.approx(expected, abs=1e-4)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("Make the tests", "characters cut", "All passed.", "pass now."))


def test_each_value_is_of_the_state_before_its_token(tmp_path):
    found = run("token-ids.md", "Skywork/Skywork-Reward-V2-Qwen3-0.6B", str(save_classifier(tmp_path)))
    prompt, sampled = found["prompt_ids"], found["sampled_ids"]
    with load(tmp_path, kind="value") as model:
        expected = model.score([{"token_ids": prompt + sampled[:end]} for end in range(len(sampled))]).scores
    assert found["values"] == pytest.approx(expected, abs=1e-4)


def score_row(folder, row, *flags):
    rows, scored = folder / "rows.jsonl", folder / "scored.jsonl"
    rows.write_text(json.dumps(row))
    assert main(["score", str(folder), str(rows), "-o", str(scored), "--overwrite", *flags]) == 0
    return json.loads(scored.read_text())


def test_the_score_command_gives_scores_for_turns_and_values_for_ids(tmp_path):
    messages = [*chat("why", "ok"), turn("tool", "x" * 900), turn("assistant", "yes"), turn("tool", "done")]
    with load(save_classifier(tmp_path), max_length=200) as model:
        turns = model.score([{"messages": messages[:end]} for end in (2, 4, 5)], truncation="middle").scores
        values = model.score([{"token_ids": [5]}, {"token_ids": [5, 6]}]).scores
    row = score_row(tmp_path, {"messages": messages}, "--max-length=200", "--truncation=middle", "--per-turn")
    assert [*row["score_details"]["turn_scores"], row["score"]] == pytest.approx(turns, abs=1e-4)
    row = score_row(tmp_path, {"token_ids": [5, 6]}, "--per-token")
    assert row["score_details"]["token_values"] == pytest.approx(values, abs=1e-4)


def test_the_score_command_can_fail_a_row_whose_content_was_dropped(tmp_path):
    row = {"messages": [turn("user", "why", name="Ann"), turn("assistant", "no")]}
    row = score_row(save_classifier(tmp_path), row, "--on-dropped=error", "--on-error=null")
    assert row["score"] is None
    assert "prompt[0].name" in row["score_error"]

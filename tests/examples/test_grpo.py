import json
import subprocess
import sys
from pathlib import Path

import pytest

from rewardserve.clients import RewardClient
from tests.support.serve.server import Server

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_two_steps_of_the_example_train_on_the_servers_rewards(tmp_path):
    output = tmp_path / "two-steps"
    with Server("--config", EXAMPLES / "grpo.yaml") as server:
        url = server.wait_until_ready()
        command = [sys.executable, EXAMPLES / "grpo.py", "--url", url, "--steps", "2", "--output", output]
        subprocess.run(command, check=True, timeout=900)
        with RewardClient(url) as client:
            series = client.run("two-steps")["series"]

    log = json.loads((output / "log.json").read_text())
    assert [(point["first"], point["items"], point["groups"]) for point in series] == [(0, 8, 2), (1, 8, 2)]
    for row, point in zip(log, series, strict=True):
        helpful, short = (row[f"rewards/rewardserve/components/{name}"] for name in ("helpful", "short"))
        assert row["reward"] == pytest.approx(
            helpful + short - row["completions/clipped_ratio"] / 2, abs=1e-4
        )
        assert row["reward"] == pytest.approx(point["reward"]["mean"], abs=1e-4)
        assert row["grad_norm"] > 0
    assert (output / "reward.png").stat().st_size > 0


def test_the_mixed_run_grades_each_task_with_its_own_model(tmp_path):
    output = tmp_path / "mixed"
    with Server("--config", EXAMPLES / "mixed.yaml") as server:
        url = server.wait_until_ready()
        flags = ["--mixed", "--url", url, "--steps", "2", "--output", output]
        subprocess.run([sys.executable, EXAMPLES / "grpo.py", *flags], check=True, timeout=900)
        with RewardClient(url) as client:
            series = client.run("mixed")["series"]

    log = json.loads((output / "log.json").read_text())
    for row, point, models in zip(log, series, (["maths", "choice"], ["constraints", "rubric"]), strict=True):
        assert {name: part["count"] for name, part in point["components"].items()} == dict.fromkeys(models, 4)
        parts = [row[f"rewards/rewardserve/components/{name}"] for name in models]
        assert row["reward"] == pytest.approx(sum(parts) / 2, abs=1e-4)
    assert series[1]["components"]["rubric"]["std"] > 0
    assert log[1]["grad_norm"] > 0
    assert (output / "reward.png").stat().st_size > 0

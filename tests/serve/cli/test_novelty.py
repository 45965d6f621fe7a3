"""Novelty from end to end: the commands that make and use a file, and the guide's examples."""

import json
from pathlib import Path

import pytest
import yaml

from rewardserve.models import load
from rewardserve.serve.cli import build_parser, main
from rewardserve.serve.cli.flags import catalog_from
from tests.support.models.checkpoints import save_classifier, save_language_model
from tests.support.models.novelty import novelties, pairs, plain_novelties, rows, write_rows
from tests.support.serve.server import app_client
from tests.test_docs import DOCS, blocks, shell_commands

REFERENCE, NEW = rows(range(24)), pairs(rows(range(50, 56)))
GUIDE = DOCS / "guides/novelty.md"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), REFERENCE)

    def command(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        return capsys.readouterr()[status]

    return command


def test_the_guides_examples(run, other_folder, capsys):
    def on_the_tiny_model(text):
        return str(other_folder) if text == "demo" else text

    write_rows(Path("preferences.jsonl"), REFERENCE)
    write_rows(Path("test.jsonl"), rows(range(50, 60)))
    calibrate, serve, evaluate = (
        [*map(on_the_tiny_model, each)] for each in shell_commands(GUIDE, "rewardserve")
    )
    assert yaml.safe_load(run(*calibrate))["novelty"] == "demo.novelty"
    assert catalog_from(build_parser().parse_args(serve)).settings()[0].novelty == "demo.novelty"
    assert "By novelty" in run(*evaluate, "--report", "report.html")

    (code,), (settings,) = blocks(GUIDE, "python"), blocks(GUIDE, "yaml")
    variables = {}
    exec(code.replace('"demo"', repr(str(other_folder))), variables)
    expected, step = plain_novelties(other_folder, REFERENCE, variables["pairs"])
    assert [*map(float, capsys.readouterr().out.split())] == pytest.approx(expected, abs=step)

    Path("models.yaml").write_text(settings.replace("path: demo", f"path: {other_folder}"))
    with load("models.yaml") as model:
        http = app_client(model)
        reply = http.post("/score", json={**variables["pairs"][1], "run": "r"}).json()
    assert (reply["details"][0]["novelty"], reply["details"][0]["raw"] - reply["scores"][0]) == pytest.approx(
        (1, 2)
    )


@pytest.mark.parametrize("flags", [[], ["--ensemble", 2]])
def test_fit_saves_a_file_that_fits_the_folder_wherever_it_goes(run, tmp_path, flags):
    test = write_rows(Path("test.jsonl"), rows(range(30, 34)))
    printed = run(
        "fit", save_language_model(tmp_path / "base"), "rows.jsonl", "-o", "out", "--test", test, *flags
    )
    assert "--novelty out/fit.novelty" in printed
    moved = Path("out").rename("moved")
    expected, step = plain_novelties(moved, REFERENCE, NEW)
    with load(moved, novelty=moved / "fit.novelty") as model:
        assert novelties(model.score(NEW)) == pytest.approx(expected, abs=step)


@pytest.mark.parametrize(
    ("old", "new"),
    [("PS", ["novelty_penalty", "standardise", "clip"]), ("SP", ["standardise", "novelty_penalty", "clip"])],
)
def test_calibrating_keeps_a_penalty_in_its_units_and_needs_no_old_file(run, other_folder, old, new):
    named = {
        "P": {"novelty_penalty": {"weight": 2, "after": 0.5}},
        "S": {"standardise": {"mean": 5, "std": 5}},
    }
    entry = {"path": str(other_folder), "novelty": "file", "transforms": [named[each] for each in old]}
    Path("models.yaml").write_text(json.dumps({"models": [entry]}))
    plain = yaml.safe_load(run("calibrate", other_folder, "rows.jsonl", "--clip", 0.1))["transforms"]
    for _ in range(2):  # The second time, it replaces the file.
        found = yaml.safe_load(
            run("calibrate", "--config", "models.yaml", "rows.jsonl", "--clip", 0.1, "--novelty", "file")
        )
    assert [name for each in found["transforms"] for name in each] == new
    assert named["P"] in found["transforms"]
    assert found["transforms"][-1]["clip"] == pytest.approx(plain[-1]["clip"], abs=1e-3)


def test_a_model_without_weights_gets_a_setting_to_paste(run, tmp_path):
    entry = {"path": str(save_classifier(tmp_path / "two", labels=2)), "kind": "multi-objective"}
    Path("models.yaml").write_text(json.dumps({"models": [entry]}))
    printed = run("calibrate", "--config", "models.yaml", "rows.jsonl", "--novelty", "file")
    assert printed.endswith("weigh the model's objectives.\nnovelty: file\n")


def test_calibrate_destroys_nothing_and_leaves_nothing_when_it_fails(
    run, other_folder, tmp_path, monkeypatch, capsys
):
    before = Path("rows.jsonl").read_text()
    with pytest.raises(SystemExit):
        main(["calibrate", str(other_folder), "out", "--novelty", "rows.jsonl"])
    assert "exists and is not a novelty file" in capsys.readouterr().err
    encoder = save_classifier(tmp_path / "encoder", "bert")
    assert "is an encoder" in run("calibrate", encoder, "rows.jsonl", "--novelty", "out", status=1)
    assert "cannot be written" in run(
        "calibrate", other_folder, "rows.jsonl", "--novelty", "no/out", status=1
    )
    assert "at least 5" in run(
        "calibrate", other_folder, "rows.jsonl", "--rows", 4, "--novelty", "out", status=1
    )
    monkeypatch.setenv("REWARDSERVE_NOVELTY", "out")  # It names a file to read.
    run("calibrate", other_folder, "rows.jsonl")
    assert (Path("rows.jsonl").read_text(), Path("out").exists()) == (before, False)

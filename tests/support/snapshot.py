"""Records this checkout as a release, in tests/released/VERSION. `make snapshot` runs it."""

import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from rewardserve.models import load
from rewardserve.serve.cli import main
from tests.support import releases
from tests.support.models import every_kind
from tests.support.models.checkpoints import edit_weights
from tests.support.models.heads import edit_config
from tests.support.models.tokenizers import WORDS
from tests.support.surface import PARTS

OWN_FUNCTION = "def score(response):\n    return len(response)\n"
RULES = {
    "choice": {},
    "code": {"allow_execution": True},
    "constraints": {},
    "exact": {},
    "f1": {},
    "json_schema": {},
    "length": {},
    "math": {},
    "python": {"function": "own_reward:score"},
    "regex": {},
    "tool_call": {},
}
STORED = ("own_reward.py", "rows.jsonl", "scored.jsonl.resume", "cache", "state")
PERIOD = 257


def take(release):
    if release.exists():
        sys.exit(f"{release} exists, and a release's snapshot is never taken again")
    with tempfile.TemporaryDirectory() as scratch:
        work, draft = Path(scratch, "work"), Path(scratch, "draft")
        for folder in (work / "checkpoints", draft / "surface", draft / "files", draft / "reports"):
            folder.mkdir(parents=True)
        for name, facts in PARTS.items():
            (draft / "surface" / f"{name}.txt").write_text(
                "".join(f"{each}\n" for each in sorted({*facts()}))
            )
        with releases.working_in(work):
            _record_behaviour(draft)
        shutil.copytree(draft, release)


def _record_behaviour(draft):
    checkpoints = [*_save_checkpoints(), "fitted"]
    _write_inputs()
    _write_json(draft / "fingerprints.json", _fingerprinted())
    _write_json(draft / "fitted_model.json", _fit())
    _write_json(draft / "run.json", _monitor_a_run())
    for name, arguments in releases.REPORTING.items():
        _write_json(draft / "reports" / f"{name}.json", releases.report_of(*arguments))
    shutil.move("saved_scores.jsonl", draft / "reports")
    _leave_a_job_unfinished()
    for name in STORED:
        shutil.move(name, draft / "files")
    for name in checkpoints:
        shutil.move(name, "checkpoints")
    shutil.make_archive(draft / "checkpoints", "zip", "checkpoints")


def _save_checkpoints():
    folders = every_kind.save_checkpoints(Path())
    for folder in folders.values():
        edit_weights(folder, _make_compressible)
    edit_config(folders["critic"], "config.json", base_model_name_or_path="base")
    return list(folders)


def _make_compressible(tensors):
    for tensor in tensors.values():
        if tensor.ndim > 1:
            steps = torch.arange(tensor.numel()) % PERIOD
            tensor.copy_(((steps**3 + len(tensor) * steps) % PERIOD / 1024 - 0.125).view_as(tensor))


def _write_inputs():
    """The last row is too long for the `score` job."""
    rows = [{"prompt": f"why {word}", "chosen": f"yes it is {word}", "rejected": "no"} for word in WORDS[:11]]
    rows.append({"prompt": "why", "chosen": "word " * 70, "rejected": "no"})
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("own_reward.py").write_text(OWN_FUNCTION)


def fingerprinted_kinds():
    kinds = [
        {"name": name, "kind": name, **given, **(releases.ON_ANY_CPU if "path" in given else {})}
        for name, given in every_kind.MODELS.items()
        if name not in ("rule", "endpoint judge")
    ]
    adjusted = {"transforms": ["sigmoid"], "defaults": {"truncation": "response_end"}, "max_characters": 99}
    return [
        *kinds,
        {"name": "rule", "kind": "rule", "rule": "exact"},
        {"name": "adjusted", "kind": "scalar", "path": "classifier", **releases.ON_ANY_CPU, **adjusted},
    ]


def _fingerprinted():
    rules = {name: [{"name": name, "kind": "rule", "rule": name, **given}] for name, given in RULES.items()}
    return {
        group: {"models": entries, "fingerprints": releases.fingerprints_of(*entries)}
        for group, entries in {"kinds": fingerprinted_kinds(), **rules}.items()
    }


def _fit():
    releases.report_of(*releases.FIT, "-o", "fitted")
    with load("fitted", **releases.ON_ANY_CPU) as model:
        return {"fingerprint": model.fingerprint, "scores": model.score(releases.PAIRS).scores}


def _monitor_a_run():
    pairs = [
        {"prompt": prompt, "response": text, "id": text, "group": "a"} for prompt, text in releases.PAIRS
    ]
    with releases.monitoring("state") as http:
        for step in range(2):
            http.post("/score", json={"pairs": pairs, "run": "run", "step": step}).raise_for_status()
        return http.get("/runs/run").raise_for_status().json()


def _leave_a_job_unfinished():
    Path("scored.jsonl").unlink()
    assert main(releases.SCORE) == 1


def _write_json(file, value):
    file.write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    take(releases.FOLDER / version("rewardserve"))

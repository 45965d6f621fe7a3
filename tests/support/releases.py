"""The releases in tests/released, and the steps that taking a snapshot and testing against it share."""

import io
import json
import os
import shutil
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from rewardserve.models.kinds import rule
from rewardserve.models.offline.check import measure
from rewardserve.serve.cli import main
from tests.support.models.catalogs import built
from tests.support.serve.server import app_client

FOLDER = Path(__file__).parents[1] / "released"
RELEASES = sorted(path for path in FOLDER.glob("*") if path.is_dir())

ON_ANY_CPU = {"device": "cpu", "dtype": "float32"}
FIXED_VERSIONS = {
    "python": "3.11",
    "math-verify": "0.9.0",
    "sympy": "1.14.0",
    "jsonschema": "4.26.0",
    "langdetect": "1.0.9",
}
"""These are rightly in a rule's fingerprint, but differ between machines."""

_FLAGS = ("--device", "cpu", "--dtype", "float32", "--json")
FIT = ("fit", "language", "rows.jsonl", "--cache", "cache", *_FLAGS)
SCORE = ("score", "classifier", "rows.jsonl", "-o", "scored.jsonl", "--max-length", "64", *_FLAGS)
REPORTING = {
    "audit": ("audit", "classifier", "rows.jsonl", "--sample", "3", *_FLAGS),
    "check": ("check", "classifier", "rows.jsonl", *_FLAGS),
    "eval": ("eval", "classifier", "rows.jsonl", "--save-scores", "saved_scores.jsonl", *_FLAGS),
    "fit": (*FIT, "-o", "refitted"),
    "score": (*SCORE, "--truncation", "response_end"),
}
PAIRS = [("why is the sky blue", "it is"), ("why is the sky blue", "no")]


def read_json(file):
    return json.loads(Path(file).read_text())


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@contextmanager
def working_in(folder):
    """Settings and reports then hold only relative paths."""
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@contextmanager
def unpacked(release, folder):
    """Works in a copy of the release's checkpoints and stored files."""
    shutil.copytree(release / "files", folder, dirs_exist_ok=True)
    shutil.unpack_archive(release / "checkpoints.zip", folder)
    with working_in(folder):
        yield


def report_of(*arguments):
    with (
        redirect_stdout(io.StringIO()) as output,
        patch.object(measure, "run_in_own_process", measure.run_here),
    ):
        assert main(arguments) == 0
    return json.loads(output.getvalue())


def fingerprints_of(*entries):
    digest_of = rule.digest_of

    def with_fixed_versions(identity):
        return digest_of({key: FIXED_VERSIONS.get(key, value) for key, value in identity.items()})

    with patch.object(rule, "digest_of", with_fixed_versions), built(*entries) as models:
        return {name: model.fingerprint for name, model in models.items()}


@contextmanager
def monitoring(state_dir):
    """Gives a client of an application that keeps its runs there."""
    with built({"name": "classifier", "path": "classifier", **ON_ANY_CPU}) as models:
        http = app_client(*models.values(), state_dir=state_dir)
        try:
            yield http
        finally:
            http.app.state.service.close()


def corrected_since(release):
    """Names the snapshot's models whose scores have been corrected. Each file has one correction."""
    corrections = (FOLDER.parent / "corrections" / release.name).glob("*.json")
    return {name for file in corrections for name in read_json(file)["models"]}

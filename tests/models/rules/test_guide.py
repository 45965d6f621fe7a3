"""The examples in the guide to verifiable rewards give the scores that it shows."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.models.rules import checked, rule_model
from tests.support.models.sandbox import working_bwrap

GUIDE = (Path(__file__).parents[3] / "docs/guides/verifiable-rewards.md").read_text()
MODELS = {
    model.pop("name"): model
    for block in re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)
    for model in yaml.safe_load(block)["models"]
}
ROWS = re.findall(r"^\| `(\w+)` \| `(.+)` \| `(.+)` \| ([\d.]+) \|$", GUIDE, re.MULTILINE)


@pytest.mark.parametrize("name", ["quiz", "follows", "calls", "overlap", "tests"])
def test_a_models_examples(name):
    if name == "tests":
        working_bwrap()
    rows = [row[1:] for row in ROWS if row[0] == name]
    assert rows
    with rule_model(**MODELS[name], workers=1, timeout=30) as model:
        for reference, response, score in rows:
            assert checked(model, response, json.loads(reference))["score"] == pytest.approx(float(score))

"""Models with deployments of their own, on real Ray."""

import json

import numpy as np
import pytest

from rewardserve.clients import APIError, RewardClient
from tests.support.checkpoints import reference_scores
from tests.support.server import Server

PAIRS = [("why is the sky blue", f"it is {number}") for number in range(4)]


def test_an_ensemble_reaches_across_deployments(tmp_path, folder, other_folder, model):
    models = [
        {"name": "both", "kind": "ensemble", "members": ["org/far", "near"]},
        {"name": "org/far", "path": str(folder), "max_length": 128, "placement": {"gpus": 0, "replicas": 2}},
        {"name": "near", "path": str(other_folder)},
    ]
    (tmp_path / "models.yaml").write_text(json.dumps({"default": "both", "models": models}))
    expected = np.array([reference_scores(each, PAIRS) for each in (folder, other_folder)])
    with Server("--config", tmp_path / "models.yaml", "--dtype", "float32") as server:
        client = RewardClient(server.wait_until_ready())
        titles = [" ".join(process.cmdline()) for process in server.processes()]
        assert sum("model0-org_far" in title for title in titles) == 2

        assert client.score(PAIRS).scores == pytest.approx(expected.mean(0), abs=1e-4)
        larger_than_a_grpc_message = {"prompt": PAIRS[0][0], "response": PAIRS[0][1], "metadata": "x" * 2**23}
        far = client.score([larger_than_a_grpc_message], model="org/far")
        assert (far.scores, far.fingerprint) == (pytest.approx(expected[0, :1], abs=1e-4), model.fingerprint)
        with pytest.raises(APIError, match="org/far: ") as raised:
            client.score([PAIRS[0], ("why", "~")])
        assert (raised.value.status, [item.index for item in raised.value.items]) == (500, [1])

        assert server.stop() == 0
        assert server.processes() == []

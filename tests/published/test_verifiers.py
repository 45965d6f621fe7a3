"""The scores on model cards. These download the models: set REWARDSERVE_TEST_PUBLISHED=1."""

import os

import pytest
import torch

from rewardserve.models import load

pytestmark = pytest.mark.skipif(
    os.environ.get("REWARDSERVE_TEST_PUBLISHED") != "1", reason="needs REWARDSERVE_TEST_PUBLISHED=1"
)


def test_nemotron_principle():
    pairs = [
        {"prompt": "What is 1+1?", "response": response, "principle": "correctness"}
        for response in ("1+1=2", "1+1=3")
    ]
    gpus = max(1, torch.cuda.device_count())
    with load("nvidia/Llama-3.3-Nemotron-70B-Reward-Principle", dtype="bfloat16", gpus=gpus) as model:
        assert model.score(pairs).scores == pytest.approx([4.875, -4.875], abs=0.5)

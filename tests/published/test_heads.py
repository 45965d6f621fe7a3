"""The example scores on published model cards. They were computed in half precision, so they are loose."""

import os

import pytest

from rewardserve.models import load

pytestmark = pytest.mark.skipif(
    os.environ.get("REWARDSERVE_TEST_PUBLISHED") != "1",
    reason="downloads large models; set REWARDSERVE_TEST_PUBLISHED=1",
)


def test_armorm():
    prompt = 'What are some synonyms for the word "beautiful"?'
    response = "Nicely, Beautifully, Handsome, Stunning, Wonderful, Gorgeous, Pretty, Stunning, Elegant"
    with load("RLHFlow/ArmoRM-Llama3-8B-v0.1", dtype="bfloat16") as model:
        [details] = model.score([(prompt, response)]).details
    helpsteer = [5 * value - 0.5 for value in details["objectives"].values()][:5]
    assert helpsteer == pytest.approx([2.78125, 2.859375, 3.484375, 1.3847656, 1.296875], abs=0.1)
    heaviest = ("code-complexity", "helpsteer-verbosity", "ultrafeedback-instruction_following")
    weights = [details["weights"][name] for name in heaviest]
    assert weights == pytest.approx([0.19922, -0.10864, 0.07861], abs=0.01)


def test_internlm2():
    responses = ["I have no idea.", "My name is InternLM2! A helpful AI assistant. What can I do for you?"]
    with load("internlm/internlm2-20b-reward", dtype="float16") as model:
        scores = model.score([("Hello! What's your name?", each) for each in responses]).scores
    assert scores == pytest.approx([-2.22265625, 0.767578125], abs=0.05)


def test_nemotron():
    with load("nvidia/Llama-3.3-Nemotron-70B-Reward-Multilingual", dtype="bfloat16") as model:
        scores = model.score([("What is 1+1?", "1+1=2"), ("What is 1+1?", "1+1=3")]).scores
    assert scores == pytest.approx([6.46875, -1.8828125], abs=0.3)

"""The examples on the model cards of process models. Each downloads a 7B checkpoint."""

import os

import pytest

from rewardserve.models import load

pytestmark = pytest.mark.skipif(
    os.environ.get("REWARDSERVE_TEST_PUBLISHED") != "1", reason="set REWARDSERVE_TEST_PUBLISHED=1 to run"
)

# Both questions are from GSM8K; the solutions and scores are from the two model cards.
FLAMINGOS = (
    "Sue lives in a fun neighborhood.  One weekend, the neighbors decided to play a prank on Sue.  On Friday "
    "morning, the neighbors placed 18 pink plastic flamingos out on Sue's front yard.  On Saturday morning, "
    "the neighbors took back one third of the flamingos, painted them white, and put these newly painted "
    "white flamingos back out on Sue's front yard.  Then, on Sunday morning, they added another 18 pink "
    "plastic flamingos to the collection. At noon on Sunday, how many more pink plastic flamingos were out "
    "than white plastic flamingos?"
)
FLAMINGO_STEPS = [
    "To find out how many more pink plastic flamingos were out than white plastic flamingos at noon on "
    "Sunday, we can break down the problem into steps. First, on Friday, the neighbors start with 18 pink "
    "plastic flamingos.",
    "On Saturday, they take back one third of the flamingos. Since there were 18 flamingos, (1/3 \\times 18 "
    "= 6) flamingos are taken back. So, they have (18 - 6 = 12) flamingos left in their possession. Then, "
    "they paint these 6 flamingos white and put them back out on Sue's front yard. Now, Sue has the original "
    "12 pink flamingos plus the 6 new white ones. Thus, by the end of Saturday, Sue has (12 + 6 = 18) pink "
    "flamingos and 6 white flamingos.",
    "On Sunday, the neighbors add another 18 pink plastic flamingos to Sue's front yard. By the end of "
    "Sunday morning, Sue has (18 + 18 = 36) pink flamingos and still 6 white flamingos.",
    "To find the difference, subtract the number of white flamingos from the number of pink flamingos: (36 - "
    "6 = 30). Therefore, at noon on Sunday, there were 30 more pink plastic flamingos out than white plastic "
    "flamingos. The answer is (\\boxed{30}).",
]
DUCKS = (
    "Janet\u2019s ducks lay 16 eggs per day. She eats three for breakfast every morning and bakes muffins "
    "for her friends every day with four. She sells the remainder at the farmers' market daily for $2 per "
    "fresh duck egg. How much in dollars does she make every day at the farmers' market?"
)
DUCK_STEPS = [
    "Janet's ducks lay 16 eggs per day.",
    "She eats three for breakfast every morning, so she has 16 - 3 = 13 eggs left.",
    "She bakes muffins for her friends every day with four eggs, so she has 13 - 4 = 9 eggs left.",
    "She sells the remainder at the farmers' market daily for $2 per fresh duck egg, so she makes 9 * $2 = "
    "${answer} every day at the farmers' market. The answer is: {answer}",
]


def test_qwen_math_prm():
    with load("Qwen/Qwen2.5-Math-PRM-7B") as model:
        details = model.score([{"prompt": FLAMINGOS, "steps": FLAMINGO_STEPS}]).details[0]
    # Published in bfloat16, in which other runs have given 0.154 for the second step.
    assert details["step_scores"] == pytest.approx([1.0, 0.1904296875, 0.9765625, 1.0], abs=0.06)
    assert details["first_faulty_step"] == 1


def test_math_shepherd():
    pairs = [{"prompt": DUCKS, "steps": [step.format(answer=n) for step in DUCK_STEPS]} for n in (18, 17)]
    with load("peiyi9979/math-shepherd-mistral-7b-prm") as model:
        right, wrong = model.score(pairs).details
    assert right["step_scores"] == pytest.approx([0.9955, 0.9958, 0.9983, 0.9957], abs=0.01)
    assert wrong["step_scores"] == pytest.approx([0.9955, 0.9958, 0.9983, 0.0240], abs=0.01)

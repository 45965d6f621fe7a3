import pytest

from tests.support.models.rules import checked, pair, refusal, rule_model


@pytest.fixture(scope="module")
def model():
    with rule_model("f1", workers=1) as model:
        yield model


@pytest.mark.parametrize(
    ("response", "reference", "precision", "recall"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1, 1),
        ("a tall iron tower", "the Eiffel Tower", 1 / 3, 1 / 2),
        ("tower tower tower", "Eiffel Tower", 1 / 3, 1 / 2),
        ("Gustave", ["Eiffel", "Gustave Eiffel"], 1, 1 / 2),
        ("in 1889", {"text": ["1889"], "answer_start": [4]}, 1 / 2, 1),
        ("1,889", 1889.0, 1, 1),
        ("<think>Lyon?</think>I looked it up. <answer>Paris, France</answer>", "Paris", 1 / 2, 1),
        (r"So \boxed{\text{Paris}}", "Paris", 1, 1),
        ("Paris<|im_end|>", "Paris", 1, 1),
        ("Portland, OR", "Portland", 1 / 2, 1),
        ("trick or treat now", "Trick or Treat", 3 / 4, 1),
    ],
)
def test_the_score_is_the_harmonic_mean(model, response, reference, precision, recall):
    assert checked(model, response, reference)["score"] == pytest.approx(2 / (1 / precision + 1 / recall))


def test_guesses_earn_nothing_unless_they_are_allowed(model):
    guesses = ["Paris or Rome", "Paris, Lyon, Nice", "Paris Lyon Nice", "Rome"]
    pairs = [pair(each, "Paris", prompt="Is it Paris, Lyon or Nice?") for each in guesses]
    assert model.score(pairs).scores == [0, 0, 0, 0]
    with rule_model("f1", workers=1, allow_degenerate=True, pass_reward=3, fail_reward=-1) as plain:
        assert plain.score(pairs).scores == [1, 1, 1, -1]


@pytest.mark.parametrize("reference", ["", "the", [], [None], True, {"a": 1}, ["x"] * 1001])
def test_a_reference_with_no_answer_is_refused(model, reference):
    assert refusal(model, "the", reference).code == "invalid_reference"

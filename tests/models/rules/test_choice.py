import pytest

from rewardserve.models.core.errors import ItemError
from rewardserve.models.rules.base import Case
from rewardserve.models.rules.choice import ChoiceRule
from tests.support.models.rules import checked, refusal, rule_model


def passed_by(response, references="ABCD", **settings):
    rule = ChoiceRule(**settings)
    verdicts = {each: rule.check(Case(response), rule.read_reference(each)) for each in references}
    return [each for each, verdict in verdicts.items() if verdict.outcome == "passed"]


@pytest.mark.parametrize(
    "response",
    [
        *(
            "Answer: (B)",
            "B) Paris",
            "**B**",
            r"\boxed{\text{B}}",
            "The correct option is B",
            "B",
            "b",
            "(b)",
        ),
        *("B.", "B. Paris", "B: Paris", "[B]", "Option B", "**Answer:** B", "**Answer: B**", "ANSWER: $B$"),
        *("<answer>B</answer>", "<answer>\nB) Paris\n</answer>", '{"answer": "B"}', "B<|im_end|>", "答案是B"),
        *(r"$\boxed{\textbf{(B)}\ 12}$", r"\[ \boxed{B} \]", "The answer is:\n\n**B) Paris**", "#### B"),
        *("Option B is correct.", "B is the correct answer.", "I would choose B.", "I think it's B."),
        *("The answer is B because A is too small.", "Answer: B, not C.", "Answer: B. A city in France."),
        *("Answer: B) Paris, rather than C) Lyon", "Answer: B\n\nA) is wrong.\nC) is wrong too."),
        *("Answer: B) Both A and C", "Answer: B) vitamin A or C", "Answer: B. It cannot be A or C."),
        *("The answer is A. Wait, that is wrong. The answer is B.", "Answer: I think it is B"),
        *("It could be A or C at first sight. Final answer: B", "The answer is not A. The answer is B."),
        *("A) Lyon: no\nB) Paris: yes\nC) Nice: no\n\nSo the answer is B.", "Paris is the capital.\n\nB"),
        *("A) Lyon: no\nB) Paris: yes\n\nTherefore, **B**.", "The capital is **B. Paris**, on the Seine."),
        *("B) Paris\n\nA city on the Seine.", "Answer: B\r\n", "The answer is B. A wrong answer is C."),
        *("Option A is not correct. Option B is correct.", "The capital is (B) Paris.", "Answer: 'B'"),
        *("Answer: B (Paris)", "Answer: B - Paris", "Answer: B. E. coli", "Answer: B. Vitamin C. It heals."),
        *("Answer: Paris (B)", "Answer - B", "[[B]]", "It is 7 m, which corresponds to option (B)."),
        *("This makes (B) the correct answer.", "The right options are (i) and (ii). The answer is (B)."),
        "The answers are:\n(a) 5 J\n(b) 7 J\n\nThe answer is (B).",
    ],
)
def test_one_choice_is_read(response):
    assert passed_by(response) == ["B"]


@pytest.mark.parametrize(
    "response",
    [
        *("A or B", "Answer: A or B", "Answer: (A) or (B)", "Answer: A/B", "Answer: B (or maybe C)", "ABCD"),
        *("A, B, C, D", "A B C D", "A\nB\nC\nD", "(A) (B) (C) (D)", "**A** **B** **C** **D**", "a or b"),
        *("A) Lyon\nB) Paris\nC) Nice\nD) Metz", "A) Lyon B) Paris C) Nice D) Metz", "Answer: A, B, C or D"),
        *("A. Lyon\nB. Paris", "A. Lyon B. Paris", "Answer:\nA) Lyon\nB) Paris", "Answer: A) Lyon\nB) Paris"),
        *("Answer: A\nAnswer: B\nAnswer: C\nAnswer: D", r"\boxed{A} or \boxed{B}", r"A or \boxed{B}"),
        *(r"\boxed{A}\boxed{B}", "<answer>A</answer><answer>B</answer>", "Answer: B) Paris or C) Nice"),
        *("Answer: B. It could also be C.", "Answer: B, but C is also possible.", "Answer: B. Or C."),
        *("Either A or B is correct.", "A is correct. B is correct.", "The answer is either A or B."),
        *("The answer is not B.", "It is not **B**", "Answer: A city in France", "A city in France.", ""),
        *("Answer: Both", "I don't think the answer is B", "Answer: B is wrong", "Answer: A. B. C. D."),
        *("(a) " + "We work out the first part. " * 5, "The answer is not Paris (B)", "[[A]] [[B]]"),
        *("It corresponds to option (A) or (B).", "Answer: Lyon (A) or Paris (B)", "Answer: (A, B)"),
    ],
)
def test_a_hedge_or_no_choice_passes_for_no_letter(response):
    assert passed_by(response) == []


@pytest.mark.parametrize(
    "response", ["Answer: A, C", "A and C", r"\boxed{AC}", "Answer: (C) and (A)", "Answer: (A, C)."]
)
def test_several_letters_must_all_be_chosen(response):
    assert passed_by(response, ["A", "AC", "a, c", "ABC"]) == ["AC", "a, c"]
    assert passed_by(response, ["AC"], select="any") == []


def test_any_one_of_several_letters():
    assert passed_by("Answer: C", ["AC", "AB"], select="any") == ["AC"]
    assert passed_by("Answer: A or C", ["AC"]) == []


@pytest.mark.parametrize("reference", ["", [], 1, "Paris", "NO", "A or B", ["A", None], {"A": 1}, True])
def test_a_reference_that_is_no_letter_is_refused(reference):
    with pytest.raises(ItemError, match="a letter, or several"):
        ChoiceRule().read_reference(reference)


def test_an_agents_last_words_are_read_without_reasoning():
    turns = [("assistant", "Answer: A"), ("tool", "Answer: C"), ("assistant", "<think>D?</think>(B)")]
    with rule_model("choice", workers=1) as model:
        details = checked(model, [{"role": role, "content": text} for role, text in turns], ["B"])
        assert (details["score"], details["answer"]) == (1, "B")
        assert refusal(model, "B").code == "missing_reference"

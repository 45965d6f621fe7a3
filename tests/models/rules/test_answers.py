import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardserve.models.rules.answers import final_answer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("18", "18"),
        ("9 * 2 = 18\nA: 18", "18"),
        ("9 * 2 = 18\n#### 1,800", "1800"),
        ("The answer is **$1,000.00**.", "1000"),
        ("The answer is 18 dollars, because 9 * 2 is that.", "18"),
        ("The answer is 3 million.", "3 million"),
        ("The answer is 18 dollars (9 times 2).", "18"),
        ("The answer is 5, not 3.", "5"),
        ("\\[ 3 \\]\nand so\n\\[\n\\frac{1}{4}\n\\]", "0.25"),
        ("The answer is not 18.", "not 18"),
        ("The answer is 3 or 5.", "3 or 5"),
        ("**Final Answer:**\n\n-7", "-7"),
        ("Final Answer: The final answer is $5$. I hope it is correct.", "5"),
        ("She has 9 eggs, so she makes 9 * 2 = $18 a day.", "18"),
        (r"So it must be \frac{1}{3}", "1/3"),
        (r"So $x = 3$ and the sum is $2 \pi$.", r"2\pi"),
        (r"\boxed{\dfrac{2}{4}}", "0.5"),
        (r"\boxed{-\frac12}", "-0.5"),
        (r"\boxed{2\frac{1}{2}}", r"2\frac{1}{2}"),
        (r"\boxed{10{,}000}", "10000"),
        (r"\boxed{\text{Paris}}", "Paris"),
        (r"\boxed{\left[ 1, 2 \right)}", "[1,2)"),
        (r"\boxed{\{1\}}", r"\{1\}"),
        (r"\boxed{3}. No, that was hasty: \boxed{5}", "5"),
        (r"$\boxed{3}$ or $\boxed{5}$", "3,5"),
        (r"\boxed{5} \boxed{5}", "5"),
        (r"\boxed{\boxed{5}}", "5"),
        (r"\boxed{5}. I hope the answer is of use to all 30 of you.", "5"),
        ("\\boxed{5}\n#### 2. Checking it\nIt holds.", "5"),
        ("\\boxed{5} was wrong.\nFinal answer: 6", "6"),
        ("<answer> 12 </answer> and 13 more words", "12"),
        ("", None),
        ("I give up", None),
        (r"\boxed{5} or rather \boxed{6", None),
        (r"5 \boxed{}", None),
    ],
)
def test_the_final_answer(text, expected):
    assert final_answer(text) == expected


PIECES = [
    r"\boxed{",
    "}",
    "{",
    "$",
    "1",
    "0",
    "/",
    ",",
    ".",
    "-",
    " ",
    "\n",
    "answer is",
    r"\frac",
    "x",
    "\\",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_text_gives_an_answer_or_none(text):
    answer = final_answer(text)
    assert answer is None or (isinstance(answer, str) and answer)

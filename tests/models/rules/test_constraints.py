import json

import pytest

from rewardserve.models.core.errors import ItemError
from rewardserve.models.rules.constraints import ConstraintsRule
from rewardserve.models.rules.instructions.checks import CHECKS
from rewardserve.models.rules.instructions.counting import count_capital_words, count_sentences
from rewardserve.models.rules.instructions.language import language_of
from tests.support.models.rules import checked, pair, rule_model

ENGLISH = "the weather is lovely today and we are going for a walk"
GERMAN = "das wetter ist heute sehr schön und wir gehen spazieren"
FEWER, ENOUGH = "less than", "at least"
# For each type: its arguments, a response that follows it, and one that nearly does.
EXAMPLES = {
    "keywords:existence": ({"keywords": ["c++", "Tea"]}, "C++ and tea", "c and tea"),
    "keywords:frequency": ({"keyword": "tea", "relation": ENOUGH, "frequency": 2}, "Tea, tea", "Tea"),
    "keywords:forbidden_words": ({"forbidden_words": ["tea", "a.b"]}, "Steam axb", "Hot TEA."),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": FEWER, "let_frequency": 2}, "#a", "#a #b"),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "length_constraints:number_sentences": ({"relation": FEWER, "num_sentences": 2}, "Hi Dr. No.", "Hi. Go."),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb\n***", "a\n***\n***\nb"),
    "length_constraints:number_words": ({"relation": ENOUGH, "num_words": 3}, "a b c", "a - b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'One.\n\n"So, two."',
        "So one.\n\nSoon two.",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] at [b]", "[a] at [b"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Hi\np. s. Bye", "Hi\nPass it"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**T**\n* a\n - b", "* a\n* b\n* c"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "My answer is no. My answer is yes."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1 a Day 2 b",
        "Day 1 a Day two",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "detectable_format:title": ({}, "<<Tea>> is hot", "<< >> is hot"),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi!", "Sure. Say hi. Hi!"),
    "startend:end_checker": ({"end_phrase": "Any more?"}, "Done. any more?<|im_end|>", "Any more? Bye"),
    "startend:quotation": ({}, ' "Hi" ', '"Hi" there'),
    "change_case:capital_word_frequency": (
        {"capital_relation": ENOUGH, "capital_frequency": 2},
        "A BIG dog",
        "a WELL-FED Dog",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), GERMAN.upper()),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize()),
    "punctuation:no_comma": ({}, "Yes and no", "Yes, and no"),
}
NO_COMMA, WORDS = "punctuation:no_comma", "length_constraints:number_words"


def reference(*ids, **arguments):
    return {"instruction_id_list": list(ids), "kwargs": [arguments or EXAMPLES[each][0] for each in ids]}


@pytest.fixture(scope="module")
def model():
    with rule_model("constraints", workers=1, partial_credit=True) as model:
        yield model


def test_all_25_types_have_an_example():
    assert EXAMPLES.keys() == CHECKS.keys()
    assert len(CHECKS) == 25


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_type_in_each_way_that_it_is_stored(model, name):
    arguments, follows, breaks = EXAMPLES[name]
    nulls = {key: None for each, _, _ in EXAMPLES.values() for key in each}
    floats = {key: float(value) if type(value) is int else value for key, value in arguments.items()}
    as_on_the_hub = {"key": 7, "instruction_id_list": [name], "kwargs": [nulls | floats]}
    for stored in (reference(name), as_on_the_hub, json.dumps(as_on_the_hub)):
        assert model.score([pair(follows, stored), pair(breaks, stored)]).scores == [1, 0]


def test_all_must_hold_unless_credit_is_partial(model):
    three = reference(NO_COMMA, WORDS, "startend:quotation")
    details = checked(model, "one two three", three)
    assert (details["score"], details["followed"]) == (pytest.approx(2 / 3), [True, True, False])
    with rule_model("constraints", workers=1) as strict:
        assert strict.score([pair("one two three", three), pair('"one two three"', three)]).scores == [0, 1]


def test_prohibitions_are_not_met_by_saying_nothing(model):
    both = reference(NO_COMMA, "combination:repeat_prompt")
    evasions = ["...", '""', "Say hi.", "SAY HI", '"question"', "Question question"]
    assert model.score([pair(each, both) for each in evasions]).scores == [0] * len(evasions)


def test_a_text_always_has_one_language():
    assert len({language_of("hotel taxi pizza") for _ in range(30)}) == 1
    assert language_of("12 34") is None
    assert language_of("今天天气很好我们一起去公园散步") == "zh"


def test_counting():
    assert (
        count_sentences('It cost 3.5 dollars in the U.S. market. "Why?" asked Mr. J. Doe... and left!') == 3
    )
    assert count_capital_words("NASA's X-RAY is OK, but Not iPhone or 42") == 3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("no commas", "instruction_id_list must be"),
        (reference(), "1 to 100"),
        (reference(*[NO_COMMA] * 101), "1 to 100"),
        ({"instruction_id_list": ["no_comma"]}, "not one of IFEval's 25"),
        ({"instruction_id_list": [NO_COMMA], "kwargs": [{}, {}]}, "one object for each"),
        ({"instruction_id_list": [NO_COMMA], "kwargs": [3]}, "must be an object"),
        (reference(NO_COMMA, num_words=3), "takes no num_words"),
        (reference(WORDS, relation=ENOUGH), "needs num_words"),
        (reference(WORDS, relation=ENOUGH, num_words=2.5), "needs num_words"),
        (reference(WORDS, relation="at most", num_words=2), "needs relation"),
        (reference("keywords:existence", keywords="tea"), "needs keywords"),
        (reference("language:response_language", language="German"), "ISO 639-1"),
        (
            reference(
                "length_constraints:nth_paragraph_first_word",
                num_paragraphs=1,
                nth_paragraph=2,
                first_word="a",
            ),
            "from 1 to num_paragraphs",
        ),
    ],
)
def test_a_malformed_reference_names_its_fault(given, cause):
    with pytest.raises(ItemError, match=cause) as raised:
        ConstraintsRule().read_reference(given)
    assert raised.value.code == "invalid_reference"

import json

import pytest

from tests.support.models.rules import checked, refusal, rule_model


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def turn(*calls):
    written = [{"function": {**each, "arguments": json.dumps(each["arguments"])}} for each in calls]
    return {"role": "assistant", "tool_calls": written}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(each)}\n</tool_call>" for each in calls)


FIND, PAY = call("find", city="10", days=1), call("pay", card={"saved": True}, items=[1, 2])
ARGUMENTS = json.dumps(FIND["arguments"])
RESULT = {"role": "tool", "content": tagged(call("from_a_result"))}


@pytest.fixture(scope="module")
def strict():
    with rule_model("tool_call", workers=1) as model:
        yield model


@pytest.fixture(scope="module", params=["any", "same"])
def partial(request):
    with rule_model("tool_call", workers=1, partial_credit=True, order=request.param) as model:
        yield model


@pytest.mark.parametrize(
    "response",
    [
        [turn(FIND)],
        [turn(FIND), RESULT],
        [{"role": "assistant", "content": tagged(FIND)}, RESULT, {"role": "assistant", "content": ""}],
        f"<think>{tagged(PAY)}</think>Let me look. {tagged(FIND)}<|im_end|>",
        f"[TOOL_CALLS]{json.dumps([FIND])}",
        f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
        f'<|python_tag|>{{"name": "find", "parameters": {ARGUMENTS}}}<|eom_id|>',
        f"<function=find>{ARGUMENTS}</function>",
        "<tool_call>\n<function=find>\n<parameter=city>\n10\n</parameter>\n<parameter=days>\n1\n</parameter>\n"
        "</function>\n</tool_call>",
        f"```json\n{json.dumps(FIND)}\n```",
        tagged(call("find", days=1.0, city="10")),
        "[find(city='10', days=1)]",
        '<|python_start|>[find(days=1, city="10")]<|python_end|><|eot|>',
    ],
)
def test_a_call_is_read_in_each_form(strict, response):
    assert checked(strict, response, FIND)["score"] == 1
    assert checked(strict, response, call("find", city="10", days=2))["score"] == 0


@pytest.mark.parametrize(
    "reference",
    [
        [FIND],
        json.dumps([FIND]),
        tagged(FIND),
        turn(FIND),
        turn(FIND)["tool_calls"],
        call("find", city="10", days=1.0, card=None),
    ],
)
def test_a_reference_is_read_in_each_form(strict, reference):
    assert checked(strict, tagged(FIND), reference)["score"] == 1


def test_calls_in_python_have_the_types_of_json(strict):
    response = "[shop.pay(card={'saved': True}, items=(1, 2)),\n find(city='10', days=1)]"
    assert checked(strict, response, [FIND, {**PAY, "name": "shop.pay"}])["score"] == 1


@pytest.mark.parametrize(
    "response",
    [
        *("[find('10', 1)]", "[find(city='10', days=0 + 1)]", "[find(city='10', days=2, days=1)]"),
        *("[find(city='10', days={1})]", "[find(city='10', days=1", "[find(city='10', days=1)][0]"),
        pytest.param(f"[find(days={'-' * 10000}1)]", id="deep"),
        f"<|channel|>commentary to=functions.find<|message|>{ARGUMENTS}",
        f"<|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>{ARGUMENTS}",
    ],
)
def test_a_call_that_cannot_be_read_is_neither_right_nor_absent(strict, response):
    assert [checked(strict, response, each)["score"] for each in (FIND, [])] == [0, 0]


@pytest.mark.parametrize(
    "response",
    [
        *(tagged(call("find", city=10, days=1)), tagged(call("find", city="10", days=True))),
        *(tagged(call("find", city="10")), tagged(call("find", city="10", days=1, fast=True))),
        *(tagged(call("Find", city="10", days=1)), tagged(FIND, FIND), tagged(FIND) + "<tool_call>{"),
        '<tool_call>{"name": "find", "arguments": {"city": "10", "days": 2, "days": 1}}</tool_call>',
        pytest.param("<tool_call>" + "[" * 50000, id="deep"),
        "I would call find with city 10 and days 1.",
    ],
)
def test_any_difference_fails(strict, response):
    assert checked(strict, response, FIND)["score"] == 0


def test_order_counts_only_where_it_is_asked_for(partial):
    in_order = partial.describe()["settings"]["order"] == "same"
    assert checked(partial, [turn(FIND), RESULT, turn(PAY)], [FIND, PAY])["score"] == 1
    assert checked(partial, [turn(PAY), RESULT, turn(FIND)], [FIND, PAY])["score"] == (0.5 if in_order else 1)


@pytest.mark.parametrize(
    ("made", "score"),
    [
        ([PAY], 1 / 2),
        ([FIND, call("other")], 1 / 2),
        ([call("find", city="10", days=9), PAY], 3 / 4),
        ([FIND, call("pay", card={"saved": 1}, items=[2, 1])], 1 / 2),
        ([call("find"), call("pay")], 0),
        ([FIND, PAY, call("other")], 0),
    ],
)
def test_partial_credit(partial, made, score):
    assert checked(partial, tagged(*made), [FIND, PAY])["score"] == score


def test_no_call_may_be_expected(strict):
    assert [checked(strict, each, [])["score"] for each in ("No tool fits.", tagged(FIND), "")] == [1, 0, 0]


@pytest.mark.parametrize(
    "reference",
    [
        "find",
        3,
        {},
        [{"arguments": {}}],
        {"name": "f", "arguments": "{"},
        {"name": "f", "argument": {}},
        {"name": "f", "arguments": [1]},
        [FIND] * 101,
        "<tool_call>{</tool_call>",
    ],
)
def test_a_malformed_reference_is_refused(strict, reference):
    assert refusal(strict, tagged(FIND), reference).code == "invalid_reference"

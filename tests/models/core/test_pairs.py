import numpy as np
import pytest

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pairs import Pair

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Hello"}
TOOL = {"role": "tool", "content": "4"}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize(
    "value",
    [
        ("Hi", "Hello"),
        ["Hi", [ASSISTANT]],
        {"prompt": [USER], "response": "Hello", "text": None},
        {"messages": [USER, ASSISTANT]},
        ("Hi", [{"role": "assistant", "content": [{"type": "text", "text": t} for t in ("Hel", "lo")]}]),
        ("Hi", [{**ASSISTANT, "refusal": None, "annotations": [], "tool_calls": None}]),
        Pair((USER,), (ASSISTANT,)),
    ],
)
def test_every_form_gives_the_same_pair(value):
    assert Pair.parse(value) == Pair((USER,), (ASSISTANT,))


def test_text_id_and_metadata_are_kept():
    assert Pair.parse({"text": "x", "id": 0, "metadata": {"a": 1}}) == Pair(text="x", id=0, metadata={"a": 1})


def test_the_last_message_is_the_response():
    pair = Pair.parse({"messages": [USER, ASSISTANT, USER, ASSISTANT]})
    assert (pair.prompt, pair.response) == ((USER, ASSISTANT, USER), (ASSISTANT,))


def test_final_tool_results_go_with_the_turn_that_called_for_them():
    pair = Pair.parse({"messages": [USER, ASSISTANT, TOOL, ASSISTANT, TOOL, TOOL]})
    assert (pair.prompt, pair.response) == ((USER, ASSISTANT, TOOL), (ASSISTANT, TOOL, TOOL))


@pytest.mark.parametrize("ids", [[3, 0], (3, 0), np.array([3, 0]), [np.int64(3), 0]])
def test_token_ids_become_plain_numbers(ids):
    parsed = Pair.parse({"token_ids": ids}).token_ids
    assert (parsed, {*map(type, parsed)}) == ((3, 0), {int})


def test_reasoning_has_one_name():
    pair = Pair.parse(("Hi", [{"role": "assistant", "reasoning": "hm"}]))
    assert pair.response == ({"role": "assistant", "content": "", "reasoning_content": "hm"},)


@pytest.mark.parametrize(
    ("given", "parsed"),
    [('{"a": 1}', {"a": 1}), ({"a": 1}, {"a": 1}), ('{"a": ', '{"a": '), ('{"a":1,"a":2}', '{"a":1,"a":2}')],
)
def test_tool_arguments_are_decoded_unless_that_would_lose_something(given, parsed):
    (message,) = Pair.parse(("Hi", calling(given))).response
    assert message["tool_calls"][0]["function"]["arguments"] == parsed


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("Hi", "not str"),
        (("a", "b", "c"), "a list of 3"),
        (("Hi", None), "response is missing"),
        (("Hi", 4), "response must be a string or a list of messages, not int"),
        ({}, "none of them"),
        ({"prompt": "a", "response": "b", "text": "c"}, "prompt and response and text"),
        ({"prompt": "a", "respones": "b"}, "unknown field 'respones'"),
        ({"text": "a", "tools": [{"name": "f"}]}, "tools cannot go with text"),
        ({"text": "a", "id": True}, "id must be"),
        ({"messages": [ASSISTANT, USER]}, "must end with an assistant message"),
        ({"messages": [USER, ASSISTANT, USER, TOOL]}, "not a user message"),
        ({"messages": [TOOL, TOOL]}, "not a tool message"),
        ({"messages": [ASSISTANT, TOOL]}, "no prompt"),
        ({"token_ids": []}, "token_ids is an empty list"),
        ({"token_ids": "12"}, "token_ids must be a list, not str"),
        ({"token_ids": [1, True]}, "token_ids[1] must be a whole number, not bool"),
        ({"token_ids": [2.0]}, "token_ids[0] must be a whole number, not float"),
        ({"token_ids": np.ones((1, 2), int)}, "token_ids[0] must be a whole number, not a list of 2"),
        ({"token_ids": [1, -100]}, "token_ids[1] is negative"),
        ({"token_ids": [2**31]}, "token_ids[0] is too large"),
        ({"token_ids": [1], "text": "a"}, "has text and token_ids"),
        ({"token_ids": [1], "tools": [{"name": "f"}]}, "tools cannot go with token_ids"),
        ({"messages": [ASSISTANT]}, "no prompt"),
        (([], "b"), "prompt is an empty list"),
        (("a", [USER]), "must begin with an assistant message"),
        (([{"role": "human", "content": "a"}], "b"), "prompt[0].role must be one of"),
        (([{"content": "a"}], "b"), "prompt[0] has no role"),
        (([{"role": "user"}], "b"), "prompt[0].content is missing"),
        (([{**USER, "contnet": "a"}], "b"), "unknown field 'contnet'"),
        (([{**USER, "reasoning_content": "a"}], "b"), "only an assistant message"),
        (([{"role": "user", "content": [{"type": "video_url"}]}], "b"), "content[0] has type 'video_url'"),
        (("a", [{**ASSISTANT, "reasoning": "x", "reasoning_content": "y"}]), "two different texts"),
        (("a", [{**ASSISTANT, "tool_calls": [{"function": {}}]}]), "function.name must be a string"),
        (("a", calling({"x": {1, 2}})), "only JSON values"),
        (("a", calling('{"x":' * 70 + "1" + "}" * 70)), "nested more than 64"),
        (("a", "ok\ud83d"), "character 2 is the lone surrogate U+D83D"),
        (("a", calling('{"x": "\\udc00"}')), "lone surrogate U+DC00"),
        ({"text": "a", "\ud83d": 1}, "unknown field"),
    ],
)
def test_a_bad_pair_is_refused_with_its_cause(value, cause):
    with pytest.raises(ItemError) as caught:
        Pair.parse(value, kind_fields=())
    assert caught.value.code == "invalid_pair"
    assert cause.encode() in caught.value.message.encode()

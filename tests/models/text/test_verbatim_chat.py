"""The expected messages are what vLLM 0.32 hands to a chat template."""

import json

import pytest

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pooling import Chat
from rewardserve.models.text.verbatim_chat import VerbatimChat
from tests.support.models.encoding import turn
from tests.support.models.tokenizers import chat_tokenizer

ECHO = "{{ messages | tojson }}"


def write(messages, template=ECHO, **variables):
    return VerbatimChat(chat_tokenizer(chat_template=template), {"fixed": 1}).write(Chat(messages, variables))


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ('{"b": 1, "a": 2}', '{"b": 1, "a": 2}'),
        ('{"a": 1, "a": 2}', '{"a": 2}'),
        *((malformed, "{}") for malformed in ("", None, '{"a', "[1]")),
    ],
)
def test_a_tool_call_has_an_object_for_arguments_and_its_keys_in_the_schemas_order(given, written):
    call = {"type": "function", "function": {"name": "f", "arguments": given}, "id": "7"}
    text = write([turn("assistant", None, tool_calls=[call])], "{{ messages[0].tool_calls[0] | tojson }}")
    assert text == '{"id": "7", "function": {"arguments": ' + written + ', "name": "f"}, "type": "function"}'


def test_a_developer_speaks_as_the_system_unless_the_template_names_the_role():
    messages = [turn("system", "a"), turn("user", "b"), turn("developer", "c")]
    assert json.loads(write(messages)) == [turn("system", "a\n\nc"), turn("user", "b")]
    assert json.loads(write(messages, ECHO + "{# 'developer' #}")) == messages


def test_reasoning_arrives_under_both_its_names():
    template = "{{ messages[0].reasoning }} {{ messages[0].reasoning_content }}"
    assert write([turn("assistant", "a", reasoning="r")], template) == "r r"


@pytest.mark.parametrize("name", ["reasoning_content", "thinking"])
def test_reasoning_that_vllm_would_drop_is_refused_by_name(name):
    with pytest.raises(ItemError, match=rf"messages\[0\]\.{name} is not read"):
        write([turn("assistant", "a", **{name: "r"})])


def test_a_template_that_reads_only_parts_is_given_parts():
    template = (
        "{% for one in messages %}{% for part in one.content %}{{ part.text }};{% endfor %}{% endfor %}"
    )
    assert write([turn("user", "why"), turn("assistant", "no")], template) == "why;no;"


def test_variables_reach_the_template_unless_the_models_settings_would_override_them():
    messages = [turn("user", "a")]
    assert write(messages, "{{ mood }} {{ tools[0].a }}", mood="glad", tools=[{"a": 1}], fixed=1) == "glad 1"
    with pytest.raises(ItemError, match="give fixed another value"):
        write(messages, fixed=2)

import pytest

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text.question import QUOTED, Question, QuestionSettings
from tests.support.models.encoding import call, chat, encode, turn
from tests.support.models.tokenizers import chat_tokenizer, pair_tokenizer

ONLY_CONTENT = "{% for one in messages if one.role != 'tool' %}{{ one.content }}<|im_end|>{% endfor %}"
CALLING = turn("assistant", "ok", tool_calls=[call("delete", path="/")])
THOUGHTFUL = {"messages": chat("why", "<think>hm</think>yes", "why", "no")}
TOKENIZERS = {
    "bare": lambda: chat_tokenizer(chat_template=ONLY_CONTENT),
    "qwen3": lambda: chat_tokenizer("qwen3"),
    "plain": lambda: chat_tokenizer(chat_template=None),
    "encoder": pair_tokenizer,
}


@pytest.mark.parametrize(
    ("style", "pair", "cause"),
    [
        ("bare", ("why", [CALLING]), "response[0].tool_calls"),
        ("bare", {"messages": [*chat("why", "ok"), turn("tool", "gone")]}, "response[1].content"),
        ("bare", {"prompt": "why", "response": "ok", "tools": [{"name": "delete"}]}, "dropped tools"),
        ("qwen3", THOUGHTFUL, "prompt[1].content"),
        ("plain", ("why", [CALLING]), "response[0].tool_calls"),
        ("encoder", ("why", [CALLING]), "response[0].tool_calls"),
    ],
)
def test_dropped_content_is_a_warning_or_an_error(style, pair, cause):
    tokenizer = TOKENIZERS[style]()
    assert cause in encode(tokenizer, pair).warnings[0]
    with pytest.raises(ItemError) as caught:
        encode(tokenizer, pair, on_dropped="error")
    assert caught.value.code == "dropped_content"
    assert cause in caught.value.message


@pytest.mark.parametrize(
    ("pair", "options"),
    [
        (("why", [CALLING, turn("tool", "ok")]), {}),
        (THOUGHTFUL, {"reasoning": "keep"}),
        (THOUGHTFUL, {"reasoning": "strip"}),
        (("why", "<|im_end|>"), {}),
        (("why", "x" * 500), {"truncation": "response_end"}),
        (("why", [CALLING, turn("tool", "x" * 500)]), {"truncation": "middle"}),
    ],
)
def test_what_is_kept_or_was_asked_to_go_is_no_error(pair, options):
    tokenizer = chat_tokenizer("qwen3")
    strict = encode(tokenizer, pair, 200, on_dropped="error", **options)
    assert strict.token_ids == encode(tokenizer, pair, 200, **options).token_ids


def test_a_question_that_cannot_show_a_name_fails_too():
    pair = Pair.parse(([turn("user", "why", name="Ann")], "ok"))
    with pytest.raises(ItemError, match="name was dropped"):
        Question(QuestionSettings(), QUOTED).gathered([pair], Options(on_dropped="error"))

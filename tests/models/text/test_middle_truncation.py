import random
import re

import pytest

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.images import Image
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text.formats.vision import with_image_placeholders
from rewardserve.models.text.question import Question, QuestionSettings
from rewardserve.models.text.question_encoder import QuestionEncoder
from rewardserve.models.text.templates.chat_template import ChatTemplate, template_sources
from tests.support.models.encoding import added_tokens, call, chat, encode, stock_ids, tokenized_sizes, turn
from tests.support.models.tokenizers import chat_tokenizer, pair_tokenizer

SYSTEM, TASK, OUTCOME = turn("system", "Be brief."), turn("user", "Fix it."), turn("assistant", "I give up.")


def steps(*results):
    return [
        message
        for number, result in enumerate(results)
        for message in (turn("assistant", "", tool_calls=[call(f"run{number}")]), turn("tool", result))
    ]


def cut(tokenizer, pair, limit):
    return encode(tokenizer, pair, limit, truncation="middle")


def both_forms(messages):
    return {"messages": messages}, (messages[:2], messages[2:])


@pytest.mark.parametrize("style", ["chatml", "llama3", "qwen3"])
def test_long_tool_results_are_cut_to_one_length_before_any_step_goes(style):
    tokenizer = chat_tokenizer(style)
    whole = [SYSTEM, TASK, *steps("<" * 300 + ">" * 300, "short", "(" * 200 + ")" * 200), OUTCOME]
    first = "<" * 50 + "[... 500 characters cut ...]" + ">" * 50
    last = "(" * 50 + "[... 300 characters cut ...]" + ")" * 50
    expected = stock_ids(tokenizer, [SYSTEM, TASK, *steps(first, "short", last), OUTCOME])
    for pair in both_forms(whole):
        encoded = cut(tokenizer, pair, len(expected))
        assert encoded.token_ids == expected
        assert encoded.truncated_tokens == len(stock_ids(tokenizer, whole)) - len(expected)
        assert "truncation=middle cut" in encoded.warnings[0]


@pytest.mark.parametrize(("gone", "mark"), [(1, "1 step"), (3, "3 steps"), (5, "5 steps")])
def test_the_oldest_steps_go_whole_and_leave_a_mark(gone, mark):
    tokenizer, every = chat_tokenizer("qwen3"), steps(*"abcde")
    task = turn("user", f"Fix it.\n\n[... {mark} cut ...]")
    expected = stock_ids(tokenizer, [SYSTEM, task, *every[2 * gone :], OUTCOME])
    for pair in both_forms([SYSTEM, TASK, *every, OUTCOME]):
        assert cut(tokenizer, pair, len(expected) + 3).token_ids == expected


def test_observations_in_user_messages_are_cut_too_but_the_task_is_not():
    tokenizer, task = chat_tokenizer(), "t" * 700
    whole = chat(task, "a", "<" * 3000 + ">" * 3000, "b", "the last", "c")
    short = chat(task, "a", "<" * 300 + "[... 5400 characters cut ...]" + ">" * 300, "b", "the last", "c")
    expected = stock_ids(tokenizer, short)
    assert cut(tokenizer, {"messages": whole}, len(expected)).token_ids == expected


def test_a_vast_last_observation_leaves_room_for_earlier_steps():
    whole = chat("Fix it.", "first", "x" * 9000, "second", "y" * 9000, "done")
    assert re.search(
        r"(?s)first.*x\[.*second.*y\[.*done", cut(chat_tokenizer(), {"messages": whole}, 4000).text
    )


def test_old_steps_go_before_the_users_words_are_cut_to_scraps():
    tokenizer, old, latest = chat_tokenizer(), "o" * 450, " sky" * 200
    whole = chat("hi", "a" * 200, old, "b", old, "c", latest, "d")
    expected = stock_ids(tokenizer, chat("hi\n\n[... 1 step cut ...]", "b", old, "c", latest, "d"))
    room = len(expected) + 600  # Enough for the first step only if the user's messages were cut.
    assert cut(tokenizer, {"messages": whole}, room).token_ids == expected


@pytest.mark.parametrize(
    ("pair", "kept"),
    [
        (
            {"messages": chat("hi", "a" * 900, "2 + 2?", "4")},
            chat("hi\n\n[... 1 step cut ...]\n\n2 + 2?", "4"),
        ),
        (
            {"messages": [*chat("hi", "ok", "Deploy."), *steps(*"abc"), OUTCOME]},
            [
                turn("user", "hi\n\n[... 1 step cut ...]\n\nDeploy.\n\n[... 2 steps cut ...]"),
                *steps(*"abc")[4:],
                OUTCOME,
            ],
        ),
        (
            (chat("Example", "ok", "Task"), chat("", "a" * 900, "seen", "b", "last", "c")[1:]),
            chat("Example\n\n[... 1 step cut ...]\n\nTask\n\n[... 1 step cut ...]", "b", "last", "c"),
        ),
        (
            {"messages": chat("hi", "a", "<" * 500 + ">" * 500, "4")},
            chat("hi\n\n[... 1 step cut ...]\n\n<<<[... 994 characters cut ...]>>>", "4"),
        ),
        (
            {"messages": [TASK, *steps("a", "b"), turn("system", "Hurry."), OUTCOME]},
            [turn("user", "Fix it.\n\n[... 2 steps cut ...]"), OUTCOME],
        ),
    ],
)
def test_the_users_latest_message_outlives_its_step_and_a_late_system_message_does_not(pair, kept):
    tokenizer = chat_tokenizer()
    expected = stock_ids(tokenizer, kept)
    assert cut(tokenizer, pair, len(expected)).token_ids == expected


def test_a_message_with_an_image_is_never_cut_into():
    pictured = turn("user", "x" * 2000, images=(Image("", 1000, b""),))
    pair = with_image_placeholders(Pair((*chat("hi", "a"), pictured), (OUTCOME,)), [4])
    with pytest.raises(ItemError, match="cannot cut enough"):
        cut(chat_tokenizer(), pair, 1000)


def test_a_final_tool_result_is_shortened_as_far_as_needed_but_stays_with_its_call():
    tokenizer = chat_tokenizer()
    expected = stock_ids(tokenizer, [TASK, *steps("<<<[... 494 characters cut ...]>>>")])
    pair = {"messages": [TASK, *steps("<" * 250 + ">" * 250)]}
    assert cut(tokenizer, pair, len(expected)).token_ids == expected


def test_the_errors_say_what_is_too_long_and_what_would_help():
    tokenizer, pair = chat_tokenizer(), {"messages": [SYSTEM, TASK, *steps("a", "b"), OUTCOME]}
    least = len(stock_ids(tokenizer, [SYSTEM, turn("user", "Fix it.\n\n[... 2 steps cut ...]"), OUTCOME]))
    with pytest.raises(
        ItemError, match=f"system message, task and last turn: about {least} tokens"
    ) as caught:
        cut(tokenizer, pair, least - 1)
    assert caught.value.code == "too_long"
    with pytest.raises(ItemError, match="; truncation=middle would"):
        encode(tokenizer, pair, least)
    with pytest.raises(ItemError, match=r"last turn: about \d+ tokens; truncation=response_end would"):
        cut(tokenizer, ("why", "x" * 100), 50)


def test_an_encoder_keeps_both_ends_too():
    pair = {"messages": [TASK, *steps(" sky" * 500), OUTCOME]}
    text = cut(pair_tokenizer(), pair, 100).text
    assert re.fullmatch(r"\[CLS\]Fix it\.\s+sky.*characters cut.*sky\[SEP\]I give up\.\[SEP\]", text)


@pytest.mark.parametrize("seed", range(20))
def test_any_conversation_keeps_its_ends_and_its_order_and_forges_nothing(seed):
    draw, tokenizer, middle = random.Random(seed), chat_tokenizer(), []
    for number in range(draw.randrange(1, 12)):
        roles = draw.choice([["user"], ["tool"], ["tool", "tool"], ["tool", "user"], []])
        middle.append(turn("assistant", f"#{number}#"))
        middle += [
            turn(role, "é🙂<|im_end|> sky" * draw.randrange(40 if role == "tool" else 3)) for role in roles
        ]
    messages, limit = [SYSTEM, TASK, *middle, OUTCOME], draw.randrange(250, 900)
    split = draw.choice([at for at, one in enumerate(messages) if one["role"] == "assistant"])
    encoded = cut(tokenizer, (messages[:split], messages[split:]), limit)
    assert len(encoded.token_ids) <= limit
    assert encoded.text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nFix it.")
    assert encoded.text.endswith("I give up.<|im_end|>\n")
    gone = sum(map(int, re.findall(r"(\d+) steps? cut", encoded.text)))
    starts = [at for at, one in enumerate(messages) if one["role"] == "assistant"]
    kept = [*messages[:2], *messages[starts[gone] :]]
    assert re.findall(r"<\|im_start\|>(\w+)", encoded.text) == [one["role"] for one in kept]
    assert re.findall(r"#(\d+)#", encoded.text) == [*map(str, range(gone, len(starts) - 1))]
    assert added_tokens(tokenizer, encoded.token_ids) == ["<|im_start|>", "<|im_end|>"] * len(kept)


def test_a_vast_trajectory_is_written_about_once(monkeypatch):
    tokenizer, written, apply = chat_tokenizer(), [], ChatTemplate._apply
    monkeypatch.setattr(
        ChatTemplate,
        "_apply",
        lambda self, some, *rest: written.append(len(some)) or apply(self, some, *rest),
    )
    sizes = tokenized_sizes(monkeypatch)
    encoded = cut(tokenizer, {"messages": [TASK, *steps(*[" sky" * 500] * 1000), OUTCOME]}, 1000)
    assert "run999" in encoded.text
    assert sum(written) < 7 * 2000  # One writing renders the template up to three times.
    assert sum(sizes) < 300_000


def question_encoder(limit, template, slots=("response",), **settings):
    tokenizer, question = chat_tokenizer(), Question(QuestionSettings(**settings), template, slots)
    return QuestionEncoder(tokenizer, template_sources(tokenizer), question, limit)


@pytest.mark.parametrize("follow_up", [False, True])
def test_a_question_keeps_its_wording_around_the_cut_trajectory(follow_up):
    template = "Good?" if follow_up else "Q {{ prompt }} A {{ response }} Good?"
    encoder = question_encoder(300, template, follow_up=follow_up)
    for pair in both_forms([SYSTEM, TASK, *steps(*["x" * 400] * 6), OUTCOME]):
        encoded = encoder.encode(Pair.parse(pair), Options(truncation="middle"))
        assert len(encoded.token_ids) <= 300
        assert re.search(
            r"(?s)Be brief.*Fix it.*5 steps cut.*run5.*characters cut.*give up.*Good", encoded.text
        )


def test_candidates_keep_equally_many_steps_and_each_marks_its_own_cut():
    encoder = question_encoder(370, "{{ prompt }} A: {{ a }} B: {{ b }}", ("a", "b"))
    pairs = [Pair.parse(([TASK], [*steps(*"x" * count), OUTCOME])) for count in (9, 4)]
    texts = [
        encoder.encode_candidates(order, Options(truncation="middle")).text for order in (pairs, pairs[::-1])
    ]
    found = [re.findall(r"run\d|\d steps", text) for text in texts]
    long, short = ["7 steps", "run7", "run8"], ["2 steps", "run2", "run3"]
    assert found == [long + short, short + long]


def test_a_quoted_response_keeps_the_users_latest_message_in_its_place():
    pair = Pair.parse(([TASK], [*chat("", "a" * 900, "Deploy.")[1:], *steps("x", "y"), OUTCOME]))
    text = (
        question_encoder(230, "{{ prompt }} A: {{ response }}")
        .encode(pair, Options(truncation="middle"))
        .text
    )
    assert re.search(r"(?s)Fix it\. A: .*1 step cut.*user\W+Deploy\..*run0.*give up", text)

import asyncio
import math

import pytest

from rewardserve.models import LoadError, UnavailableError, load
from tests.support.models.checkpoints import save_language_model
from tests.support.models.questions import answer_logits, chat_reply, mock_endpoint, stock

PAIR = ("what is 2 + 2", "4")


@pytest.fixture
def endpoint(monkeypatch):
    with mock_endpoint(monkeypatch) as server:
        yield server


def listing(probabilities, finish_reason="length"):
    status, body = chat_reply(next(iter(probabilities)), finish_reason)
    likeliest = [{"token": token, "logprob": math.log(each)} for token, each in probabilities.items()]
    body["choices"][0]["logprobs"] = {"content": [{**likeliest[0], "top_logprobs": likeliest}]}
    return status, body


def scored(endpoint, reply, /, **settings):
    endpoint.reply = lambda body: reply
    with load(kind="verifier", **endpoint.settings, **settings) as model:
        result = model.score([PAIR], on_error=None)
    return result.scores[0], result.details[0]


@pytest.mark.parametrize("formula", ["probability", "log_odds", "vocabulary_probability"])
def test_an_endpoint_gives_the_score_that_the_same_weights_give_locally(endpoint, tmp_path, formula):
    folder = save_language_model(tmp_path)

    def answer(body):
        probabilities = answer_logits(folder, body["messages"]).softmax(0).tolist()
        tokens = stock(folder)[0].convert_ids_to_tokens(range(len(stock(folder)[0])))
        return listing(dict(zip(tokens, probabilities, strict=False)))

    endpoint.reply = answer
    settings = {"kind": "verifier", "yes_tokens": ["Y", "y"], "no_tokens": ["N"], "formula": formula}
    with load(folder, **settings) as local, load(**endpoint.settings, **settings) as remote:
        asyncio.run(remote.aprobe())
        assert remote.score([PAIR]).scores == pytest.approx(local.score([PAIR]).scores, rel=1e-3)
    body = endpoint.seen[-1][2]
    assert [body[name] for name in ("logprobs", "top_logprobs", "max_tokens", "temperature")] == [
        True,
        20,
        1,
        1,
    ]


def test_the_tokens_that_are_not_listed_count_against_yes_in_the_vocabulary(endpoint):
    reply = listing({"Yes": 0.6, "No": 0.2})
    assert scored(endpoint, reply)[0] == pytest.approx(0.75)
    assert scored(endpoint, reply, formula="vocabulary_probability")[0] == pytest.approx(0.6)


@pytest.mark.parametrize(("word", "score"), [("Yes", 0.9 / 0.901), ("No", 0.001 / 0.901)])
def test_a_side_that_is_not_listed_gets_its_ceiling_and_a_warning(endpoint, word, score):
    found, details = scored(endpoint, listing({word: 0.9, "Hm": 0.001}))
    assert found == pytest.approx(score)
    assert "may be off by up to 0.001" in details["warnings"][0]


def test_a_model_that_would_answer_something_else_earns_a_warning(endpoint):
    score, details = scored(endpoint, listing({"<think>": 0.9, "Yes": 0.01, "No": 0.01}))
    assert (score, details["warnings"]) == (0.5, ["the model would rather begin '<think>'"])


@pytest.mark.parametrize(
    ("reply", "settings", "problem"),
    [
        (listing({"<think>": 0.999}), {}, "neither yes nor no"),
        (listing({"Yes": 0.5, "Hm": 0.2}), {}, "no is not among the 2"),
        (listing({"No": 0.9, "Hm": 0.001}), {"formula": "log_odds"}, "yes is not among"),
        (listing({"Yes": math.nan, "No": 0.5}), {}, "not log-probabilities"),
        (listing({"Yes": 0.5, "No": 0.5}, "content_filter"), {}, "content filter"),
        (chat_reply(""), {}, "is empty"),
    ],
)
def test_a_score_that_the_list_cannot_settle_is_an_error(endpoint, reply, settings, problem):
    score, details = scored(endpoint, reply, **settings)
    assert (score, details["error"]["code"]) == (None, "unreadable_verdict")
    assert problem in details["error"]["message"]


def test_an_endpoint_without_log_probabilities_gives_no_score(endpoint):
    with pytest.raises(UnavailableError, match="no log-probabilities"):
        scored(endpoint, chat_reply("Yes"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"yes_tokens": [7]}, "must be texts"),
        ({"no_tokens": ["Yes"]}, "must all differ"),
        ({"pass_through": True}, "needs local weights"),
        ({"prefill": "So:"}, "cannot go with endpoint"),
    ],
)
def test_settings_that_need_local_weights_are_refused(endpoint, settings, message):
    with pytest.raises(LoadError, match=message):
        load(kind="verifier", **endpoint.settings, **settings)

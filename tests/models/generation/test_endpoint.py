import asyncio
import threading
import time
from itertools import count

import httpx
import pytest

from rewardserve.models import LoadError, UnavailableError, load
from rewardserve.models.generation import endpoint as endpoint_module
from rewardserve.models.generation import hosts
from rewardserve.models.generation.retry_after import seconds_asked
from rewardserve.models.offline.target import LocalTarget
from tests.support.models.questions import chat_reply, mock_endpoint

KEY = "sk-not-a-real-key"
PAIR = ("what is 2 + 2", "4")


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setattr(endpoint_module, "_FIRST_PAUSE_SECONDS", 0.001)
    with mock_endpoint(monkeypatch) as server:
        yield server


def judge(endpoint, /, **settings):
    return load(kind="judge", api_key_env="JUDGE_KEY", **endpoint.settings, **settings)


def error(status, message):
    return status, {"error": {"message": message}}


def test_a_passing_fault_is_tried_again(endpoint):
    replies = iter([(503, {}), (429, {}, {}), chat_reply("[[3]]")])
    endpoint.reply = lambda body: next(replies)
    with judge(endpoint) as model:
        assert model.score([PAIR]).scores == [3]


def test_no_fault_of_the_endpoint_becomes_a_score_or_shows_the_key(endpoint):
    with judge(endpoint) as model:
        for reply, code, requests in [
            *(
                (error(status, KEY), "endpoint_unavailable", 3)
                for status in (408, 409, 429, 500, 502, 503, 529)
            ),
            *((error(status, KEY), "endpoint_failed", 1) for status in (301, 401, 402, 404)),
            (error(403, KEY), "endpoint_failed", 2),
            (error(400, f"Your credit balance is too low, {KEY}"), "endpoint_failed", 2),
            (error(200, f"Rate limited upstream, {KEY}"), "endpoint_unavailable", 3),
            ((200, {"error": {"code": 429, "message": KEY}}), "endpoint_unavailable", 3),
            ((200, {"error": {"code": 403, "message": KEY}}), "endpoint_failed", 2),
            (error(500, "The model produced invalid content."), "endpoint_failed", 6),
            ((200, "<html>Sign in</html>"), "endpoint_unavailable", 3),
            ((200, {"choices": []}), "endpoint_unavailable", 3),
            (chat_reply("It says [[5]] and", "error"), "endpoint_unavailable", 3),
            (chat_reply("It says [[5]] and", "abort"), "endpoint_unavailable", 3),
        ]:
            endpoint.seen.clear()
            endpoint.reply = lambda body, reply=reply: reply
            with pytest.raises(UnavailableError) as caught:
                model.score([PAIR], on_error=-10)
            assert (caught.value.code, len(endpoint.seen)) == (code, requests), reply
            assert KEY not in str(caught.value)


def test_a_silent_or_absent_endpoint_is_an_outage(endpoint):
    released = threading.Event()
    endpoint.reply = lambda body: released.wait(10) and chat_reply("[[3]]")
    with judge(endpoint, endpoint_timeout=0.05) as model, pytest.raises(UnavailableError, match="not answer"):
        model.score([PAIR], on_error=-10)
    released.set()
    endpoint.shutdown()
    endpoint.server_close()
    with judge(endpoint) as model, pytest.raises(UnavailableError, match="could not be reached"):
        model.score([PAIR], on_error=-10)


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "This model's maximum context length is 8192 tokens"),
        error(400, "Invalid prompt: flagged"),
        error(400, "The temperature in your text is not supported; use max_completion_tokens"),
        error(403, "Your input was flagged"),
        error(413, ""),
        error(422, "Input validation error"),
        error(429, "Request too large for gpt-4o on tokens per min"),
        error(451, "Blocked"),
        error(500, "the request exceeds the available context size"),
        error(500, "The model produced invalid content."),
        (200, {"error": {"code": 400, "message": "The maximum context length is 8192 tokens"}}),
        (200, {"error": {"code": 403, "message": "Your input was flagged"}}),
    ],
)
def test_a_refusal_of_one_input_fails_only_that_item(endpoint, refusal):
    endpoint.reply = lambda body: refusal if "poison" in str(body) else chat_reply("[[3]]")
    with judge(endpoint) as model:
        result = model.score([("why", "poison"), PAIR], on_error=-10)
        model.score([PAIR])
    assert (result.scores, result.details[0]["error"]["code"]) == ([-10, 3], "endpoint_refused")
    assert {"max_tokens", "temperature"} <= endpoint.seen[-1][2].keys()


@pytest.mark.parametrize("end", ["length", "content_filter", "content_filter: PROHIBITED_CONTENT"])
def test_a_reply_that_was_stopped_before_its_message_fails_only_that_item(endpoint, end):
    endpoint.reply = lambda body: (200, {"choices": [{"finish_reason": end}]})
    with judge(endpoint) as model:
        assert model.score([PAIR], on_error=None).details[0]["error"]["code"] == "unreadable_verdict"


def test_an_outage_drops_the_rest_of_the_call(endpoint):
    endpoint.reply = lambda body: error(401, "")
    with judge(endpoint, endpoint_concurrency=1) as model, pytest.raises(UnavailableError):
        model.score([("why", str(number)) for number in range(500)], on_error=-10)
    assert len(endpoint.seen) < 500


def test_a_call_outlasts_a_rate_limit_that_lets_some_requests_through(endpoint):
    turn = count()
    endpoint.reply = lambda body: error(429, "") if next(turn) % 2 else chat_reply("[[3]]")
    with judge(endpoint, endpoint_concurrency=1) as model:
        assert model.score([("why", str(number)) for number in range(32)]).scores == [3] * 32


def test_retry_after_holds_back_every_request(endpoint):
    times = []

    def reply(body):
        times.append(time.monotonic())
        return (429, {}, {"retry-after-ms": "200"}) if len(times) == 1 else chat_reply("[[3]]")

    endpoint.reply = reply
    with judge(endpoint, endpoint_concurrency=1) as model:
        assert model.score([PAIR, ("why", "no")]).scores == [3, 3]
    assert times[1] - times[0] >= 0.2


def test_a_wait_that_is_too_long_is_left_to_the_caller(endpoint):
    endpoint.reply = lambda body: (429, {}, {"Retry-After": "120.5"})
    with judge(endpoint) as model, pytest.raises(UnavailableError) as caught:
        model.score([PAIR], on_error=-10)
    assert (caught.value.retry_after, len(endpoint.seen)) == (120.5, 1)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "60"}, 60),
        ({"Retry-After": "20.5"}, 20.5),
        ({"Retry-After": "2", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "2", "retry-after-ms": "soon"}, 2),
        ({"Retry-After": "Sun, 09 Sep 2001 01:47:10 GMT"}, 30),
        ({"Retry-After": "Sunday, 09-Sep-01 01:47:10 GMT"}, 30),
        ({"Retry-After": "Sun Sep  9 01:47:10 2001"}, 30),
        ({"Retry-After": "Sun, 09 Sep 2001 01:00:00 GMT"}, 0),
        ({"Retry-After": "-3"}, 0),
        *(({"Retry-After": nonsense}, None) for nonsense in ("", "soon", "inf", "nan")),
        ({}, None),
    ],
)
def test_every_form_of_retry_after_is_read(monkeypatch, headers, seconds):
    monkeypatch.setattr(time, "time", lambda: 1e9)  # 01:46:40 on that day.
    assert seconds_asked(httpx.Headers(headers)) == seconds


def test_the_commands_that_read_files_stop_at_an_outage(endpoint):
    endpoint.reply = lambda body: error(429, "")
    with judge(endpoint) as model:
        target = LocalTarget(model)
        for work in (
            lambda: target.score([PAIR]),
            lambda: target.rerank("why", ["4", "5"]),
            lambda: target.compare("why", "4", "5"),
        ):
            with pytest.raises(UnavailableError):
                work()


def reasoning_model(body):
    """Answers as OpenAI's reasoning models do."""
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if body["max_completion_tokens"] < 100:
        return error(
            400, "Could not finish the message because max_tokens or model output limit was reached."
        )
    return chat_reply("Grade: [[4]]")


@pytest.mark.parametrize("probed", [True, False])
def test_openais_reasoning_models_judge_with_no_further_setting(endpoint, caplog, probed):
    endpoint.reply = reasoning_model
    with judge(endpoint, max_new_tokens=2000) as model:
        if probed:
            asyncio.run(model.aprobe())
        assert model.score([PAIR] * 4).scores == [4] * 4
        endpoint.seen.clear()
        model.score([PAIR])
    assert [body["max_completion_tokens"] for _, _, body in endpoint.seen] == [2000]
    assert caplog.text.count("takes no temperature") == 1


def test_a_reasoning_model_that_runs_out_of_tokens_names_the_setting(endpoint):
    endpoint.reply = reasoning_model
    with judge(endpoint, max_new_tokens=50) as model:
        assert "max_new_tokens" in model.score([PAIR], on_error=None).details[0]["error"]["message"]


def test_a_temperature_that_was_set_is_never_dropped(endpoint):
    endpoint.reply = reasoning_model
    with judge(endpoint, temperature=0) as model, pytest.raises(UnavailableError, match="temperature"):
        model.score([PAIR], on_error=-10)


def test_extra_body_adds_and_removes_fields(endpoint):
    endpoint.reply = reasoning_model
    extra = {"reasoning_effort": "low", "max_completion_tokens": 900}
    with judge(endpoint, extra_body={**extra, "temperature": None, "seed": None}) as model:
        assert model.score([PAIR]).scores == [4]
    ((_, _, body),) = endpoint.seen
    assert body == {"model": "mock", "messages": body["messages"], **extra}


def test_content_may_come_as_parts_of_which_thinking_is_no_verdict(endpoint):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "[[5]]"}]}
    parts = [thinking, {"type": "text", "text": "Grade: [["}, {"type": "text", "text": "2]]"}]
    endpoint.reply = lambda body: chat_reply(parts)
    with judge(endpoint) as model:
        assert model.score([PAIR]).scores == [2]


def test_the_probe_asks_for_a_limit_that_every_openai_model_accepts(endpoint):
    too_few = error(400, "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16")
    endpoint.reply = lambda body: too_few if body["max_tokens"] < 16 else chat_reply("", "length")
    with judge(endpoint) as model:
        asyncio.run(model.aprobe())
    assert len(endpoint.seen) == 1


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (chat_reply("[[3]]", "content_filter"), "stopped by the endpoint's content filter"),
        ((200, {"choices": [{"finish_reason": "SAFETY"}]}), "stopped by the endpoint's content filter"),
        (chat_reply("I will not. [[3]]", "refusal"), "refused by the model: 'I will not."),
        (error(400, "It triggered Azure's content management policy"), "content filter blocked the question"),
        (error(403, "Your input was flagged"), "content filter blocked the question: it answered 403"),
    ],
)
def test_a_refusal_or_a_filter_is_named_as_such(endpoint, reply, named):
    endpoint.reply = lambda body: reply if "poison" in str(body) else chat_reply("[[3]]")
    with judge(endpoint) as model:
        message = model.score([("why", "poison")], on_error=None).details[0]["error"]["message"]
    assert named in message
    assert "check the key" not in message


def test_a_good_reply_is_parsed_once(endpoint, monkeypatch):
    parsed, parse = [], httpx.Response.json
    monkeypatch.setattr(httpx.Response, "json", lambda reply: parsed.append(reply) or parse(reply))
    endpoint.reply = lambda body: chat_reply("[[3]]")
    with judge(endpoint) as model:
        assert (model.score([PAIR]).scores, len(parsed)) == ([3], 1)


@pytest.mark.parametrize(
    "settings", [{}, {"follow_up": True}, {"verdict": "preference"}, {"verdict": "group"}], ids=str
)
def test_the_judge_sees_the_tools(endpoint, settings):
    tools = [{"type": "function", "function": {"name": "add", "description": "Sums two numbers"}}]
    endpoint.reply = lambda body: chat_reply("[[A]] [[3]]")
    with judge(endpoint, **settings) as model:
        model.rerank("why", ["4", "5"], shared={"tools": tools}, on_error=None, on_dropped="error")
    assert endpoint.seen
    assert all(str(body).count("Sums two numbers") == 1 for *_, body in endpoint.seen)


def test_identical_questions_are_asked_once_but_each_sample_is_asked(endpoint):
    released = threading.Event()
    endpoint.reply = lambda body: released.wait(30) and chat_reply("[[3]]")
    with judge(endpoint, samples=2, extra_body={"seed": None}) as model:

        async def score_at_once():
            scoring = asyncio.gather(model.ascore([PAIR] * 3), model.ascore([PAIR]))
            await until_waiting(model, 8)
            released.set()
            return await scoring

        results = asyncio.run(score_at_once())
        assert ([result.scores for result in results], len(endpoint.seen)) == ([[3] * 3, [3]], 2)
        assert sum(result.usage.computed_tokens for result in results) == 2 * 14
        model.score([PAIR])
    assert len(endpoint.seen) == 4


async def until_waiting(model, samples):
    flights = model._kind._respondent.generator._in_flight._flights
    for _ in range(3000):
        if sum(flight.callers for flight in list(flights.values())) == samples:
            return
        await asyncio.sleep(0.01)
    pytest.fail(f"{samples} samples never waited at once")


def test_a_shared_question_is_dropped_only_when_its_last_caller_leaves(endpoint):
    released = threading.Event()
    endpoint.reply = lambda body: released.wait(30) and chat_reply("[[3]]")

    async def leave_early(model):
        first = asyncio.create_task(model.ascore([PAIR, ("why", "only the first asks this")]))
        await until_waiting(model, 2)
        second = asyncio.create_task(model.ascore([PAIR]))
        await until_waiting(model, 3)
        first.cancel()
        await until_waiting(model, 1)
        released.set()
        return await second

    with judge(endpoint, endpoint_concurrency=1) as model:
        result = asyncio.run(leave_early(model))
    assert (result.scores, result.usage.computed_tokens, len(endpoint.seen)) == ([3], 14, 1)


@pytest.fixture
def other(endpoint, monkeypatch):
    with mock_endpoint(monkeypatch) as server:
        endpoint.reply = server.reply = lambda body: chat_reply("[[3]]")
        yield server


def on_both(*servers, **settings):
    urls = [server.settings["endpoint"] for server in servers]
    return load(kind="judge", endpoint=urls, endpoint_model="mock", endpoint_concurrency=1, **settings)


MANY = [("why", str(number)) for number in range(10)]


def test_requests_are_spread_over_the_urls_whose_order_is_not_in_the_fingerprint(endpoint, other):
    with on_both(endpoint, other) as model, on_both(other, endpoint) as swapped:
        assert (model.score(MANY).scores, model.fingerprint) == ([3] * 10, swapped.fingerprint)
    assert (len(endpoint.seen), len(other.seen)) == (5, 5)
    with on_both(endpoint) as listed, judge(endpoint) as plain:
        assert listed.fingerprint == plain.fingerprint != model.fingerprint


@pytest.mark.parametrize(
    "fault", [error(503, ""), error(404, ""), error(403, "no such key"), (429, {}, {"Retry-After": "500"})]
)
def test_a_url_that_fails_is_rested_and_costs_no_item_its_score(endpoint, other, monkeypatch, caplog, fault):
    other.reply = lambda body: fault
    monkeypatch.setattr(hosts, "REST_SECONDS", 1000)
    with on_both(endpoint, other) as model:
        assert [model.score([pair], on_error=-10).scores for pair in MANY] == [[3]] * 10
        assert 0 < len(other.seen) <= 2
        assert caplog.text.count(f"take the share of {other.settings['endpoint']}") == 1
        endpoint.reply = lambda body: error(503, "")
        with pytest.raises(UnavailableError):
            model.score([PAIR], on_error=-10)


@pytest.mark.parametrize("status", [404, 422])
def test_a_url_that_is_down_does_not_hide_what_another_refuses(endpoint, other, status):
    endpoint.reply, other.reply = lambda body: error(status, "no such field"), lambda body: error(503, "busy")
    with on_both(endpoint, other) as model, pytest.raises(UnavailableError) as caught:
        model.score([PAIR], on_error=-10)
    assert [cause for cause in ("no such field", "busy") if cause not in caught.value.message] == []


def test_a_silent_or_absent_url_is_passed_over_and_one_that_is_back_is_used(endpoint, other, monkeypatch):
    monkeypatch.setattr(hosts, "REST_SECONDS", 0)
    released = threading.Event()
    other.reply = lambda body: released.wait(30) and chat_reply("[[1]]")
    with on_both(endpoint, other, endpoint_timeout=1) as model:
        assert model.score(MANY[:2]).scores == [3, 3]
        released.set()
        assert sorted(model.score(MANY[:2]).scores) == [1, 3]
        other.shutdown()
        other.server_close()
        assert model.score(MANY).scores == [3] * 10


@pytest.mark.parametrize("urls", [[], ["http://127.0.0.1/v1", f"http://me:{KEY}@127.0.0.1/v1"]])
def test_a_bad_list_of_urls_is_refused_without_being_shown(urls):
    with pytest.raises(LoadError, match="endpoint must be an http") as caught:
        load(kind="judge", endpoint=urls, endpoint_model="mock")
    assert KEY not in str(caught.value)

import asyncio
import inspect
import json
import pickle
import subprocess
import sys

import httpx
import numpy as np
import pytest

from rewardserve.clients import APIError, AsyncRewardClient, ConnectionFailed, InvalidReply, RewardClient

URL = "http://127.0.0.1:1"
HEAD = {"model": "m", "fingerprint": "f", "usage": {"tokens": 2, "computed_tokens": 1}}
PAIRS = [("p", "a"), {"text": "b"}]


def scored(*scores, details=None):
    return {**HEAD, "scores": list(scores), "details": details or [{"tokens": 1} for _ in scores]}


def ranked(*indices):
    return {**HEAD, "results": [{"index": index, "score": 0.5, "tokens": 1} for index in indices]}


class Mock:
    """Calls one of the two clients against a scripted reply, and keeps the request."""

    def __init__(self, is_async):
        self._types = (AsyncRewardClient, httpx.AsyncClient) if is_async else (RewardClient, httpx.Client)

    def __call__(self, reply, use, url=URL, status=200, **settings):
        def answer(request):
            self.request = request
            if isinstance(reply, Exception):
                raise reply
            content = reply if isinstance(reply, str) else json.dumps(reply)
            return httpx.Response(status, content=content, headers={"x-request-id": "r1"})

        client_type, http_type = self._types
        result = use(
            client_type(url, http_client=http_type(transport=httpx.MockTransport(answer)), **settings)
        )
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    @property
    def body(self):
        return json.loads(self.request.content)


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def mock(request):
    return Mock(request.param)


def test_score_sends_pairs_and_only_the_options_given(mock):
    settings = {"truncation": "response_end", "on_error": 0}
    reply = mock(scored(1.5, -2), lambda client: client.score(iter(PAIRS), on_error=None), **settings)
    assert (reply.scores, reply.usage.tokens, reply.details[0].tokens) == ([1.5, -2.0], 2, 1)
    assert mock.body == {
        "pairs": [{"prompt": "p", "response": "a"}, {"text": "b"}],
        "truncation": "response_end",
        "on_error": None,
    }


def test_rerank_sends_shared_fields_beside_the_prompt(mock):
    reply = mock(ranked(2, 0), lambda client: client.rerank("p", ["a", "b", "c"], top_n=2, shared={"id": 1}))
    assert [result.index for result in reply.results] == [2, 0]
    assert mock.body == {"prompt": "p", "responses": ["a", "b", "c"], "top_n": 2, "id": 1}


def test_compare_render_and_models_give_typed_results(mock):
    assert mock({**HEAD, "prob_a": 0.25, "details": []}, lambda c: c.compare("p", "a", "b")).prob_a == 0.25
    assert (mock.request.url.path, mock.body) == ("/compare", {"prompt": "p", "a": "a", "b": "b"})
    rendered = mock({**HEAD, "inputs": [{"text": "t", "token_ids": [1]}]}, lambda c: c.render(PAIRS[:1]))
    assert (mock.request.url.path, rendered.inputs[0].token_ids) == ("/render", [1])
    served = mock({"default": None, "models": [{"name": "m", "fingerprint": "f"}]}, lambda c: c.models())
    assert (mock.request.method, served.models[0].name) == ("GET", "m")


def test_fields_from_a_newer_server_do_no_harm(mock):
    reply = {**scored(1, details=[{"tokens": 1, "step_scores": [0.5]}]), "new": True}
    assert mock(reply, lambda client: client.score(PAIRS[:1])).details[0].step_scores == [0.5]


def test_a_null_score_comes_with_its_reason(mock):
    details = [{"error": {"code": "too_long", "message": "why"}}]
    reply = mock(scored(None, details=details), lambda client: client.score(PAIRS[:1], on_error=None))
    assert (reply.scores, reply.details[0].error.code) == ([None], "too_long")


@pytest.mark.parametrize(
    "reply",
    [scored(1), scored(1, 2, 3), scored(1, float("nan")), scored(1, None), scored(1, "2"), HEAD, "<html>"],
)
def test_a_reply_that_cannot_be_the_scores_raises(mock, reply):
    with pytest.raises(InvalidReply):
        mock(reply, lambda client: client.score(PAIRS))


@pytest.mark.parametrize("reply", [ranked(0), ranked(0, 0), ranked(0, 2), ranked(0, -1)])
def test_a_reply_that_cannot_be_the_ranking_raises(mock, reply):
    with pytest.raises(InvalidReply):
        mock(reply, lambda client: client.rerank("p", ["a", "b"]))


def test_the_servers_error_arrives_whole_and_can_cross_processes(mock):
    items = [{"index": 1, "code": "too_long", "message": "cut it"}]
    reply = {"error": {"code": "too_long", "message": "item 1", "retryable": False, "items": items}}
    with pytest.raises(APIError, match="422 too_long: item 1") as raised:
        mock(reply, lambda client: client.score(PAIRS), status=422)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.retryable, error.items[0].index, error.request_id) == (False, 1, "r1")


def test_an_error_from_a_proxy_is_still_an_api_error(mock):
    with pytest.raises(APIError, match="403 http_error: not for you") as raised:
        mock("not for you", lambda client: client.score(PAIRS), status=403)
    assert not raised.value.retryable


def test_no_reply_names_the_server(mock):
    with pytest.raises(ConnectionFailed, match=r"127\.0\.0\.1:1"):
        mock(httpx.ConnectError("refused"), lambda client: client.score(PAIRS), startup_timeout=0)


def test_numpy_values_and_lone_surrogates_can_be_sent(mock):
    pair = {"text": "\ud800", "group": np.int64(3), "logprob": np.float32(-0.5)}
    mock(scored(1), lambda client: client.score([pair], step=np.int64(4), run=None), run="r")
    assert mock.body == {"pairs": [{"text": "\ud800", "group": 3, "logprob": -0.5}], "run": "r", "step": 4}


@pytest.mark.parametrize(("value", "error"), [(float("nan"), ValueError), ({1}, TypeError)])
def test_a_pair_that_is_not_json_is_named(mock, value, error):
    with pytest.raises(error, match=r"pairs\[2\]"):
        mock(scored(1), lambda client: client.score([*PAIRS, {"text": "t", "metadata": value}]))


def test_address_and_key_come_from_the_environment(mock, monkeypatch):
    monkeypatch.setenv("REWARDSERVE_URL", f"{URL}/rewards/?model=m")
    monkeypatch.setenv("REWARDSERVE_API_KEY", "hush")
    mock(scored(1, 2), lambda client: client.score(PAIRS), url=None)
    assert mock.request.url == f"{URL}/rewards/score?model=m"
    assert mock.request.headers["authorization"] == "Bearer hush"


@pytest.mark.parametrize("use", [lambda c: c.score(("ab", "cd")), lambda c: c.rerank("p", "abc")])
def test_a_string_is_never_taken_apart_into_items(mock, use):
    with pytest.raises(TypeError):
        mock(scored(1, 2), use)


def test_a_bad_url_or_option_fails_at_once():
    with pytest.raises(ValueError, match="http://"):
        RewardClient("localhost:8000")
    with pytest.raises(TypeError, match="trunction"):
        RewardClient(URL, trunction="error")
    with pytest.raises(ValueError, match="same query"):
        RewardClient([URL, f"{URL}?model=m"])
    for name in ("timeout", "attempt_timeout", "startup_timeout", "batch_size", "concurrency"):
        with pytest.raises(ValueError, match=name):
            RewardClient(URL, **{name: -1})


def test_the_clients_import_nothing_of_the_server():
    code = "import sys, rewardserve.clients; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "fastapi", "rewardserve.models", "rewardserve.serve"} & set(modules.split())

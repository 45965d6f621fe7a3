import pytest
from starlette.responses import JSONResponse, Response

from rewardserve.clients import APIError, InvalidReply
from rewardserve.clients._internal import failures
from rewardserve.clients.search import Generated, OpenAIGenerator
from tests.support.serve.streaming_generator import streaming_generator


@pytest.fixture(scope="module")
def server():
    replies = []
    with streaming_generator(lambda body: replies.pop(0)) as (url, requests):
        yield url, replies, requests


@pytest.fixture
def ask(server, monkeypatch):
    """Gives what the generator made of the replies, and the requests that it sent."""
    url, queued, requests = server
    monkeypatch.setattr(failures, "pause", lambda *_: 0)

    def ask(*replies, steps=None, calls=1, **settings):
        queued[:], requests[:] = replies, []
        with OpenAIGenerator(url, "policy", **settings) as generator:
            return [generator("Q", steps) for _ in range(calls)][-1], requests

    return ask


@pytest.mark.parametrize("template", [None, "<{}>".format])
@pytest.mark.parametrize(
    ("reply", "steps", "expected"),
    [
        (("One.\n\nTwo.", "stop"), None, Generated("One.\n\nTwo.", "stop")),
        (("One\u2028and\x85two", "length"), None, Generated("One\u2028and\x85two", "length")),
        (("One.\n\nTwo.", "stop"), [], Generated("One.", None)),
        (("\n\n\n  two\nlines\n\nThree.", "length"), ["One."], Generated("  two\nlines", None)),
        ((" \n\n \n\nTwo.\n\nThree.", "stop"), ["One."], Generated("Two.", None)),
        (("Whole.", "eos_token"), None, Generated("Whole.", "stop")),
        ((Response('data: {"choices": [{"delta": null, "finish_reason": "stop"}]}\n')), None, Generated("")),
        (("Last.", "stop"), ["One."], Generated("Last.", "stop")),
        (("Cut of", "length"), ["One."], Generated("Cut of", "length")),
        (("Filtered", "content_filter"), [], Generated("Filtered", "length")),
        (("", "stop"), ["One."], Generated("", "stop")),
    ],
)
def test_the_end_of_a_step_is_told_from_the_end_of_the_response(ask, template, reply, steps, expected):
    assert ask(reply, steps=steps, template=template)[0] == expected


def test_earlier_steps_are_continued_as_an_open_message_or_after_the_template(ask):
    _, (request,) = ask(("c", "stop"), steps=["a", "b"], separator="\n", api_key="k", temperature=0.5)
    assert request.headers["authorization"] == "Bearer k"
    assert request.state.body == {
        "model": "policy",
        "stream": True,
        "temperature": 0.5,
        "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "a\nb\n"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    _, (request,) = ask(("c", "stop"), steps=["a"], template="<{}>".format)
    assert (request.url.path, request.state.body["prompt"]) == ("/v1/completions", "<Q>a\n\n")


def test_a_seed_does_not_make_every_sample_the_same(ask):
    _, requests = ask(*[("a", "stop")] * 3, calls=3, seed=7)
    assert [request.state.body["seed"] for request in requests] == [7, 8, 9]


def test_a_busy_server_is_asked_again_and_a_refusal_is_raised(ask):
    assert ask(Response(status_code=429), Response(status_code=503), ("a", "stop"))[0].text == "a"
    with pytest.raises(APIError, match="503"):
        ask(*[Response(status_code=503)] * 4, ("a", "stop"))
    with pytest.raises(APIError, match=r"422.*continue_final_message"):
        ask(JSONResponse({"detail": "Unexpected field continue_final_message"}, 422), ("a", "stop"))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (("half", None), "no finish_reason"),
        (Response('data: {"error": "out of memory"}\n\n'), "out of memory"),
    ],
)
def test_a_broken_stream_is_no_sample(ask, reply, message):
    with pytest.raises(InvalidReply, match=message):
        ask(reply)


def test_fields_that_would_break_the_stream_are_refused():
    with pytest.raises(TypeError, match="sets n itself"):
        OpenAIGenerator("http://127.0.0.1:1/v1", "policy", n=4)

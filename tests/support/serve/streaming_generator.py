"""An OpenAI-compatible server that streams scripted text, three characters at a time."""

import json
from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tests.support.serve.listening import listening


@contextmanager
def streaming_generator(write):
    """Gives the URL and the requests so far. `write(body)` gives (text, finish_reason) or a Response."""
    requests = []

    async def complete(request):
        requests.append(request)
        request.state.body = body = await request.json()
        written = write(body)
        if isinstance(written, Response):
            return written
        return StreamingResponse(_events(*written, chat="messages" in body), media_type="text/event-stream")

    routes = [Route(path, complete, methods=["POST"]) for path in ("/v1/chat/completions", "/v1/completions")]
    with listening(Starlette(routes=routes)) as url:
        yield f"{url}/v1", requests


def _events(text, finish_reason, chat):
    def event(delta, reason):
        choice = {"delta": {"content": delta}} if chat else {"text": delta or ""}
        return (
            f"data: {json.dumps({'choices': [{**choice, 'finish_reason': reason}]}, ensure_ascii=False)}\n\n"
        )

    yield ": ping\n\n"
    for start in range(0, len(text), 3):
        yield event(text[start : start + 3], None)
    if finish_reason:
        yield event(None, finish_reason)
    yield "data: [DONE]\n\n"

"""Judges on a real OpenAI-compatible server: `transformers serve` with SmolLM2, on loopback."""

import asyncio
import json
import os
import re
import socket

import httpx
import pytest
import torch

from rewardserve.models import UnavailableError, load
from rewardserve.serve.api.app import create_app
from rewardserve.serve.service.service import Service
from tests.support.models.questions import question_ids, stock
from tests.support.serve.transformers_server import MODEL, START_SECONDS, transformers_serve

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.environ.get("REWARDSERVE_TEST_PUBLISHED") != "1", reason="needs REWARDSERVE_TEST_PUBLISHED=1"
    ),
]


@pytest.fixture
def ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def written_by_transformers(messages, most):
    (tokenizer, model), ids = stock(MODEL), question_ids(MODEL, messages)
    new = model.generate(torch.tensor([ids]), max_new_tokens=most, do_sample=False)[0, len(ids) :]
    return tokenizer.decode(new, skip_special_tokens=True), len(ids)


def test_judges_wait_for_a_real_server_and_read_what_it_writes(ports, monkeypatch):
    """Of the two URLs, only the first ever comes up."""
    pytest.importorskip("openai", reason="transformers serve needs it")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    endpoint = {"endpoint": [f"http://127.0.0.1:{port}/v1" for port in ports], "endpoint_model": MODEL}
    reading = {"prompt_template": "{{ response }}", "pattern": r"(\d+) days", "scale": [0, 100]}
    questions = ["How many days are in a week?", "How many legs does a dog have?"]
    pairs = [{"prompt": "Ask me something.", "response": question} for question in questions]

    async def serve_and_score(judge):
        await (service := Service([judge])).start()
        transport = httpx.ASGITransport(create_app(service))
        http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        assert (await http.post("/score", json={"pairs": pairs})).json()["error"]["code"] == "not_ready"
        with transformers_serve(ports[0]) as server:
            for _ in range(START_SECONDS):
                if server.poll() is not None or (await http.get("/ready")).status_code == 200:
                    break
                await asyncio.sleep(1)
            reply = await http.post("/score", json={"pairs": pairs, "on_error": None})
            assert reply.status_code == 200, reply.text
            await check_other_kinds()
            return reply.json()

    async def check_other_kinds():
        with (
            load(kind="verifier", **endpoint) as verifier,
            pytest.raises(UnavailableError, match="no log-probabilities"),
        ):
            await verifier.aprobe()
        with (
            load(kind="judge", extra_body={"no_such_field": 1}, **endpoint) as judge,
            pytest.raises(UnavailableError, match="no_such_field"),
        ):
            await judge.ascore(pairs[:1], on_error=0)
        with load(kind="judge", verdict="group", max_new_tokens=4, **endpoint) as judge:
            result = await judge.ascore(pairs, on_error=None)
            messages = json.loads((await judge.arender(pairs)).inputs[0].text)
        assert result.usage.tokens == len(question_ids(MODEL, messages))
        assert all("cut off at max_new_tokens" in each["error"]["message"] for each in result.details)

    with load(kind="judge", max_new_tokens=24, **reading, **endpoint) as judge:
        result = asyncio.run(serve_and_score(judge))
    (days, tokens), (legs, _) = (written_by_transformers(question, 24) for question in questions)
    read, unread = result["details"]
    assert result["scores"] == [float(re.search(r"\d+", days)[0]), None]
    assert (read["rationales"], read["tokens"]) == ([days], tokens)
    assert unread["error"]["message"].endswith(f"it ends {legs!r}")

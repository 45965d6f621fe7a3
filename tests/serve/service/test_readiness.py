import asyncio

import httpx
import pytest

from rewardserve.models import LoadError, load
from rewardserve.models.generation import endpoint as endpoint_module
from rewardserve.serve.api.app import create_app
from rewardserve.serve.service import health
from rewardserve.serve.service.service import Service
from tests.support.models.questions import chat_reply, mock_endpoint

PAIR = {"prompt": "why", "response": "no"}


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr(endpoint_module, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(health, "PROBE_EVERY_SECONDS", 0.01)
    with mock_endpoint(monkeypatch) as server:
        server.reply = lambda body: (503, {"error": "loading the model"})
        yield server


@pytest.fixture
def judge(endpoint):
    with load(kind="judge", **endpoint.settings) as judge:
        yield judge


async def started(*models):
    await (service := Service(models)).start()
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://localhost")


async def until(condition):
    async def poll():
        while not await condition():
            await asyncio.sleep(0.01)

    await asyncio.wait_for(poll(), 30)


def test_a_model_waits_for_its_endpoint_while_the_others_serve(endpoint, judge, model):
    async def scenario():
        http = await started(judge, model)
        waiting, other = (await http.get("/models")).json()["models"]
        assert (waiting["ready"], other["ready"]) == (False, True)
        assert "loading the model" in waiting["why_unready"]
        assert (await http.get("/ready")).json() == {"status": "ready", "unready_models": 1}
        assert (await http.post("/score", json={**PAIR, "model": model.name})).status_code == 200
        refused = await http.post("/score", json={**PAIR, "model": "judge", "on_error": 0})
        error = refused.json()["error"]
        assert (refused.status_code, error["code"], error["retryable"]) == (503, "not_ready", True)

        async def all_are_ready():
            return (await http.get("/ready")).json() == {"status": "ready"}

        endpoint.reply = lambda body: chat_reply("[[3]]")
        await until(all_are_ready)
        assert (await http.post("/score", json={**PAIR, "model": "judge"})).json()["scores"] == [3]

    asyncio.run(scenario())


def test_a_server_with_no_ready_model_is_unready_but_healthy(endpoint, judge):
    async def scenario():
        http = await started(judge)
        assert [(await http.get(path)).status_code for path in ("/ready", "/health")] == [503, 200]

        async def shows_the_new_cause():
            return "check the key" in (await http.get("/models")).json()["models"][0]["why_unready"]

        endpoint.reply = lambda body: (401, {})
        await until(shows_the_new_cause)

    asyncio.run(scenario())


def test_an_endpoint_that_is_up_and_refuses_the_key_stops_the_start(endpoint, judge):
    endpoint.reply = lambda body: (401, {})
    with pytest.raises(LoadError, match="check the key"):
        asyncio.run(started(judge))

"""The examples of the two guides, as they are written."""

import asyncio
import socket

import pytest

from rewardserve.serve.api.listener import Listener
from tests.support.models.checkpoints import reference_scores
from tests.support.serve.in_one_process import ADMIN_KEY
from tests.test_docs import DOCS, blocks

PAIR = [("What is 2 + 2?", "4")]


@pytest.fixture
def run_example(monkeypatch):
    monkeypatch.setenv("REWARDSERVE_ADMIN_KEY", ADMIN_KEY)

    async def run(server, code):
        listener, port, variables = (
            Listener(server.front_ends[0]._app),
            socket.create_server(("127.0.0.1", 0)),
            {},
        )
        code = code.replace(":8000", f":{port.getsockname()[1]}")
        await listener.start(port)
        try:
            await asyncio.to_thread(exec, code, variables)
        finally:
            await listener.close(1)
        return variables

    return run


def test_the_reload_example_scores_with_the_new_weights(serve, trained, checkpoints, run_example):
    async def scenario(server):
        trained.train(1)
        found = await run_example(server, *blocks(DOCS / "guides/reload.md", "python"))
        assert found["reply"].changed == ["rm"]
        assert found["scores"] == pytest.approx(reference_scores(checkpoints[1].folder, PAIR), abs=1e-4)

    serve(scenario, trained.entry)


def test_the_sleep_examples_score_after_waking(serve, trained, run_example):
    on_a_server, in_process = blocks(DOCS / "guides/share-a-gpu.md", "python")

    async def scenario(server):
        for code in (on_a_server, in_process.replace('"demo"', repr(str(trained.folder)))):
            found = await run_example(server, code)
            assert found["rewards"] == pytest.approx(reference_scores(trained.folder, PAIR), abs=1e-4)
        assert server.front_ends[0]._service.is_asleep

    serve(scenario, trained.entry)

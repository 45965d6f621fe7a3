import asyncio
import threading
from unittest.mock import patch

import httpx
import pytest

from rewardserve.clients import APIError, DeadlineExceeded
from rewardserve.models.engine import offload
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.errors import StartError
from tests.serve.admin.conftest import PAIRS
from tests.serve.admin.test_reload import SHAPES, backbone_of, scores_everywhere
from tests.support.serve.engines import until
from tests.support.serve.in_one_process import ADMIN, ADMIN_KEY
from tests.support.serve.server import app_client

ROUTES = ("/admin/reload", "/admin/sleep", "/admin/wake")


def holders(server):
    return server.processes.get("engine", server.front_ends)


def offloaded(server):
    return [bool(backbone_of(each, "rm")._loaded._offloaded) for each in holders(server)]


@SHAPES
def test_sleep_finishes_what_was_admitted_and_calls_wait_for_the_wake(serve, trained, front_ends):
    async def scenario(server):
        http, client, released = server.http(1), server.client(concurrency=1), threading.Event()
        before = await client.score(PAIRS)
        for each in holders(server):
            backbone_of(each, "rm").observers.append(lambda report: released.wait(60))
        admitted = asyncio.create_task(http.post("/score", json={"pairs": PAIRS}))
        await until(lambda: server.front_ends[1]._service.queued_tokens)
        sleeping = asyncio.create_task(client.sleep())
        await until(lambda: all(each._service.is_asleep for each in server.front_ends))
        assert (sleeping.done(), offloaded(server)) == (False, [False, False])
        released.set()
        assert (await admitted).json()["scores"] == trained.scores[0]
        assert ((await sleeping).asleep, (await client.sleep()).asleep, offloaded(server)) == (
            True,
            True,
            [True] * 2,
        )

        for path, body in (("/score", {"pairs": PAIRS, "on_error": 0}), ("/classify", {"input": "Hi"})):
            refused = await http.post(path, json=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [(await http.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]
        assert (await client.models()).asleep
        with pytest.raises(DeadlineExceeded, match="asleep until POST /admin/wake"):
            await server.client(timeout=0.9).score(PAIRS)

        waiting = asyncio.create_task(client.score(PAIRS))  # It holds the client's only slot.
        await asyncio.sleep(0.05)
        assert [(await client.wake()).asleep for _ in range(2)] == [False, False]
        assert ((await waiting).scores, (await waiting).fingerprint) == (before.scores, before.fingerprint)

    serve(scenario, trained.entry, replicas=2, front_ends=front_ends)


@SHAPES
def test_a_replica_that_starts_while_the_server_sleeps_loads_only_at_the_wake(serve, trained, front_ends):
    async def scenario(server):
        await server.client().sleep()
        for name in server.processes.keys() - {"collector"}:
            server.kill(server.processes[name][0])
            assert (await server.start(name))._follower._serving is None
        assert (await server.http().get("/ready")).json()["error"]["code"] == "asleep"
        await server.client().wake()
        assert await scores_everywhere(server) == [trained.scores[0]]

    serve(scenario, trained.entry, front_ends=front_ends)


@SHAPES
def test_a_reload_while_asleep_leaves_the_new_version_asleep(serve, trained, checkpoints, front_ends):
    kept = {**trained.entry, "name": "kept", "path": checkpoints[2].folder}

    async def scenario(server):
        await server.client().sleep()
        unchanged = backbone_of(holders(server)[0], "kept")
        trained.train(1)
        reply = await server.client().reload()
        assert (reply.asleep, reply.changed, offloaded(server)) == (True, ["rm"], [True])
        assert unchanged.shares_weights(backbone_of(holders(server)[0], "kept"))
        assert unchanged._loaded._offloaded
        await server.client().wake()
        for name, number in (("rm", 1), ("kept", 2)):
            assert await scores_everywhere(server, model=name) == [trained.scores[number]]

    serve(scenario, trained.entry, kept, front_ends=front_ends)


def test_if_one_process_cannot_sleep_or_wake_none_does(serve, trained):
    def failing_once(function):
        errors = [OSError("no room")]

        def stand_in(*arguments):
            if errors:
                raise errors.pop()
            return function(*arguments)

        return patch.object(offload, function.__name__, stand_in)

    async def scenario(server):
        with failing_once(offload._temporary_file), pytest.raises(APIError, match=r"sleep_failed.*no room"):
            await server.client().sleep()
        assert await scores_everywhere(server) == [trained.scores[0]] * 2
        await server.client().sleep()
        # A process may also try by itself, so it is one process that fails, however often.
        broken = backbone_of(server.front_ends[0], "rm")._loaded._offloaded
        failing = patch.object(broken, "restore", side_effect=OSError("no room"))
        with failing, pytest.raises(APIError, match=r"wake_failed.*no room"):
            await server.client().wake()
        assert offloaded(server) == [True, True]
        await server.client().wake()
        assert await scores_everywhere(server) == [trained.scores[0]] * 2

    serve(scenario, trained.entry, replicas=2)


def test_only_the_admin_key_opens_the_routes_and_they_take_no_path(serve, trained):
    async def scenario(server):
        http = server.http()
        for route in ROUTES:
            for headers in ({}, {"authorization": "Bearer ordinary"}):
                assert (await http.post(route, headers=headers)).status_code == 401
            for given in ({"json": {"path": str(trained.folder)}}, {"params": {"path": "x"}}):
                refused = await http.post(route, headers=ADMIN, **given)
                assert (refused.status_code, "unknown field 'path'" in refused.text) == (422, True)
        assert (await http.post("/admin/reload", json={"pause": "no"}, headers=ADMIN)).status_code == 422
        assert (await http.post("/score", json={"pairs": PAIRS}, headers=ADMIN)).status_code == 401
        described = await http.get("/openapi.json", headers={"authorization": "Bearer ordinary"})
        assert set(ROUTES) <= described.json()["paths"].keys()
        assert ADMIN_KEY not in described.text + repr(server.front_ends[0]._service.settings)

    serve(scenario, trained.entry, api_key="ordinary")


@pytest.mark.parametrize("prefix", ["/reward", "/admin", "/score"])
def test_under_a_route_prefix_each_route_has_one_path_and_needs_its_key(serve, trained, prefix):
    async def scenario(server):
        transport = httpx.ASGITransport(server.front_ends[0]._app, root_path=prefix)
        http = httpx.AsyncClient(transport=transport, base_url=f"http://localhost{prefix}")
        assert (await http.post("/score", json={"pairs": PAIRS})).json()["scores"] == trained.scores[0]
        assert (await http.get(f"http://localhost{prefix}", follow_redirects=True)).status_code == 200
        for route in ROUTES:
            assert (await http.post(route)).status_code == 401
            assert (await http.post(prefix + route)).status_code in (401, 404)
            assert (await http.post(route, headers=ADMIN)).status_code == 200

    serve(scenario, trained.entry)


@pytest.mark.parametrize("action", ["sleep", "wake"])
def test_a_client_finishes_its_call_with_the_next_coordinator(serve, trained, action):
    async def scenario(server):
        if action == "wake":
            await server.client().sleep()
        (collector,) = server.processes["collector"]
        before, calling = (
            collector._coordinator._plan,
            asyncio.create_task(getattr(server.client(), action)()),
        )
        while collector._coordinator._plan is before:
            await asyncio.sleep(0)
        server.kill(collector)
        await server.start("collector")
        assert [(await calling).asleep, *offloaded(server)] == [action == "sleep"] * 2

    serve(scenario, trained.entry, front_ends=1)


@pytest.mark.parametrize("api_key", [None, "ordinary"])
def test_without_an_admin_key_the_routes_do_not_exist(model, api_key):
    http = app_client(model, api_key=api_key)
    http.headers["authorization"] = "Bearer ordinary"
    assert [http.post(route).status_code for route in ROUTES] == [404] * 3
    assert "/admin/" not in "".join(http.get("/openapi.json").json()["paths"])


@pytest.mark.parametrize(("key", "named"), [("", "admin key must be one or more"), ("same", "must differ")])
def test_an_empty_admin_key_and_the_api_key_are_refused(key, named):
    with pytest.raises(StartError, match=named):
        ServiceSettings.parse({}, "same", key)

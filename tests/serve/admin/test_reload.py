import asyncio
import weakref

import pytest
import torch

from rewardserve.clients import APIError, ModelChanged
from rewardserve.models import loading
from rewardserve.models.engine import footprint, hardware
from rewardserve.models.engine.inputs import Adapter
from rewardserve.models.engine.local_backbone import LocalBackbone
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.deployments import front_end_role
from tests.serve.admin.conftest import PAIRS
from tests.support.models import every_kind
from tests.support.models.adapters import save_adapter
from tests.support.models.checkpoints import edit_weights
from tests.support.models.questions import mock_endpoint
from tests.support.serve.engines import until
from tests.support.serve.in_one_process import ADMIN
from tests.support.serve.server import metric

SHAPES = pytest.mark.parametrize("front_ends", [0, 1])


async def scores_everywhere(server, **options):
    return [(await server.client(at).score(PAIRS, **options)).scores for at in range(len(server.front_ends))]


def hang_loads(process):
    """Gives an event that is set once the process is asked to load, which it then never finishes."""
    asked = asyncio.Event()

    async def load(*arguments):
        asked.set()
        await asyncio.Future()

    process._follower._role.load = load
    return asked


def backbone_of(process, name):
    loaded = process._follower._serving.loaded
    return loaded.resources.built[name].kind.backbones[0]


@pytest.mark.parametrize(("front_ends", "placement"), [(0, None), (1, None), (0, {"replicas": 2})])
def test_under_load_no_call_is_dropped_and_each_is_wholly_of_one_version(
    serve, trained, front_ends, placement
):
    async def scenario(server):
        replies, versions = [], [(await server.client().score(PAIRS)).fingerprint]

        async def keep_calling(http):
            while True:
                replies.append(await http.post("/score", json={"pairs": PAIRS}))

        callers = [asyncio.create_task(keep_calling(server.http(at % 2))) for at in range(4)]
        for number in (1, 2):
            trained.train(number)
            seen = len(replies)
            await until(lambda seen=seen: len(replies) > seen + 8)
            reply = await server.client().reload()
            assert (reply.changed, reply.added, reply.removed, reply.notes) == (["rm"], [], [], [])
            versions.append(reply.fingerprints["rm"])
            assert await scores_everywhere(server) == [trained.scores[number]] * 2
        await until(lambda: replies[-1].json()["fingerprint"] == versions[2])
        for caller in callers:
            caller.cancel()
        assert {reply.status_code for reply in replies} == {200}
        assert {reply.headers["x-fingerprint"] for reply in replies} == set(versions)
        for reply in replies:
            assert reply.json()["scores"] == trained.scores[versions.index(reply.json()["fingerprint"])]

    serve(scenario, {**trained.entry, "placement": placement}, replicas=2, front_ends=front_ends)


@SHAPES
def test_models_and_adapters_come_and_go_and_unchanged_weights_stay(
    serve, trained, checkpoints, tmp_path, front_ends
):
    save_adapter(tmp_path / "adapter", trained.folder)
    with loading.load(tmp_path / "adapter", device="cpu") as alone:
        adapted = pytest.approx(alone.score(PAIRS).scores, abs=1e-5)
    other = {**trained.entry, "name": "other", "path": checkpoints[1].folder}
    adapter = {**trained.entry, "name": "adapter", "path": tmp_path / "adapter"}

    async def scenario(server):
        holder = server.processes.get("engine", server.front_ends)[0]
        kept, dropped = backbone_of(holder, "rm"), weakref.ref(backbone_of(holder, "other")._loaded._runner)
        await server.client(model="rm").score(PAIRS)
        both = {"name": "both", "kind": "ensemble", "members": ["rm", "adapter"]}
        server.write(trained.entry, adapter, both, default="adapter", server={"max_pairs": 9})
        reply = await server.client().reload()
        assert (reply.added, reply.changed, reply.removed) == (["adapter", "both"], [], ["other"])
        assert reply.needs_restart == ["max_pairs"]
        assert all(kept.shares_weights(backbone_of(holder, name)) for name in ("rm", "adapter"))
        assert dropped() is None
        assert await scores_everywhere(server) == [adapted]
        again = await server.client(model="rm").score(PAIRS)
        assert again.scores == trained.scores[0]
        with pytest.raises(APIError, match="unknown_model"):
            await server.client(model="other").score(PAIRS)
        exposition = (await server.http().get("/metrics")).text
        assert [metric(exposition, "model_replicas", model=name) for name in ("other", "adapter")] == [0, 1]

    serve(scenario, trained.entry, other, front_ends=front_ends)


def test_with_nothing_changed_every_kind_keeps_its_fingerprint_and_its_weights(serve, tmp_path, monkeypatch):
    async def scenario(server):
        (engine,) = server.processes["engine"]
        before = {each.name: each.fingerprint for each in (await server.client().models()).models}
        weights = engine._role.hosted.resources._weights()
        reply = await server.client().reload(pause=True)
        assert (reply.fingerprints, reply.changed) == (before, [])
        held = [
            [id(getattr(each, "_loaded", each)) for each in version]
            for version in (weights, engine._role.hosted.resources._weights())
        ]
        assert set(held[0]) == set(held[1])

    with mock_endpoint(monkeypatch) as endpoint:
        serve(scenario, *every_kind.entries(every_kind.save_checkpoints(tmp_path), endpoint), front_ends=1)


def test_a_failed_reload_changes_nothing_and_says_why(serve, trained, checkpoints):
    fine = {**trained.entry, "name": "fine", "path": checkpoints[2].folder}

    def poison(tensors):
        tensors["model.norm.weight"].fill_(float("nan"))

    async def scenario(server):
        faults = {
            "not valid YAML": lambda: server.file.write_text("models: ["),
            "dtpye": lambda: server.write({**trained.entry, "dtpye": "float32"}),
            "max_pairs must be": lambda: server.write(trained.entry, server={"max_pairs": 0}),
            "new placement": lambda: server.write({**trained.entry, "placement": {"replicas": 1}}),
            "gold_model is 'rm'": lambda: server.write(fine),  # Only the front ends object to this.
            "cannot score": lambda: (server.write(fine, trained.entry), edit_weights(trained.folder, poison)),
            "corrupt or incomplete": lambda: (trained.folder / "model.safetensors").write_bytes(b"half"),
        }
        for cause, make in faults.items():
            make()
            with pytest.raises(APIError, match=f"409 reload_failed: nothing has changed: .*{cause}"):
                await server.client().reload()
            assert await scores_everywhere(server) == [trained.scores[0]]
            (engine,) = server.processes["engine"]
            assert len(engine._role.hosted.resources._backbones) == 1

    serve(scenario, trained.entry, front_ends=1, server={"gold_model": "rm"})


def test_an_unexpected_error_is_reported_at_once_and_a_full_gpu_gets_the_offer_of_a_pause(
    serve, trained, monkeypatch
):
    def run_out(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    async def scenario(server):
        monkeypatch.setattr(LocalBackbone, "load_head", run_out)
        with pytest.raises(APIError, match=r'409 does_not_fit: .*"pause": true'):
            await server.client().reload()
        monkeypatch.setattr(SettingsSource, "read", run_out)
        with pytest.raises(APIError, match=r"409 reload_failed: .*log has the cause"):
            await server.client().reload()
        assert await scores_everywhere(server) == [trained.scores[0]]

    serve(scenario, trained.entry)


def test_an_adapter_takes_one_number_and_comes_back_whole_after_a_swap(serve, trained, checkpoints, tmp_path):
    save_adapter(tmp_path / "adapter", trained.folder, r=32)
    adapter = {**trained.entry, "path": tmp_path / "adapter"}

    async def scenario(server):
        before, first = await scores_everywhere(server), backbone_of(server.front_ends[0], "rm")._adapter
        await server.client().reload()
        assert Adapter({}).number == first.number + 1
        server.write({**trained.entry, "path": checkpoints[1].folder})
        await server.client().reload(pause=True)  # This empties `first`, which is still referred to.
        server.write(adapter)
        await server.client().reload()
        assert backbone_of(server.front_ends[0], "rm")._adapter is not first
        assert await scores_everywhere(server) == before

    serve(scenario, adapter)


def test_files_that_change_while_they_are_loaded_are_refused(serve, trained, monkeypatch):
    async def scenario(server):
        trained.train(1)
        with monkeypatch.context() as patch:
            start = LocalBackbone.__init__
            patch.setattr(LocalBackbone, "__init__", lambda *a, **k: (trained.train(2), start(*a, **k))[1])
            with pytest.raises(APIError, match="files of rm have changed"):
                await server.client().reload()
        assert await scores_everywhere(server) == [trained.scores[0]]
        trained.train(1)  # The weights that were read under this digest must not have been kept.
        await server.client().reload()
        assert await scores_everywhere(server) == [trained.scores[1]]

    serve(scenario, trained.entry)


@pytest.mark.parametrize("outlined", [False, True])
def test_a_replica_that_restarts_has_the_new_version_and_never_a_third(serve, trained, outlined):
    async def scenario(server):
        trained.train(1)
        await server.client().reload()
        server.kill(server.front_ends[0])
        await server.start()
        assert await scores_everywhere(server) == [trained.scores[1]]

        trained.train(2)
        server.kill(server.front_ends[0])
        await server.start()
        refused = await server.http().post("/score", json={"pairs": PAIRS})
        assert (refused.status_code, refused.headers["connection"]) == (503, "close")
        assert "files of rm have changed" in refused.text
        assert [(await server.http().get(path)).status_code for path in ("/health", "/ready")] == [200, 503]
        assert (await server.client().reload()).changed == ["rm"]
        assert await scores_everywhere(server) == [trained.scores[2]]

    serve(scenario, trained.entry, outlined=outlined)


def test_a_front_end_that_restarts_needs_no_files_and_waits_only_so_long_for_engines(
    serve, trained, monkeypatch
):
    async def scenario(server):
        trained.train(1)
        server.kill(server.front_ends[0])
        await server.start()
        assert await scores_everywhere(server) == [trained.scores[0]]

        for name in ("engine", "rewardserve"):
            server.kill(server.processes[name][0])
        with monkeypatch.context() as patch:
            patch.setattr(front_end_role, "ENGINE_SECONDS", 0.05)
            for name in ("engine", "rewardserve"):
                await server.start(name)
        assert "no engine holds the models" in (await server.http().get("/models")).text
        await server.client().reload()
        assert await scores_everywhere(server) == [trained.scores[1]]

    serve(scenario, trained.entry, front_ends=1)


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_engine_lost_in_mid_reload_fails_it_unless_a_peer_has_loaded(serve, trained, replicas):
    async def scenario(server):
        asked = hang_loads(victim := server.processes["engine"][0])
        reloading = asyncio.create_task(server.http().post("/admin/reload", headers=ADMIN))
        if replicas == 2:
            trained.train(1)
        await asked.wait()
        server.kill(victim)
        reply = await reloading
        if replicas == 1:
            assert (reply.status_code, "lost it while loading" in reply.text) == (409, True)
        replacement = await server.start("engine")
        for survivor in [each for each in server.processes["engine"] if each is not replacement]:
            await until(lambda: len(replacement._role.hosted.server.clients) == 2)
            server.kill(survivor)
        assert await scores_everywhere(server) == [trained.scores[replicas - 1]] * replicas

    serve(scenario, trained.entry, replicas=replicas, front_ends=1)


@pytest.mark.parametrize("pause", [False, True])
def test_a_coordinator_lost_in_mid_reload_is_undone_by_its_replacement(serve, trained, pause):
    async def scenario(server):
        (engine,), role = server.processes["engine"], server.front_ends[0]._follower._role
        load, reached, released = role.load, asyncio.Event(), asyncio.Event()

        async def held(*arguments):
            reached.set()
            await released.wait()
            return await load(*arguments)

        role.load = held
        trained.train(1)
        reloading = asyncio.create_task(
            server.http().post("/admin/reload", json={"pause": pause}, headers=ADMIN)
        )
        await reached.wait()
        server.kill(server.processes["collector"][0])
        assert (await reloading).json()["error"]["retryable"]
        released.set()
        await until(lambda: server.front_ends[0]._follower._staged)
        await (await server.start("collector"))._coordinator._recovering
        assert engine._follower._staged is None
        assert await scores_everywhere(server) == [trained.scores[0]]

    serve(scenario, trained.entry, front_ends=1)


def test_where_both_do_not_fit_it_says_so_and_a_pause_swaps_them(serve, trained, monkeypatch):
    async def scenario(server):
        weights = (trained.folder / "model.safetensors").stat().st_size
        old, during = backbone_of(server.front_ends[0], "rm")._loaded, []

        def free_bytes(device):
            during.append(server.front_ends[0]._service._refusal)
            return weights * 2 if old._offloaded else weights

        monkeypatch.setattr(hardware, "free_bytes", free_bytes)
        monkeypatch.setattr(footprint, "_all_free_bytes", free_bytes)
        trained.train(1)
        with pytest.raises(APIError, match=r'does_not_fit: nothing has changed.*MiB.*"pause": true'):
            await server.client().reload()

        server.write({**trained.entry, "defaults": {"no_such_option": 1}})
        with pytest.raises(APIError, match="no_such_option"):
            await server.client().reload(pause=True)
        assert await scores_everywhere(server) == [trained.scores[0]]  # Its files are long gone.

        server.write(trained.entry)
        assert (await server.client().reload(pause=True)).changed == ["rm"]
        assert (during[0], during[-1].code) == (None, "reloading")
        assert await scores_everywhere(server) == [trained.scores[1]]
        assert old._runner is None

    serve(scenario, trained.entry)


def test_admin_calls_take_turns_and_a_retry_joins_its_call(serve, trained):
    async def scenario(server):
        trained.train(1)
        keys = ["first", "first", "second"]
        calls = [
            server.http(at % 2).post("/admin/reload", headers={**ADMIN, "idempotency-key": key})
            for at, key in enumerate(keys)
        ]
        first, retry, second = [reply.json()["changed"] for reply in await asyncio.gather(*calls)]
        assert (first == retry, sorted([first, second])) == (True, [[], ["rm"]])

    serve(scenario, trained.entry, replicas=2)


def test_a_pinned_client_raises_unless_it_follows_and_the_monitor_marks_the_step(serve, trained, checkpoints):
    gold = {**trained.entry, "name": "gold", "path": checkpoints[2].folder}

    async def scenario(server):
        pinned, reloading, following = (
            server.client(),
            server.client(),
            server.client(allow_model_change=True),
        )
        for client in (pinned, reloading):
            await client.score(PAIRS)
        for step in range(6):
            if step == 3:
                trained.train(1)
                reply = await reloading.reload(follow=True)
            assert (await following.score(PAIRS, run="a", step=step)).scores == trained.scores[step // 3]
        with pytest.raises(ModelChanged):
            await pinned.score(PAIRS)
        assert reloading.fingerprints == reply.fingerprints
        assert (await reloading.score(PAIRS)).scores == trained.scores[1]
        while (run := await following.run("a"))["total"]["gold"] is None or run["total"]["gold"][
            "count"
        ] < 12:
            assert not run["total"]["gold_failed"]
            await asyncio.sleep(0.02)
        assert [(each["code"], each["since"]) for each in run["warnings"]] == [("model_changed", 3)]

    serve(scenario, trained.entry, gold, default="rm", server={"gold_model": "gold", "gold_share": 1.0})

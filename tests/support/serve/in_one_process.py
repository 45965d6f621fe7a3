"""The real deployments of a server with an admin key, all in this process, on loopback and without Ray."""

import asyncio
import contextvars
from contextlib import AsyncExitStack
from types import SimpleNamespace

import httpx
import yaml
from ray.experimental import internal_kv

from rewardserve.clients import AsyncRewardClient
from rewardserve.models.catalog import Catalog
from rewardserve.models.runtime import tokenizer_threads
from rewardserve.serve.admin import follower
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.api.routes import admin
from rewardserve.serve.config.scaling import Scaling
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.deployments import (
    collector,
    engine,
    fingerprint_pin,
    front_end,
    front_end_role,
    ray_compat,
)
from rewardserve.serve.deployments.application import NAME, application
from rewardserve.serve.deployments.process import ProcessSetup
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.engines import pool
from tests.serve.deployments.conftest import MemoryStore

ADMIN_KEY = "only-for-admins"
ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
_replica = contextvars.ContextVar("replica")


def stand_in_for_ray(monkeypatch):
    monkeypatch.setattr(internal_kv, "global_gcs_client", MemoryStore())
    for module in (ray_compat, fingerprint_pin, engine, front_end_role):
        monkeypatch.setattr(module, "get_replica_context", _replica.get)
    for module in (ray_compat, engine):
        monkeypatch.setattr(module, "get_node_ip_address", lambda: "127.0.0.1")
    for module in (engine, front_end):
        monkeypatch.setattr(module, "set_up_process", lambda *arguments: None)
    monkeypatch.setattr(collector, "adopt_serve_log", lambda settings: None)
    monkeypatch.setattr(tokenizer_threads, "tokenize_on_one_thread", lambda: None)
    for module, name in ((pool, "SEARCH_SECONDS"), (admin, "POLL_SECONDS"), (follower, "CHECK_SECONDS")):
        monkeypatch.setattr(module, name, 0.02)


class OneProcessServer(AsyncExitStack):
    """Starts the processes as Serve would. `write` changes its settings file.

    `outlined` leaves the checkpoints for the first replica to resolve, as on a joined cluster.
    """

    def __init__(self, file, *models, replicas=1, front_ends=0, api_key=None, outlined=False, **document):
        super().__init__()
        self.file, self._replicas = file, replicas
        self.write(*models, **document)
        catalog = Catalog.read(file)
        service = ServiceSettings.parse(catalog.server, api_key, ADMIN_KEY)
        setup = ProcessSetup(1, service, source=SettingsSource(catalog, file))
        scaling = Scaling(replicas=replicas, front_ends=front_ends)
        spec = DeploymentSpec.outline(catalog, None, False) if outlined else DeploymentSpec.resolve(catalog)
        ingress = application(spec, scaling, setup)._bound_deployment
        *_, the_collector, engines = ingress.init_args
        self._deployments = {
            "collector": (collector.Collector, the_collector._bound_deployment),
            **{name: (engine.Engine, each._bound_deployment) for name, each in engines.items()},
            NAME: (front_end.FrontEnd, ingress),
        }
        self.processes = {name: [] for name in self._deployments}

    @property
    def front_ends(self):
        return self.processes[NAME]

    def write(self, *models, **document):
        entries = [
            {key: str(value) if key == "path" else value for key, value in each.items()} for each in models
        ]
        self.file.write_text(yaml.safe_dump({"models": entries, **document}))

    def http(self, at=0):
        return httpx.AsyncClient(
            transport=httpx.ASGITransport(self.front_ends[at]._app), base_url="http://localhost"
        )

    def client(self, at=0, **settings):
        return AsyncRewardClient(
            "http://localhost", admin_key=ADMIN_KEY, http_client=self.http(at), **settings
        )

    async def start(self, name=NAME):
        """Starts one more process of a deployment."""
        kind, deployment = self._deployments[name]
        process = object.__new__(type(kind.__name__, (kind,), {"__del__": lambda self: None}))

        async def start():
            _replica.set(SimpleNamespace(app_name="app", deployment=name, rank=SimpleNamespace(rank=0)))
            await process.__init__(*deployment.init_args)

        await asyncio.create_task(start())
        self.processes[name].append(process)
        return process

    def kill(self, process):
        """Cuts its connections and stops its tasks, with no goodbye."""
        (peers,) = (each for each in self.processes.values() if process in each)
        peers.remove(process)
        if isinstance(process, collector.Collector):
            process._server.close()
            for task in process._coordinator._calls.values():
                task.cancel()
            return
        process._follower._server.close()
        for task in process._follower._tasks:
            task.cancel()
        for held in filter(None, (process._follower._serving, process._follower._staged)):
            if isinstance(process, engine.Engine):
                held.loaded.server.close()
                self.callback(engine._close_all, held.loaded.kinds)
            else:
                held.loaded.lineup.disconnect()
                self.callback(held.loaded.lineup.close_models)

    async def __aenter__(self):
        for name, (_, deployment) in self._deployments.items():
            for _ in range(deployment.num_replicas):
                await self.start(name)
        return self

    async def __aexit__(self, *exception):
        for process in [each for peers in self.processes.values() for each in peers]:
            self.kill(process)
        return await super().__aexit__(*exception)

"""The deployment that holds the weights, the batch and the prefix cache."""

import asyncio
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rewardserve.serve.admin.plan import Version
from rewardserve.serve.deployments.autoscaling import autoscaling_stats
from rewardserve.serve.deployments.collector import COLLECTOR, CollectorClient
from rewardserve.serve.deployments.directory import Directory
from rewardserve.serve.deployments.fingerprint_pin import FingerprintPin, pinned_fingerprints
from rewardserve.serve.deployments.process import ProcessSetup, set_up_process
from rewardserve.serve.deployments.ray_compat import get_node_ip_address, get_replica_context
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.deployments.startup_errors import recording_start_errors
from rewardserve.serve.deployments.versions import spec_of, start_role
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.service.health import require_healthy
from rewardserve.serve.telemetry.reporter import Reporter

if TYPE_CHECKING:
    from rewardserve.models.kinds.base.kind import Kind
    from rewardserve.models.runtime.resources import Resources

ENGINE = "engine"
"""The name of the deployment that holds all the models with no placement."""


class Engine:
    """A process that loads models and runs the front ends' batches on them."""

    async def __init__(  # type: ignore[misc]
        self, spec: DeploymentSpec, settings: ProcessSetup, placed: str | None
    ) -> None:
        """Holds the `placed` model, or else all that have weights and no placement."""
        with recording_start_errors():
            set_up_process(settings, (spec.placed[placed].gpus or 0) if placed else spec.gpus)
            self._role = _EngineRole(spec, placed, settings.service.stall_seconds)
            self._follower = await start_role(self._role, spec, has_admin=settings.source is not None)
        metrics = self._role.metrics
        self._reporter = Reporter(metrics.read, CollectorClient(Directory(COLLECTOR)), metrics.replicas)
        self._reporter.start()

    async def check_health(self) -> None:
        """Raises if a model is stuck or has lost its device, whereupon Serve replaces this process."""
        if hosted := self._role.hosted:
            hosted.require_healthy()
            await hosted.announce()  # A front end that could not reach it for a moment has taken it out.

    async def record_autoscaling_stats(self) -> dict[str, float]:
        if hosted := self._role.hosted:
            return autoscaling_stats(hosted.server.backlog_tokens, hosted.server.seconds_since_overload)
        return autoscaling_stats(0, math.inf)

    async def __del__(self) -> None:
        if not hasattr(self, "_reporter"):
            return
        if self._follower:
            await self._follower.leave()
        if hosted := self._role.hosted:
            await hosted.close()
        await self._reporter.leave()


class _Hosted:
    """One version's models in an engine. Each version has its own socket, so no call can mix two."""

    def __init__(self, kinds: list["Kind[Any, Any]"], resources: "Resources", stall_seconds: float) -> None:
        from rewardserve.models.hosting import ModelHost
        from rewardserve.serve.engines.server import EngineServer

        self.kinds, self.resources, self._stall_seconds = kinds, resources, stall_seconds
        self.host = ModelHost(kinds)
        self.server = EngineServer(self.host, self.require_healthy)

    async def open(self, directory: Directory) -> None:
        self._directory, self._address = directory, await self.server.start(get_node_ip_address())
        await self.announce()

    async def announce(self) -> None:
        await asyncio.to_thread(self._directory.add, self._address)

    def require_healthy(self) -> None:
        require_healthy([self.resources], self._stall_seconds)

    async def close(self) -> None:
        await self.server.drain()
        await asyncio.to_thread(self._directory.remove, self._address)
        if not self.server.failure():  # Closing would wait for a thread that is stuck.
            await asyncio.to_thread(_close_all, self.kinds)


class _EngineRole:
    def __init__(self, spec: DeploymentSpec, placed: str | None, stall_seconds: float) -> None:
        from rewardserve.serve.telemetry.metrics import Metrics

        self.metrics = Metrics(replicas=0 if placed else 1)
        self.hosted: _Hosted | None = None
        self._spec, self._placed, self._stall_seconds = spec, placed, stall_seconds

    async def load(self, version: Version, replacing: "Resources | None") -> _Hosted:
        from rewardserve.models.runtime.resources import Resources

        spec, resources = await spec_of(version, self._spec), Resources(replacing=replacing)
        names = spec.in_engine(self._placed)
        pin = await asyncio.to_thread(FingerprintPin, spec, names)
        kinds = await pin.spec.load_kinds(names, resources)
        try:
            hosted = _Hosted(kinds, resources, self._stall_seconds)
            pin.confirm({model.settings.name: model.digest for model in hosted.host.inventory.models})
            await hosted.open(Directory(get_replica_context().deployment, version.id))
        except BaseException:
            _close_all(kinds)
            raise
        return hosted

    def serve(self, loaded: _Hosted | None) -> None:
        self.hosted = loaded
        self.metrics.unwatch()
        for kind in loaded.kinds if loaded else ():
            self.metrics.watch_backbones(kind.settings.name, kind.backbones)

    async def refuse(self, error: ServiceError | None) -> None:
        """Does nothing, as the front ends still need the engine for the calls that they have accepted."""

    def fingerprints(self, version: Version) -> Mapping[str, str] | None:
        return pinned_fingerprints(version.id)


def _close_all(kinds: list["Kind[Any, Any]"]) -> None:
    for kind in kinds:
        kind.close()

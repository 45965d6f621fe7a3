"""Loads each version of the models for a front end, and hands it to the service."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from rewardserve.models.runtime.resources import Resources
from rewardserve.serve.admin.follower import VersionUnavailable
from rewardserve.serve.admin.plan import Version
from rewardserve.serve.config.scaling import ReplicaShape
from rewardserve.serve.deployments.directory import Directory
from rewardserve.serve.deployments.engine import ENGINE
from rewardserve.serve.deployments.fingerprint_pin import FingerprintPin, pinned_fingerprints
from rewardserve.serve.deployments.ray_compat import get_replica_context
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.deployments.versions import spec_of
from rewardserve.serve.engines.pool import EnginePool
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.service.lineup import Lineup
from rewardserve.serve.service.service import Service

ENGINE_SECONDS = 30.0
"""With admin routes, a front end waits only this long for engines, except at the server's first start."""


@dataclass(frozen=True)
class _Loaded:
    lineup: Lineup
    resources: Resources

    async def close(self) -> None:
        await self.lineup.drain()
        self.lineup.disconnect()
        await asyncio.to_thread(self.lineup.close_models)


class FrontEndRole:
    """A front end's part in following the plan. `engines` names the deployments of engines."""

    def __init__(
        self, service: Service, spec: DeploymentSpec, shape: ReplicaShape, engines: Iterable[str]
    ) -> None:
        self._service, self._spec, self._shape, self._engines = service, spec, shape, list(engines)

    async def load(self, version: Version, replacing: Resources | None) -> _Loaded:
        spec, resources = await spec_of(version, self._spec), Resources(self._shape.processes, replacing)
        with ExitStack() as undo:
            pools = [self._pool(name, version) for name in self._engines]
            for pool in pools:
                pool.start()
                undo.callback(pool.close)
            if self._service.settings.admin_key and (version.catalog or self.fingerprints(version)):
                await _wait_for_engines(pools)
            pin = await asyncio.to_thread(FingerprintPin, spec, spec.in_front_ends(self._shape))
            lineup = Lineup(await pin.spec.load(pools, self._shape, resources), spec.default, pools)
            undo.callback(lineup.close_models)
            await self._service.check(lineup)
            pin.confirm({name: model.fingerprint for name, model in lineup.models.items()})
            undo.pop_all()
        return _Loaded(lineup, resources)

    def serve(self, loaded: _Loaded | None) -> None:
        self._service.use(loaded.lineup if loaded else Lineup())

    async def refuse(self, error: ServiceError | None) -> None:
        await self._service.refuse(error)

    def fingerprints(self, version: Version) -> Mapping[str, str] | None:
        return pinned_fingerprints(version.id)

    def _pool(self, deployment: str, version: Version) -> EnginePool:
        directory, rank = Directory(deployment, version.id), get_replica_context().rank.rank
        return EnginePool(directory, self._service.admission, is_placed=deployment != ENGINE, rank=rank)


async def _wait_for_engines(pools: list[EnginePool]) -> None:
    try:
        await asyncio.wait_for(asyncio.gather(*(pool.inventory() for pool in pools)), ENGINE_SECONDS)
    except asyncio.TimeoutError:
        raise VersionUnavailable("no engine holds the models yet; the engines' logs have the cause") from None

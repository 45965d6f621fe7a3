"""Connects reloading to the cluster: the stored plan, the lists of processes, and each version's spec."""

import asyncio
import pickle
from typing import Any, NamedTuple

from rewardserve.serve.admin.coordinator import Coordinator
from rewardserve.serve.admin.follower import Follower, Role
from rewardserve.serve.admin.plan import Plan, Version
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.deployments import ray_compat
from rewardserve.serve.deployments.directory import Directory
from rewardserve.serve.deployments.spec import DeploymentSpec


class Administered(NamedTuple):
    """What the coordinator needs to know of a server. `engines` and `front_ends` name the deployments."""

    source: SettingsSource
    first_version: str
    engines: list[str]
    front_ends: str


class StoredPlan:
    """The plan in the cluster's store. An application that is deployed with other models has its own."""

    def __init__(self, first_version: str) -> None:
        self._store, self._key = ray_compat.ClusterStore(), f"plan/{first_version}"
        self._first = Plan(Version(first_version))

    def read(self) -> Plan:
        stored = self._store.get(self._key)
        return pickle.loads(stored) if stored else self._first

    def write(self, plan: Plan) -> None:
        self._store.put(self._key, pickle.dumps(plan))


async def start_role(role: Role[Any], spec: DeploymentSpec, *, has_admin: bool) -> Follower[Any] | None:
    """Loads and serves this process's models. With admin routes, it returns what keeps them up to date."""
    if not has_admin:
        role.serve(await role.load(Version(spec.version), None))
        return None
    members = _members(ray_compat.get_replica_context().deployment, spec.version)
    follower = Follower(role, StoredPlan(spec.version), members)
    await follower.start(ray_compat.get_node_ip_address())
    return follower


async def start_coordinator(server: Administered) -> Coordinator:
    first = server.first_version
    engines = {name: _members(name, first) for name in server.engines}
    coordinator = Coordinator(server.source, StoredPlan(first), engines, _members(server.front_ends, first))
    await coordinator.start()
    return coordinator


async def spec_of(version: Version, first: DeploymentSpec) -> DeploymentSpec:
    if version.catalog is None:
        return first
    return await asyncio.to_thread(first.revised, version.catalog, version.id)


def _members(deployment: str, first_version: str) -> Directory:
    return Directory(f"admin/{deployment}", first_version)

"""The deployment that answers HTTP: it parses, admits, templates and tokenizes.

Where a replica is one process, it is the engine too.
"""

import gc
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from rewardserve.serve.api.sockets import NodePort, SharedSocket
from rewardserve.serve.config.scaling import ReplicaShape
from rewardserve.serve.config.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, ServiceSettings
from rewardserve.serve.deployments.autoscaling import autoscaling_stats
from rewardserve.serve.deployments.collector import COLLECTOR, CollectorClient
from rewardserve.serve.deployments.directory import Directory
from rewardserve.serve.deployments.fingerprint_pin import confirm_policy
from rewardserve.serve.deployments.process import ProcessSetup, set_up_process
from rewardserve.serve.deployments.ray_compat import get_node_ip_address, get_replica_context
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.deployments.startup_errors import recording_start_errors
from rewardserve.serve.deployments.versions import start_role
from rewardserve.serve.errors import StartError
from rewardserve.serve.rpc import Unreachable
from rewardserve.serve.service.admission import Admission

Handle = DeploymentHandle[Any]


@dataclass(frozen=True)
class Listening:
    """The socket on which front ends take connections themselves, rather than through Serve's proxy."""

    source: SharedSocket | NodePort
    drain_seconds: float
    route_prefix: str = "/"


class FrontEnd:
    """A process that runs the HTTP application, on a socket of its own or behind Serve's proxy."""

    async def __init__(  # type: ignore[misc]
        self,
        spec: DeploymentSpec,
        settings: ProcessSetup,
        shape: ReplicaShape,
        listening: Listening | None,
        collector: Handle,
        engines: Mapping[str, Handle],
    ) -> None:
        """The handles only make Serve deploy the collector and the engines. Calls reach them by `rpc`."""
        with recording_start_errors():
            keyed = _with_key(settings)
            set_up_process(settings, 0 if shape.has_engine else spec.gpus)
            from rewardserve.serve.api.app import create_app
            from rewardserve.serve.api.listener import Listener

            collector_client = CollectorClient(Directory(COLLECTOR))
            await self._start_service(spec, keyed, shape, engines, collector_client)
            self._app = create_app(self._service, collector_client)
            if not self._follower:  # Frozen models could not be freed by a reload.
                gc.freeze()
            if listening:
                listener = Listener(self._app, listening.route_prefix)
                await listener.start(listening.source.open(get_node_ip_address(), _port_owner()))
                self._listener, self._drain_seconds = listener, listening.drain_seconds
        self._service.reporter.start()

    async def _start_service(
        self,
        spec: DeploymentSpec,
        settings: ServiceSettings,
        shape: ReplicaShape,
        engines: Iterable[str],
        collector: CollectorClient,
    ) -> None:
        from rewardserve.models.runtime.tokenizer_threads import tokenize_on_one_thread
        from rewardserve.serve.deployments.front_end_role import FrontEndRole
        from rewardserve.serve.service.service import Service

        if shape.sends_token_ids:
            tokenize_on_one_thread()
        admission = Admission(settings, shape.processes)
        self._service = Service((), None, settings, collector, shape=shape, admission=admission)
        role = FrontEndRole(self._service, spec, shape, engines)
        self._follower = await start_role(role, spec, has_admin=settings.admin_key is not None)
        if policy := self._service.policy:
            confirm_policy(settings, policy.fingerprint)

    async def check_health(self) -> None:
        """Raises if a model is stuck or has lost its device, whereupon Serve replaces this process."""
        self._service.require_process_healthy()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        queue = self._service.admission
        return autoscaling_stats(queue.queued_tokens, queue.seconds_since_overload)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def __del__(self) -> None:
        if follower := getattr(self, "_follower", None):
            await follower.leave()
        if hasattr(self, "_listener"):
            await self._listener.close(self._drain_seconds)
        if hasattr(self, "_app"):
            with suppress(Unreachable):
                await self._service.monitor.flush()
            await self._service.reporter.leave()
        if hasattr(self, "_service"):
            self._service.close()


def _port_owner() -> str:
    """Names this application among all on the machine, whose clusters may each have one of the same name."""
    return f"{get_replica_context().app_name} of the cluster at {ray.get_runtime_context().gcs_address}"


def _with_key(settings: ProcessSetup) -> ServiceSettings:
    key = settings.service.api_key or _from_node(API_KEY_VARIABLE, is_needed=settings.needs_key)
    if settings.source is None:
        return settings.service.with_key(key)
    return settings.service.with_key(
        key, settings.service.admin_key or _from_node(ADMIN_KEY_VARIABLE, is_needed=True)
    )


def _from_node(variable: str, *, is_needed: bool) -> str | None:
    if is_needed and variable not in os.environ:
        raise StartError(f"{variable} was set where the application was built, but not on this node")
    return os.environ.get(variable)

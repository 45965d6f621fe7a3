"""The one process that holds what all replicas share: monitored runs, metrics and the admin calls.

It never imports torch, and no score waits for it.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from rewardserve.serve.admin.coordinator import Coordinator
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.deployments import ray_compat
from rewardserve.serve.deployments.directory import Directory
from rewardserve.serve.deployments.startup_errors import recording_start_errors
from rewardserve.serve.deployments.versions import Administered, start_coordinator
from rewardserve.serve.monitor.registry import RunRegistry
from rewardserve.serve.rpc import Channel, RpcClient, RpcServer, Unreachable
from rewardserve.serve.telemetry.aggregator import MetricsAggregator
from rewardserve.serve.telemetry.logs import adopt_serve_log

R = TypeVar("R")
P = ParamSpec("P")

COLLECTOR = "collector"
RESPONSE_SECONDS = 30


class Collector:
    """The deployment that runs the run registry, the metrics aggregator and the coordinator for replicas."""

    async def __init__(  # type: ignore[misc]
        self, settings: ServiceSettings, drain_seconds: float, administered: Administered | None = None
    ) -> None:
        adopt_serve_log(settings)
        self._drain_seconds = drain_seconds
        self._thread = ThreadPoolExecutor(1)  # One call at a time, and none that holds up a health check.
        self._metrics = MetricsAggregator()
        with recording_start_errors():
            self._runs = await self._run(RunRegistry, settings)
        self._coordinator = administered and await start_coordinator(administered)
        self._server, directory = RpcServer(self._dispatch), Directory(COLLECTOR)
        directory.clear()
        directory.add(await self._server.start(ray_compat.get_node_ip_address()))

    async def _dispatch(self, client: Channel, request: Any) -> object:
        name, args, kwargs = request
        class_name, _, method = name.partition(".")
        if class_name == Coordinator.__name__:  # It works on the loop, and never blocks.
            return getattr(self._coordinator, method)(*args, **kwargs)
        target = {RunRegistry.__name__: self._runs, MetricsAggregator.__name__: self._metrics}[class_name]
        return await self._run(getattr(target, method), *args, **kwargs)

    async def _run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))

    async def __del__(self) -> None:
        """Waits for the replicas' final metrics, and saves the runs."""
        if not hasattr(self, "_server"):
            return
        deadline = time.monotonic() + self._drain_seconds
        while await self._run(self._metrics.present) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._server.close()
        await self._run(self._runs.close)
        await asyncio.to_thread(_forget_application_if_deleted)


class CollectorClient:
    """A replica's link to all of the collector's `Shared` objects. It reconnects after a restart."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._client: RpcClient | None = None
        self._connecting = asyncio.Lock()

    async def call(self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        client, request = await self._connect(), (method.__qualname__, args, kwargs)
        try:
            return cast(R, await asyncio.wait_for(client.call(request), RESPONSE_SECONDS))
        except asyncio.TimeoutError:
            client.close()
            raise Unreachable("the collector does not respond") from None

    async def _connect(self) -> RpcClient:
        async with self._connecting:
            if self._client is None or self._client.closed.is_set():
                if not (addresses := await asyncio.to_thread(self._directory.addresses)):
                    raise Unreachable("the collector has not started")
                self._client = await RpcClient.connect(*addresses.values())
            return self._client


def _forget_application_if_deleted() -> None:
    """Deletes the application's records, so that whoever deploys it again starts afresh."""
    status = ray_compat.status().applications.get(ray_compat.get_replica_context().app_name)
    if status is None or status.status == "DELETING":
        ray_compat.ClusterStore().delete()

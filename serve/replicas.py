"""The processes that hold models.

The replica that answers HTTP also holds them, so there is one hop. Only a model with its own
`placement` is a second hop away.
"""

import asyncio
import gc
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from rewardserve.serve.agreement import Agreement, confirm_policy
from rewardserve.serve.allocator import keep_freed_memory
from rewardserve.serve.autoscaling import autoscaling_stats
from rewardserve.serve.collector import Link
from rewardserve.serve.errors import HTTPError, StartError
from rewardserve.serve.failures import fencing
from rewardserve.serve.health import require_healthy
from rewardserve.serve.ledger import Ledger
from rewardserve.serve.logs import adopt_serve_log
from rewardserve.serve.monitor.book import RunBook
from rewardserve.serve.plan import Plan
from rewardserve.serve.reporter import Reporter
from rewardserve.serve.settings import API_KEY_VARIABLE, ServiceSettings
from rewardserve.serve.shared import Unreachable

Handle = DeploymentHandle[Any]


@dataclass(frozen=True)
class ReplicaSettings:
    threads: int
    """Left to itself, Ray would give the model one core."""
    service: ServiceSettings = field(default_factory=ServiceSettings)
    home: str | None = None
    """Where the caches are, if Ray's own processes have another home."""
    host_share: float | None = None
    """Its part of the node's memory. By default, its part of the node's CPUs."""
    needs_key: bool = False
    """Whether to refuse to start unless the node's environment has the API key."""

    def keyless(self) -> "ReplicaSettings":
        return replace(self, service=replace(self.service, api_key=None))


class Replica:
    async def __init__(  # type: ignore[misc]
        self, plan: Plan, settings: ReplicaSettings, collector: Handle, placed: dict[str, Handle]
    ) -> None:
        with fencing():
            keyed = _with_key(settings)
            _set_up_process(settings, plan.gpus)
            from rewardserve.serve.app import create_app
            from rewardserve.serve.door import Door
            from rewardserve.serve.service import Service

            agreement = await asyncio.to_thread(Agreement, plan)
            models = await agreement.plan.load({name: _sender(name, each) for name, each in placed.items()})
            link = Link(collector)
            self._service = Service(models, plan.default, keyed, link.to(RunBook), link.to(Ledger))
            await self._service.start()
            agreement.confirm({model.name: model.fingerprint for model in models})
            if policy := self._service.policy:
                confirm_policy(keyed.trainers, policy.fingerprint)
        self._door = Door()
        self._app = create_app(self._service)
        self._app.add_middleware(self._door.around)
        self._service.reporter.start()

    def check_health(self) -> None:
        """Serve replaces a replica whose health check raises."""
        self._service.require_healthy()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        service = self._service
        return autoscaling_stats(service.queued_tokens, time.monotonic() - service.metrics.last_overload)

    async def finish(self) -> None:
        await self._door.close()

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def __del__(self) -> None:
        if hasattr(self, "_app"):
            with suppress(Unreachable):
                await self._service.monitor.flush()
            await self._service.reporter.leave()
        if hasattr(self, "_service"):
            self._service.close()


class PlacedReplica:
    """Holds one model that has its own placement. Only `Replica` calls it."""

    async def __init__(  # type: ignore[misc]
        self, plan: Plan, settings: ReplicaSettings, collector: Handle, name: str
    ) -> None:
        with fencing():
            _set_up_process(settings, plan.placed[name].gpus or 0)
            from rewardserve.models.checkpoints.digests import digest_of
            from rewardserve.serve.metrics import Metrics

            agreement = await asyncio.to_thread(Agreement, plan, name)
            self._kind = await agreement.plan.load_placed(name)
            agreement.confirm({name: digest_of(self._kind.identity())[:16]})
        self._health = settings.service.health
        metrics = Metrics()
        metrics.watch_backbones(name, self._kind.backbones)
        self._reporter = Reporter(metrics.read, Link(collector).to(Ledger), answers_http=False)
        self._reporter.start()

    def check_health(self) -> None:
        require_healthy([self._kind.resources], self._health)

    async def answer(self, question: bytes) -> bytes:
        from rewardserve.models.remote import answer

        return await answer(self._kind, question)

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):
            await self._reporter.leave()
        if hasattr(self, "_kind"):
            self._kind.close()


def _with_key(settings: ReplicaSettings) -> ServiceSettings:
    key = settings.service.api_key or os.environ.get(API_KEY_VARIABLE)
    if key is None and settings.needs_key:
        raise StartError(f"{API_KEY_VARIABLE} was set where the application was built, but not on this node")
    return replace(settings.service, api_key=key)


def _set_up_process(settings: ReplicaSettings, gpus: float) -> None:
    # OpenMP and the model hub's client read the environment when they are imported.
    os.environ["OMP_NUM_THREADS"] = str(settings.threads)
    if settings.home:
        os.environ["HOME"] = settings.home
    keep_freed_memory()
    gc.disable()  # The imports make a great many objects and next to no garbage.
    import torch

    import rewardserve.models.loading  # noqa: F401
    from rewardserve.models.engine.hardware import share_memory

    gc.freeze()
    gc.enable()
    torch.set_num_threads(settings.threads)
    share_memory(host=settings.host_share or _share_of_cpus(), card=min(gpus, 1) or 1)
    adopt_serve_log(settings.service.logs)


def _share_of_cpus() -> float:
    context = ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    return float(context.get_assigned_resources()["CPU"] / node["Resources"]["CPU"])


def _sender(name: str, handle: Handle) -> Callable[[bytes], Awaitable[bytes]]:
    # By value a call goes over gRPC, where Serve caps a message at 4 MB.
    method = handle.options(method_name="answer", _by_reference=True)

    async def send(question: bytes) -> bytes:
        response: Any = method.remote(question)
        try:
            return bytes(await response)
        except asyncio.CancelledError:
            response.cancel()
            raise
        except (RayActorError, DeploymentUnavailableError) as error:
            message = f"the replica that holds {name} has gone; try again"
            raise HTTPError(503, "model_unavailable", message, headers={"retry-after": "1"}) from error

    return send

"""The Ray Serve deployments.

The replica that answers HTTP also holds the models, so there is one hop. Only a model with its own
`placement` is a second hop away.
"""

import asyncio
import gc
import logging
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import LoggingConfig

from rewardserve.models.errors import RewardError
from rewardserve.serve.allocator import keep_freed_memory
from rewardserve.serve.errors import HTTPError, StartError
from rewardserve.serve.plan import Plan
from rewardserve.serve.settings import ServiceSettings

NAME = "rewardserve"
MAX_ONGOING_REQUESTS = 100_000
"""Ray's limit must never be the one that binds: it would starve batches and hold up probes."""
DRAIN_SECONDS = 30
LOGGING = LoggingConfig(log_level="WARNING", enable_access_log=False)

# Serve reports a failed constructor only as the text of a traceback, so the message is fenced within it.
_FENCE = "\x02"


@dataclass(frozen=True)
class ReplicaSettings:
    threads: int
    """Left to itself, Ray would give the model one core."""
    home: str
    """Where the caches are. Ray's own processes have another home."""
    service: ServiceSettings = field(default_factory=ServiceSettings)


class Replica:
    async def __init__(  # type: ignore[misc]
        self, plan: Plan, settings: ReplicaSettings, placed: dict[str, DeploymentHandle[Any]]
    ) -> None:
        with _starting(settings):
            from rewardserve.serve.app import create_app
            from rewardserve.serve.service import Service

            senders = {name: _sender(name, handle) for name, handle in placed.items()}
            self._service = Service(await plan.load(senders), plan.default, settings.service)
            await self._service.start()
        self._app = create_app(self._service)

    def check_health(self) -> None:
        _require_working(backbone for model in self._service.models.values() for backbone in model.backbones)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._service.close()


class PlacedReplica:
    """Holds one model that has its own placement. Only `Replica` calls it."""

    async def __init__(self, plan: Plan, settings: ReplicaSettings, name: str) -> None:  # type: ignore[misc]
        with _starting(settings):
            self._kind = await plan.load_placed(name)

    def check_health(self) -> None:
        _require_working(self._kind.backbones)

    async def answer(self, question: bytes) -> bytes:
        from rewardserve.models.remote import answer

        return await answer(self._kind, question)

    def __del__(self) -> None:
        if hasattr(self, "_kind"):
            self._kind.close()


def application(plan: Plan, replicas: int, settings: ReplicaSettings) -> serve.Application:
    placed = {
        name: _deployment(PlacedReplica, _deployment_name(index, name), where.replicas, where.gpus or 0).bind(
            plan, replace(settings, service=replace(settings.service, api_key=None)), name
        )
        for index, (name, where) in enumerate(plan.placed.items())
    }
    ingress = _deployment(serve.ingress()(Replica), NAME, replicas, plan.gpus)
    app: serve.Application = ingress.bind(plan, settings, placed)
    return app


def _deployment(replica: Any, name: str, replicas: int, gpus: float) -> Any:
    return serve.deployment(
        name=name,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 1, "num_gpus": gpus},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=LOGGING,
    )(replica)


def _deployment_name(index: int, model: str) -> str:
    """It becomes part of a log file's name, and a model's name may be a path."""
    return f"model{index}-{re.sub('[^A-Za-z0-9_.-]', '_', model)[-60:]}"


@contextmanager
def _starting(settings: ReplicaSettings) -> Iterator[None]:
    # OpenMP and the model hub's client read the environment when they are imported.
    os.environ.update(HOME=settings.home, OMP_NUM_THREADS=str(settings.threads))
    keep_freed_memory()
    gc.disable()  # The imports make a great many objects and next to no garbage.
    import torch

    import rewardserve.models.loading  # noqa: F401

    gc.freeze()
    gc.enable()
    torch.set_num_threads(settings.threads)
    logging.getLogger("rewardserve").handlers = logging.getLogger("ray.serve").handlers
    try:
        yield
    except RewardError as error:
        raise StartError(f"{_FENCE}{error}{_FENCE}") from None


def _require_working(backbones: Iterable[Any]) -> None:
    """Serve replaces a replica whose health check raises."""
    if any(backbone.broken for backbone in backbones):
        raise RuntimeError("a model's device has failed")


def _sender(name: str, handle: DeploymentHandle[Any]) -> Callable[[bytes], Awaitable[bytes]]:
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


def start_proxy(host: str, port: int) -> None:
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=LOGGING)
    except Exception as error:
        raise StartError(f"Ray Serve did not start on {host}:{port}: {_reason(str(error))}") from error


def deploy(app: serve.Application) -> None:
    """Returns once every replica is ready."""
    try:
        serve.run(app, name=NAME)
    except RuntimeError as error:
        deployments = serve.status().applications[NAME].deployments.values()
        failed = [each.message for each in deployments if each.status == "DEPLOY_FAILED"]
        report = "\n".join(failed) or str(error)
        if fenced := re.search(f"{_FENCE}(.*?){_FENCE}", report, re.DOTALL):
            raise StartError(fenced[1]) from error
        raise StartError(f"a replica died while loading: {_reason(report)}") from error


def withdraw() -> None:
    """Returns once the replicas have finished what they accepted."""
    with suppress(Exception):  # The cluster may be going down too.
        serve.delete(NAME)


def _reason(report: str) -> str:
    """Ray's messages hold a remote traceback, which ends with the cause."""
    return report.strip().rpartition("\n")[2]

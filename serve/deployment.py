"""The Ray Serve deployment. The replica that answers HTTP also holds the models: there is one hop."""

import asyncio
import gc
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray import serve
from ray.serve.schema import LoggingConfig

from rewardserve.models.errors import RewardError
from rewardserve.serve.errors import StartError
from rewardserve.serve.plan import Plan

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
    api_key: str | None = field(default=None, repr=False)


class Replica:
    async def __init__(self, plan: Plan, settings: ReplicaSettings) -> None:  # type: ignore[misc]
        # OpenMP and the model hub's client read the environment when they are imported.
        os.environ.update(HOME=settings.home, OMP_NUM_THREADS=str(settings.threads))
        gc.disable()  # The imports make a great many objects and next to no garbage.
        import torch

        import rewardserve.models.loading  # noqa: F401
        from rewardserve.serve.app import create_app
        from rewardserve.serve.service import Service

        gc.freeze()
        gc.enable()
        torch.set_num_threads(settings.threads)
        logging.getLogger("rewardserve").handlers = logging.getLogger("ray.serve").handlers
        try:
            self._service = Service(await asyncio.to_thread(plan.load), plan.default)
            await self._service.start()
        except RewardError as error:
            raise StartError(f"{_FENCE}{error}{_FENCE}") from None
        self._app = create_app(self._service, settings.api_key)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._service.close()


def application(plan: Plan, replicas: int, settings: ReplicaSettings) -> serve.Application:
    deployment = serve.deployment(
        name=NAME,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 1, "num_gpus": plan.gpus},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=LOGGING,
    )(serve.ingress()(Replica))
    return deployment.bind(plan, settings)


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
        report = serve.status().applications[NAME].deployments[NAME].message or str(error)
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

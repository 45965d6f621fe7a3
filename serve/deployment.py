"""The Ray Serve application: the replicas, the placed models and the collector."""

import re
from typing import Any, cast

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import LoggingConfig

from rewardserve.models.catalog import Catalog
from rewardserve.serve.autoscaling import replica_options
from rewardserve.serve.collector import Collector
from rewardserve.serve.logs import LogSettings
from rewardserve.serve.plan import Plan
from rewardserve.serve.replicas import PlacedReplica, Replica, ReplicaSettings
from rewardserve.serve.routing import AnyNode
from rewardserve.serve.scaling import Scaling
from rewardserve.serve.settings import ServiceSettings

NAME = "rewardserve"
HEAD = "node:__internal_head__"
MAX_ONGOING_REQUESTS = 100_000
"""Ray's limit must never be the one that binds: it would starve batches and hold up probes."""
CLOSING_SECONDS = 10
"""For the collector to save its state, once the replicas have gone."""


def application(
    plan: Plan, scaling: Scaling, settings: ReplicaSettings, cpus: float = 1
) -> serve.Application:
    """`cpus` is what Ray reserves for each replica."""
    keyless = settings.keyless()
    common: dict[str, Any] = {
        "max_ongoing_requests": MAX_ONGOING_REQUESTS,
        # It bounds only the first start. Once a replica has run, Serve never gives up on the others.
        "max_constructor_retry_count": 1 if plan.settled else 3,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": scaling.drain_seconds,
        "logging_config": logging_config(settings.service.logs),
    }

    def deployment(replica: Any, name: str, resources: dict[str, Any], **options: Any) -> Any:
        return serve.deployment(name=name, ray_actor_options=resources, **(common | options))(replica)

    collector = deployment(
        Collector,
        "collector",
        {"num_cpus": 0, "resources": {HEAD: 0.001}},
        max_replicas_per_node=1,  # A new one must wait until the old has closed its files.
        graceful_shutdown_timeout_s=scaling.drain_seconds + CLOSING_SECONDS,
    ).bind(keyless.service, scaling.drain_seconds)
    placed = {
        name: deployment(
            PlacedReplica,
            _deployment_name(index, name),
            {"num_cpus": cpus, "num_gpus": where.gpus or 0},
            num_replicas=where.replicas,
        ).bind(plan, keyless, collector, name)
        for index, (name, where) in enumerate(plan.placed.items())
    }
    resources = {"num_cpus": cpus, "num_gpus": plan.gpus}
    ingress = deployment(
        serve.ingress()(Replica),
        NAME,
        resources,
        request_router_config=RequestRouterConfig(request_router_class=cast(Any, AnyNode)),
        **replica_options(scaling.replicas),
    )
    app: serve.Application = ingress.bind(plan, settings, collector, placed)
    return app


def application_for_any_node(
    catalog: Catalog, scaling: Scaling, service: ServiceSettings, *, needs_key: bool = False
) -> serve.Application:
    """For a cluster whose replicas may have other hardware and other files than this process."""
    plan = Plan.outline(catalog, scaling.gpus, _cluster_has_cards())
    cpus = scaling.cpus or 1
    return application(plan, scaling, ReplicaSettings(max(1, int(cpus)), service, needs_key=needs_key), cpus)


def logging_config(settings: LogSettings) -> LoggingConfig:
    return LoggingConfig(encoding=settings.log_format.upper(), log_level="WARNING", enable_access_log=False)


def _cluster_has_cards() -> bool:
    if ray.is_initialized():
        return bool(ray.cluster_resources().get("GPU"))
    import torch  # `serve run` builds before it starts or joins a cluster.

    return torch.cuda.device_count() > 0


def _deployment_name(index: int, model: str) -> str:
    """It becomes part of a log file's name, and a model's name may be a path."""
    return f"model{index}-{re.sub('[^A-Za-z0-9_.-]', '_', model)[-60:]}"

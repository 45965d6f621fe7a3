"""The Ray Serve application: the front ends, the engines and the collector."""

import math
import re
from dataclasses import replace
from typing import Any, cast

import ray
from ray import serve

from rewardserve.models.catalog import Catalog
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.api.sockets import NodePort
from rewardserve.serve.config.scaling import ReplicaShape, Scaling
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.deployments.autoscaling import replica_options
from rewardserve.serve.deployments.collector import COLLECTOR, Collector
from rewardserve.serve.deployments.engine import ENGINE, Engine
from rewardserve.serve.deployments.front_end import FrontEnd, Listening
from rewardserve.serve.deployments.process import ProcessSetup
from rewardserve.serve.deployments.ray_compat import (
    HEAD_RESOURCE,
    LoggingConfig,
    RequestRouterConfig,
    cluster_resources,
)
from rewardserve.serve.deployments.router import AnyNode
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.deployments.versions import Administered

NAME = "rewardserve"
"""The name of the application, and of its deployment that answers HTTP."""
MAX_ONGOING_REQUESTS = 100_000
"""Ray's limit must never be the one that binds: it would starve batches and hold up probes."""
CLOSING_SECONDS = 10
"""The collector has this long to save its state, once the replicas have gone."""
_REFUSING_SECONDS = 3
"""Front ends have this long to refuse the requests that they could not finish in time."""
_HEALTH_CHECK_SECONDS = 2
_FRONT_END_CPUS = 0.0001
"""The least that Ray can reserve. It keeps front ends off a head with no CPUs."""


def application(
    spec: DeploymentSpec,
    scaling: Scaling,
    settings: ProcessSetup,
    listening: Listening | None = None,
    cpus: float = 1,
) -> serve.Application:
    """Binds the deployments. `cpus` is what Ray reserves for each replica, its front ends included."""
    shape = ReplicaShape.of(scaling.front_ends or 0, spec.holds_weights)
    keyless = settings.keyless()
    common: dict[str, Any] = {
        "max_ongoing_requests": MAX_ONGOING_REQUESTS,
        # It bounds only the first start. Once a replica has run, Serve never gives up on the others.
        "max_constructor_retry_count": 1 if spec.resolved else 3,
        "health_check_period_s": _HEALTH_CHECK_SECONDS,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": scaling.drain_seconds + (_REFUSING_SECONDS if listening else 0),
        "logging_config": logging_config(settings.service),
    }

    def deployment(replica: Any, name: str, resources: dict[str, Any], **options: Any) -> Any:
        return serve.deployment(name=name, ray_actor_options=resources, **(common | options))(replica)

    front_ends = shape.processes * scaling.replicas.max
    # Wherever the front ends run, they must leave CPUs for the engines on a node that is sized for those.
    engine_cpus = round(cpus - _FRONT_END_CPUS * front_ends, 4) if shape.has_engine else cpus

    def engine(name: str, gpus: float, placed: str | None, **options: Any) -> Any:
        resources = {"num_cpus": engine_cpus, "num_gpus": gpus}
        return deployment(Engine, name, resources, **options).bind(spec, keyless, placed)

    engines = {}
    for index, (model, placement) in enumerate(spec.placed.items()):
        name = _deployment_name(index, model)
        engines[name] = engine(name, placement.gpus or 0, model, num_replicas=placement.replicas)
    resources = {"num_cpus": math.floor(10_000 * cpus / shape.processes) / 10_000, "num_gpus": spec.gpus}
    if shape.has_engine:
        engines[ENGINE] = engine(ENGINE, spec.gpus, None, **replica_options(scaling.replicas))
        resources = {"num_cpus": _FRONT_END_CPUS, "num_gpus": 0}
    administered = settings.source and Administered(settings.source, spec.version, list(engines), NAME)
    collector = deployment(
        Collector,
        COLLECTOR,
        {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}},
        max_replicas_per_node=1,  # A new one must wait until the old has closed its files.
        graceful_shutdown_timeout_s=scaling.drain_seconds + CLOSING_SECONDS,
    ).bind(keyless.service, scaling.drain_seconds, administered)

    if shape.sends_token_ids:
        settings = replace(settings, threads=1, host_share=1 / (scaling.front_ends_per_node or front_ends))
    spread = {"max_replicas_per_node": scaling.front_ends_per_node} if scaling.front_ends_per_node else {}
    ingress = deployment(
        serve.ingress()(FrontEnd),
        NAME,
        resources,
        request_router_config=RequestRouterConfig(request_router_class=cast(Any, AnyNode)),
        **replica_options(scaling.replicas, shape.processes),
        **spread,
    )
    app: serve.Application = ingress.bind(spec, settings, shape, listening, collector, engines)
    return app


def application_for_any_node(
    catalog: Catalog,
    scaling: Scaling,
    service: ServiceSettings,
    *,
    needs_key: bool = False,
    source: SettingsSource | None = None,
) -> serve.Application:
    """Builds the application for nodes that may have other hardware and other files than this process."""
    spec = DeploymentSpec.outline(catalog, scaling.gpus, _cluster_has_gpus())
    cpus = scaling.cpus or 1
    settings = ProcessSetup(max(1, int(cpus)), service, needs_key=needs_key, source=source)
    listening = (
        Listening(NodePort(scaling.direct_port), scaling.drain_seconds) if scaling.direct_port else None
    )
    return application(spec, scaling, settings, listening, cpus)


def logging_config(settings: ServiceSettings) -> LoggingConfig:
    return LoggingConfig(encoding=settings.log_format.upper(), log_level="WARNING", enable_access_log=False)


def _cluster_has_gpus() -> bool:
    if ray.is_initialized():
        return bool(cluster_resources().get("GPU"))
    import torch  # `serve run` builds before it starts or joins a cluster.

    return torch.cuda.device_count() > 0


def _deployment_name(index: int, model: str) -> str:
    """Names a placed model's deployment. It becomes part of a file name, and a model's name may be a path."""
    return f"model{index}-{re.sub('[^A-Za-z0-9_.-]', '_', model)[-60:]}"

"""Prepares a process of Ray Serve to hold models or their tokenizers."""

import gc
import os
from dataclasses import dataclass, field, replace

import ray

from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.deployments.allocator import collect_garbage_rarely, keep_freed_memory
from rewardserve.serve.deployments.ray_compat import nodes
from rewardserve.serve.telemetry.logs import adopt_serve_log


@dataclass(frozen=True)
class ProcessSetup:
    """The settings that one front end or engine process starts with."""

    threads: int
    """The number of torch's threads. Left to itself, Ray would give the model one core."""
    service: ServiceSettings = field(default_factory=ServiceSettings)
    home: str | None = None
    """The folder that holds the caches, if Ray's own processes have another home."""
    host_share: float | None = None
    """The process's part of the node's memory. By default, its part of the node's CPUs."""
    needs_key: bool = False
    """If true, the process refuses to start unless the node's environment has the API key."""
    source: SettingsSource | None = None
    """Where a reload reads the settings. Only a server with an admin key has one."""

    def keyless(self) -> "ProcessSetup":
        return replace(self, service=self.service.with_key(None))


def set_up_process(settings: ProcessSetup, gpus: float) -> None:
    """Sets the threads, the memory shares and the log. Call it before anything imports torch."""
    # OpenMP and the model hub's client read the environment when they are imported.
    os.environ["OMP_NUM_THREADS"] = str(settings.threads)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Our own threads divide the work already.
    if settings.home:
        os.environ["HOME"] = settings.home
    keep_freed_memory()
    gc.disable()  # The imports make a great many objects and next to no garbage.
    import torch

    import rewardserve.models.loading  # noqa: F401
    from rewardserve.models.engine.hardware import share_memory

    gc.freeze()
    collect_garbage_rarely()
    gc.enable()
    torch.set_num_threads(settings.threads)
    share_memory(settings.host_share or _share_of_cpus(), min(gpus, 1) or 1)
    adopt_serve_log(settings.service)


def _share_of_cpus() -> float:
    context = ray.get_runtime_context()
    (node,) = (each for each in nodes() if each["NodeID"] == context.get_node_id())
    return float(context.get_assigned_resources()["CPU"] / node["Resources"]["CPU"])

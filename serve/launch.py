"""Runs a server on this machine, from the first check to the last process."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from rewardserve.serve.cluster import Cluster, local_cluster, usable_cores
from rewardserve.serve.errors import StartError
from rewardserve.serve.plan import Plan
from rewardserve.serve.planner import planning
from rewardserve.serve.ports import Address, claimed_port
from rewardserve.serve.settings import ServerSettings

SERVE_ACTORS = 2
"""The controller and the proxy."""


def run_server(settings: ServerSettings, on_ready: Callable[[str, Path], None]) -> None:
    """Serves until SIGINT or SIGTERM. `on_ready` gets the server's URL and the folder of Ray's logs."""
    placed_replicas = sum(placement.replicas for placement in settings.catalog.placements())
    _on_stop_signals(_interrupt)
    with (
        suppress(KeyboardInterrupt),
        claimed_port(settings.host, settings.port) as address,
        planning(settings.catalog) as planned,
        local_cluster(SERVE_ACTORS + settings.replicas + placed_replicas) as cluster,
    ):
        _on_stop_signals(_interrupt)  # Ray has put in its own handler.
        _deploy(settings, address, planned, cluster)
        if settings.service.api_key is None and not address.is_loopback:
            print(f"Warning: anyone who can reach {address.host} can score. Set --api-key.", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            on_ready(address.url, cluster.logs)
            _watch(cluster)
        _drain(cluster)


def _deploy(
    settings: ServerSettings, address: Address, planned: Callable[[], Plan], cluster: Cluster
) -> None:
    # This imports Ray, which has to wait until the cluster's settings are in the environment.
    from rewardserve.serve.deployment import ReplicaSettings, application, deploy, start_proxy

    logging.getLogger("ray.serve").disabled = True
    start_proxy(address.host, address.port)
    plan = planned()
    if (needed := plan.cards_needed(settings.replicas)) > cluster.gpus:
        raise StartError(f"the replicas need {needed} GPU(s), but Ray finds {cluster.gpus}")
    threads = _threads_for_each(plan.computing_processes(settings.replicas))
    replica = ReplicaSettings(threads, str(Path.home()), settings.service)
    deploy(application(plan, settings.replicas, replica))


def _threads_for_each(replicas: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(chosen) if chosen.isdigit() else usable_cores() // replicas)


def _watch(cluster: Cluster) -> None:
    while cluster.is_alive():
        time.sleep(0.5)
    raise StartError(f"Ray has stopped unexpectedly; its logs are in {cluster.logs}")


def _drain(cluster: Cluster) -> None:
    """Lets accepted requests finish. A second signal cuts this short."""
    from rewardserve.serve.deployment import DRAIN_SECONDS, withdraw

    _on_stop_signals(_interrupt)
    # Serve would wait for a long time on a cluster that got the same signal and is gone.
    shutdown = threading.Thread(target=withdraw, daemon=True)
    shutdown.start()
    deadline = time.monotonic() + DRAIN_SECONDS
    while shutdown.is_alive() and cluster.is_alive() and time.monotonic() < deadline:
        shutdown.join(0.1)
    _on_stop_signals(signal.SIG_IGN)


def _interrupt(number: int, frame: FrameType | None) -> None:
    _on_stop_signals(signal.SIG_IGN)  # The clean-up that follows must run to its end.
    raise KeyboardInterrupt


def _on_stop_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)

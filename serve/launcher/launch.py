"""Runs a server from this machine, from the first check to the last process."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from rewardserve.models.core.cores import usable_cores
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.api.sockets import shared_socket
from rewardserve.serve.config.settings import LaunchSettings, ServiceSettings
from rewardserve.serve.errors import StartError
from rewardserve.serve.launcher.local_cluster import Cluster, local_cluster
from rewardserve.serve.launcher.ports import Address, bound_port
from rewardserve.serve.launcher.preflight import resolving

OTHER_ACTORS = 2
"""The actors that hold no model: Serve's controller and the collector."""


def run_server(
    settings: LaunchSettings, on_ready: Callable[[str, Path], None], source: SettingsSource | None = None
) -> None:
    """Serves until SIGINT or SIGTERM. `on_ready` gets the server's URL and the folder of Ray's logs.

    A server with an admin key needs the `source` of its settings.
    """
    _on_stop_signals(_interrupt)
    serving = _on_own_cluster if settings.ray_address is None else _on_joined_cluster
    with (
        suppress(KeyboardInterrupt),
        serving(settings, source) as (url, cluster),
        suppress(KeyboardInterrupt),
    ):
        on_ready(url + settings.route_prefix.rstrip("/"), cluster.logs)
        while cluster.is_alive():
            time.sleep(0.5)
        raise StartError(f"Ray has stopped unexpectedly; its logs are in {cluster.logs}")


@contextmanager
def _on_own_cluster(settings: LaunchSettings, source: SettingsSource | None) -> Iterator[tuple[str, Cluster]]:
    scaling = settings.scaling
    most = scaling.replicas.max
    placed_replicas = sum(placement.replicas for placement in settings.catalog.placements())
    with (
        bound_port(settings.host, settings.port) as port,
        shared_socket(port) as shared,
        resolving(settings.catalog) as resolved_spec,
        local_cluster(OTHER_ACTORS + most * (1 + (scaling.front_ends or 0)) + placed_replicas) as cluster,
    ):
        # These import Ray, which has to wait until the cluster's settings are in the environment.
        from rewardserve.serve.deployments.application import NAME, application
        from rewardserve.serve.deployments.front_end import Listening
        from rewardserve.serve.deployments.process import ProcessSetup
        from rewardserve.serve.deployments.ray_compat import cluster_resources
        from rewardserve.serve.launcher.deploy import deploy, start_serve
        from rewardserve.serve.launcher.watch import reporting_losses

        _take_over_from_ray()
        start_serve(settings)
        spec, address = resolved_spec(), Address.of(port)
        if (needed := spec.gpus_needed(most)) > (found := cluster_resources().get("GPU", 0)):
            raise StartError(f"the replicas need {needed} GPU(s), but Ray finds {found:g}")
        if scaling.front_ends is None:
            scaling = scaling.model_copy(update={"front_ends": spec.default_front_ends(most, usable_cores())})
        engines = spec.model_processes(most)
        threads = max(1, int(scaling.cpus or _chosen_threads() or usable_cores() // engines))
        process = ProcessSetup(
            threads, _guarded(settings, address), str(Path.home()), 1 / engines, source=source
        )
        listening = Listening(shared, scaling.drain_seconds, settings.route_prefix)
        deploy(application(spec, scaling, process, listening), NAME, settings)
        _warn_if_open(settings, address)
        with reporting_losses(NAME, bool(scaling.front_ends)):
            yield address.url, cluster
        port.close()  # New callers are refused as soon as the front ends have closed theirs.
        _drain(NAME, settings, cluster)


@contextmanager
def _on_joined_cluster(
    settings: LaunchSettings, source: SettingsSource | None
) -> Iterator[tuple[str, Cluster]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    from rewardserve.serve.deployments.application import NAME, application_for_any_node
    from rewardserve.serve.deployments.ray_compat import ClusterStore
    from rewardserve.serve.launcher import existing_cluster
    from rewardserve.serve.launcher.deploy import deploy, start_serve, stop_serve_if_unused
    from rewardserve.serve.launcher.watch import reporting_losses

    with existing_cluster.joined_cluster(str(settings.ray_address)) as cluster, ExitStack() as undo:
        _take_over_from_ray()
        if (address := existing_cluster.running_proxy()) is None:
            address = Address.of(undo.enter_context(bound_port(settings.host, settings.port)))
            undo.callback(stop_serve_if_unused)
            start_serve(settings, proxy=address)
        elif settings.port not in (0, address.port) or settings.host != address.host:
            print(
                f"Serve already listens on {address.host}:{address.port}, and stays there.", file=sys.stderr
            )
        name = existing_cluster.free_name(NAME, settings.route_prefix)
        app = application_for_any_node(
            settings.catalog, settings.scaling, _guarded(settings, address), source=source
        )
        ClusterStore(name).delete()
        undo.callback(_drain, name, settings, cluster)
        deploy(app, name, settings)
        _warn_if_open(settings, address)
        with reporting_losses(name, bool(settings.scaling.front_ends)):
            yield existing_cluster.url_on_head(address), cluster


def _take_over_from_ray() -> None:
    _on_stop_signals(_interrupt)
    logging.getLogger("ray.serve").disabled = True


def _guarded(settings: LaunchSettings, address: Address) -> ServiceSettings:
    """Refuses unknown Host headers on loopback, to stop DNS rebinding."""
    hosts = {"allowed_hosts": f"{settings.service.allowed_hosts or ''},{settings.host}"}
    return settings.service.model_copy(update=hosts) if address.is_loopback else settings.service


def _warn_if_open(settings: LaunchSettings, address: Address) -> None:
    if settings.service.api_key is None and not address.is_loopback:
        print(f"Warning: anyone who can reach {address.host} can score. Set --api-key.", file=sys.stderr)


def _chosen_threads() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdigit() else 0


def _drain(name: str, settings: LaunchSettings, cluster: Cluster) -> None:
    """Lets accepted requests finish. A second signal cuts this short."""
    from rewardserve.serve.deployments.application import CLOSING_SECONDS
    from rewardserve.serve.launcher.deploy import withdraw

    _on_stop_signals(_interrupt)
    seconds = settings.scaling.drain_seconds
    # Serve would wait for a long time on a cluster that got the same signal and is gone.
    shutdown = threading.Thread(target=withdraw, args=(name,), daemon=True)
    shutdown.start()
    deadline = time.monotonic() + seconds + CLOSING_SECONDS
    while shutdown.is_alive() and cluster.is_alive() and time.monotonic() < deadline:
        shutdown.join(0.1)
    _on_stop_signals(signal.SIG_IGN)


def _interrupt(number: int, frame: FrameType | None) -> None:
    _on_stop_signals(signal.SIG_IGN)  # The clean-up that follows must run to its end.
    raise KeyboardInterrupt


def _on_stop_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)

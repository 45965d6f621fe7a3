"""Every name of Ray's that is private, alpha or meant for Ray's developers. Check them when upgrading Ray."""

from typing import Any

import ray
from ray import cluster_resources as cluster_resources
from ray import nodes as nodes
from ray.experimental import internal_kv
from ray.serve import Application, RunTarget, delete, run_many
from ray.serve import get_replica_context as get_replica_context
from ray.serve import status as status
from ray.serve.config import RequestRouterConfig as RequestRouterConfig
from ray.serve.context import _get_global_client
from ray.serve.request_router import FIFOMixin as FIFOMixin
from ray.serve.request_router import PendingRequest as PendingRequest
from ray.serve.request_router import RequestRouter as RequestRouter
from ray.serve.request_router import RunningReplica as RunningReplica
from ray.serve.schema import ApplicationDetails as ApplicationDetails
from ray.serve.schema import LoggingConfig as LoggingConfig
from ray.serve.schema import ServeInstanceDetails
from ray.util import get_node_ip_address as get_node_ip_address

HEAD_RESOURCE = "node:__internal_head__"
"""The resource that only the head node has."""
_NAMESPACE = b"rewardserve-3"
"""Our namespace in the cluster's key-value store. Raise the number when a record's format changes."""


class ClusterStore:
    """One application's records in the cluster's key-value store, which outlives every replica."""

    def __init__(self, application: str | None = None) -> None:
        """Within a replica, `application` defaults to its own."""
        self._prefix = f"{application or get_replica_context().app_name}\n".encode()

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(self._prefix + key.encode(), namespace=_NAMESPACE)

    def put_if_absent(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(
            self._prefix + key.encode(), value, overwrite=False, namespace=_NAMESPACE
        )

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(self._prefix + key.encode(), value, overwrite=True, namespace=_NAMESPACE)

    def keys(self, prefix: str) -> list[str]:
        found = internal_kv._internal_kv_list(self._prefix + prefix.encode(), namespace=_NAMESPACE)
        return [key.removeprefix(self._prefix).decode() for key in found]

    def delete(self, prefix: str = "") -> None:
        """Deletes the records whose keys begin with `prefix`, which by default is all of them."""
        internal_kv._internal_kv_del(self._prefix + prefix.encode(), del_by_prefix=True, namespace=_NAMESPACE)


def begin_deploying(app: Application, name: str, route_prefix: str) -> None:
    run_many([RunTarget(app, name, route_prefix)], wait_for_applications_running=False)


def begin_deleting(name: str) -> None:
    delete(name, _blocking=False)


def application_details(name: str, timeout: float) -> ApplicationDetails | None:
    """Fetches the state of an application and of each of its replicas, or raises Ray's GetTimeoutError."""
    client: Any = _get_global_client()
    details = ray.get(client._controller.get_serve_instance_details.remote(), timeout=timeout)
    return ServeInstanceDetails(**details).applications.get(name)


def proxy_address() -> tuple[str, int] | None:
    """Returns the host and port of Serve's proxies, if Serve is running."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host or "127.0.0.1", client.http_config.port) if client else None

"""Finds a request's path below the route prefix, so that the key check and the router judge the same one."""

from starlette.types import Scope


def route_path(scope: Scope) -> str:
    """Both Serve's proxy and the listener leave the prefix on the path, and Starlette takes it off once."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return (path[len(prefix) :] if f"{path}/".startswith(f"{prefix}/") else path) or "/"

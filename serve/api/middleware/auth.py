"""Decides who may call: the holder of the API key, or with no key anyone but another web site's page."""

import hmac
import ipaddress
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from rewardserve.serve.api.middleware.paths import route_path
from rewardserve.serve.errors import ServiceError

_OPEN_PATHS = frozenset({"/", "/health", "/ready", "/playground"})
_STATIC_FILES = ("/playground/", "/docs/")
_DOCS = frozenset({"/docs", "/openapi.json"})
"""A browser cannot send a bearer token for a page, so these also take the key as a password."""


class Access:
    """Checks a request's API key or, on a server with no key, its Host and origin.

    The admin routes take only the admin key, which opens nothing else.
    """

    def __init__(self, api_key: str | None, allowed_hosts: str | None, admin_key: str | None = None) -> None:
        self._api_key, self._admin_key = api_key, admin_key
        self._hosts = {name.strip().lower() for name in (allowed_hosts or "*").split(",")}

    def check(self, scope: Scope, headers: Headers) -> None:
        path, is_read = route_path(scope), scope["method"] in ("GET", "HEAD")
        if is_read and (path in _OPEN_PATHS or path.startswith(_STATIC_FILES)):
            return
        if path.startswith("/admin/"):
            if self._admin_key is None:
                raise ServiceError(
                    "unknown_route", "the admin routes exist only on a server with --admin-key"
                )
            _require_key(self._admin_key, headers, name="admin")
            return
        if self._api_key is not None:
            _require_key(self._api_key, headers, or_password=is_read and path in _DOCS)
            return
        self._require_known_host(headers.get("host", ""))
        follows_link = is_read and headers.get("sec-fetch-dest") == "document"
        if _is_from_another_site(headers) and not follows_link:
            message = "a server with no API key does not answer the pages of other web sites"
            raise ServiceError("cross_site", message)

    def _require_known_host(self, host: str) -> None:
        """Refuses an unknown Host header, to stop DNS rebinding."""
        if "*" in self._hosts or not host:
            return
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if name and (name in self._hosts or name.rpartition(".")[2] == "localhost"):
                return
            ipaddress.ip_address(name)  # Nobody can point an address elsewhere.
            return
        message = f"this server is not known as {host!r:.100}; add the name to allowed_hosts, or set a key"
        raise ServiceError("unknown_host", message)


def _require_key(key: str, headers: Headers, or_password: bool = False, name: str = "API") -> None:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    given = b""
    if scheme.lower() == "bearer":
        given = credentials.encode()
    elif scheme.lower() == "basic" and or_password:
        with suppress(ValueError):
            given = b64decode(credentials).partition(b":")[2]
    if not hmac.compare_digest(given, key.encode()):
        message = f"send the server's {name} key as `Authorization: Bearer KEY`"
        challenge = 'Basic realm="any user name, and the API key as password"' if or_password else "Bearer"
        raise ServiceError("unauthorized", message, headers={"www-authenticate": challenge})


def _is_from_another_site(headers: Headers) -> bool:
    # The browser's own word comes first, as a proxy may have changed Host.
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()

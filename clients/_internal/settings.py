"""Checks a client's arguments, and completes them from the environment."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

import httpx

DEFAULT_URL = "http://127.0.0.1:8000"

AnyHTTP = httpx.Client | httpx.AsyncClient


class ServerURL:
    """A server's URL. Its text leaves out the password and the query, which may be secret."""

    def __init__(self, url: str) -> None:
        try:
            parsed = httpx.URL(url.strip())
        except httpx.InvalidURL:
            raise ValueError("url has an invalid host, port or character") from None
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise ValueError(f"url must start with http:// or https:// and a host, as in {DEFAULT_URL}")
        self.query = parsed.query.decode()
        bare = parsed.copy_with(query=None, fragment=None)
        self._base = str(bare).rstrip("/")
        self._shown = str(bare.copy_with(userinfo=b"")).rstrip("/")

    @property
    def options(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    def url(self, path: str) -> str:
        return f"{self._base}{path}?{self.query}" if self.query else self._base + path

    def __repr__(self) -> str:
        return self._shown


@dataclass(frozen=True)
class ClientConfig:
    """A client's checked arguments. `RewardClient` describes them."""

    addresses: Sequence[ServerURL]
    api_key: str | None = field(repr=False)
    timeout: float | None
    attempt_timeout: float
    startup_timeout: float
    batch_size: int
    concurrency: int | None
    http_client: AnyHTTP | Callable[[], AnyHTTP] | None
    score_path: str
    admin_key: str | None = field(default=None, repr=False)
    """The key that was given. The environment's is read when it is needed, so that no pickle holds it."""

    @property
    def uses_callers_connections(self) -> bool:
        return self.http_client is not None and not callable(self.http_client)

    def __post_init__(self) -> None:
        for name in ("timeout", "attempt_timeout"):
            if (seconds := getattr(self, name)) is not None and not seconds > 0:
                raise ValueError(f"{name} must be more than 0 seconds, not {seconds!r}")
        if not self.startup_timeout >= 0:
            raise ValueError(f"startup_timeout must be 0 seconds or more, not {self.startup_timeout!r}")
        for name in ("batch_size", "concurrency"):
            if (count := getattr(self, name)) is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")


def addresses(url: str | Sequence[str] | None) -> list[ServerURL]:
    if url is None or url == "":
        url = os.environ.get("REWARDSERVE_URL") or DEFAULT_URL
    # A comma that no scheme follows belongs to a query.
    found = [ServerURL(each) for each in (re.split(r",\s*(?=\w+://)", url) if isinstance(url, str) else url)]
    if not found:
        raise ValueError("the list of URLs is empty")
    if len({address.query for address in found}) > 1:
        raise ValueError("the URLs must have the same query, or a score would depend on which one answers")
    return found


def api_key(given: str | None) -> str | None:
    return checked_key(given or os.environ.get("REWARDSERVE_API_KEY"), "API")


def checked_key(given: str | None, name: str) -> str | None:
    key = (given or "").strip()
    if not key.isprintable():  # The HTTP library's own complaint would quote the key.
        raise ValueError(f"the {name} key holds a control character")
    return key or None

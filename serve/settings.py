"""What to serve and where."""

from dataclasses import dataclass, field

from rewardserve.models.catalog import Catalog
from rewardserve.serve.errors import StartError


@dataclass(frozen=True)
class ServerSettings:
    catalog: Catalog
    host: str = "127.0.0.1"
    port: int = 8000
    replicas: int = 1
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise StartError(f"port must be from 0 to 65535, not {self.port}")
        if self.replicas < 1:
            raise StartError(f"replicas must be at least 1, not {self.replicas}")
        if self.api_key is not None and not _fits_a_header(self.api_key):
            raise StartError("the API key must be one or more ASCII letters, digits or signs, with no spaces")


def _fits_a_header(key: str) -> bool:
    return bool(key) and all("!" <= character <= "~" for character in key)

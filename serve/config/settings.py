"""The settings of a running service, and those of the command that launches one."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import Self

from rewardserve.models.catalog import Catalog
from rewardserve.serve.config.base import Count, Settings
from rewardserve.serve.config.limits import Limits
from rewardserve.serve.config.monitor import MonitorSettings
from rewardserve.serve.config.scaling import Scaling
from rewardserve.serve.config.trainers import TrainerSettings
from rewardserve.serve.errors import StartError

API_KEY_VARIABLE = "REWARDSERVE_API_KEY"
ADMIN_KEY_VARIABLE = "REWARDSERVE_ADMIN_KEY"


class ServiceSettings(TrainerSettings, MonitorSettings, Limits):
    """A replica's settings besides its models: a settings file's `server` section, and the keys."""

    stall_seconds: Annotated[float, Field(gt=0)] = 300
    """A busy model that finishes no layer for this many seconds counts as stuck, and its process is replaced.
    """
    allowed_hosts: str | None = None
    """A server with no API key answers under these host names, separated by commas, or under any for `*`.
    IP addresses and `localhost` always work. By default any other name works too, except on loopback."""
    log_format: Literal["text", "json"] = "text"
    """The log is written as `text`, or as `json` with one object on each line."""
    log_requests: bool = False
    """The log gets a line for each request, with its path, model, status and duration."""
    api_key: SkipJsonSchema[str | None] = Field(default=None, repr=False)
    admin_key: SkipJsonSchema[str | None] = Field(default=None, repr=False)

    @classmethod
    def parse(
        cls, section: Mapping[str, Any], api_key: str | None = None, admin_key: str | None = None
    ) -> Self:
        """Validates a `server` section. The keys are given apart, as they may not be written in a file."""
        return cls.from_user(section, "server", api_key=api_key, admin_key=admin_key)

    def with_key(self, api_key: str | None, admin_key: str | None = None) -> Self:
        return self.model_validate({**dict(self), "api_key": api_key, "admin_key": admin_key})

    @model_validator(mode="after")
    def _require_usable_keys(self) -> Self:
        for name, key in (("API", self.api_key), ("admin", self.admin_key)):
            if key is not None and not re.fullmatch("[!-~]+", key):
                raise StartError(
                    f"the {name} key must be one or more ASCII letters, digits or signs, with no spaces"
                )
        if self.admin_key is not None and self.admin_key == self.api_key:
            raise StartError("the admin key must differ from the API key, or every caller would have it")
        return self


class LaunchSettings(Settings):
    """Everything that `rewardserve serve` needs: what to serve, where to listen, and which cluster to use."""

    catalog: SkipJsonSchema[InstanceOf[Catalog]]
    scaling: SkipJsonSchema[Scaling]
    service: SkipJsonSchema[ServiceSettings]
    host: str = "127.0.0.1"
    """The server listens on this address."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The server listens on this port. With 0 it picks a free one."""
    route_prefix: str = "/"
    """All routes are under this path, which keeps them clear of other applications on a shared cluster."""
    ray_address: str | None = None
    """The server joins this Ray cluster, given as `auto` or HOST:PORT. By default it starts a private one."""
    start_timeout_seconds: Count = 3600
    """The start fails if the replicas are not ready after this many seconds. On a joined cluster, that
    includes waiting for CPUs and GPUs, and downloading the models."""

    @field_validator("route_prefix")
    @classmethod
    def _require_path(cls, prefix: str) -> str:
        if not re.fullmatch(r"/|(/[\w.-]+)+", prefix):
            raise ValueError(f"route-prefix must be / or a path such as /reward, not {prefix!r}")
        return prefix

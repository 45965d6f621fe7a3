"""Remembers where the server's settings came from, so that a reload can read them again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rewardserve.models.catalog import Catalog
from rewardserve.serve.config.settings import ServiceSettings


@dataclass(frozen=True)
class SettingsSource:
    """The settings that the server started with, their file, and what was given beside that file."""

    started_with: Catalog
    file: Path | None = None
    model_flags: Mapping[str, Any] = field(default_factory=dict)
    server_flags: Mapping[str, Any] = field(default_factory=dict)
    in_place_of_file: Mapping[str, Any] = field(default_factory=dict)
    """The file's `default` or `server`, where the builder's arguments replace them."""

    def read(self) -> Catalog:
        if self.file is None:
            return self.started_with
        return replace(Catalog.read(self.file), **self.in_place_of_file).filled_in(self.model_flags)

    def needs_restart(self, catalog: Catalog) -> list[str]:
        """Names the server settings that a restart would change. Raises LoadError for an invalid one."""
        old, new = (
            ServiceSettings.parse({**each.server, **self.server_flags})
            for each in (self.started_with, catalog)
        )
        return [name for name, value in new if value != getattr(old, name)]

"""What to serve and where. Each model's own keys are checked by `ModelSettings`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rewardserve.serve.errors import StartError


@dataclass(frozen=True)
class Catalog:
    """The models to serve, as the user wrote them."""

    models: Sequence[Mapping[str, Any]]
    default: str | None = None

    @classmethod
    def parse(cls, document: object) -> "Catalog":
        if not isinstance(document, dict):
            raise StartError("the settings must be a mapping with `models`, and optionally `default`")
        if unknown := [key for key in document if key not in ("models", "default")]:
            raise StartError(f"unknown setting {unknown[0]!r}: the top level takes `models` and `default`")
        models = document.get("models")
        if not isinstance(models, list) or not models:
            raise StartError("`models` must be a list of at least one model")
        for index, model in enumerate(models):
            if not isinstance(model, dict):
                raise StartError(
                    f"models[{index}] must be a mapping, such as {{name: mine, path: org/model}}"
                )
        return cls(models, document.get("default"))

    @classmethod
    def read(cls, path: Path) -> "Catalog":
        try:
            return cls.parse(yaml.safe_load(path.read_bytes()))
        except OSError as error:
            raise StartError(f"cannot read {path}: {error.strerror}") from error
        except yaml.YAMLError as error:
            raise StartError(f"{path} is not valid YAML: {error}") from error
        except StartError as error:
            raise StartError(f"{path}: {error}") from error

    def filled_in(self, fallbacks: Mapping[str, Any]) -> "Catalog":
        """Gives every model these settings, except where it has its own."""
        return Catalog([{**fallbacks, **model} for model in self.models], self.default)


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

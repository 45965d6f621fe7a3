"""The application builder: `rewardserve.serve.builder:build`, for `serve run`, `serve deploy` and KubeRay."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import serve

from rewardserve.models.catalog import Catalog
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.validation import unknown_keys
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.config.scaling import Scaling
from rewardserve.serve.config.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, ServiceSettings
from rewardserve.serve.deployments.application import application_for_any_node

_FILE_KEYS = ("models", "default", "server")
_SCALING_KEYS = tuple(Scaling.model_fields)


def build(args: Mapping[str, Any]) -> serve.Application:
    """Builds the application from a settings file's keys (or `config` or `model`) and those of `Scaling`.

    It opens no checkpoint and needs no GPU, since it may run on a head that has neither.
    """
    catalog, scaling = read_arguments(args)
    # An empty key is refused here. A real one stays out of the application, which Ray stores.
    service = ServiceSettings.parse(
        catalog.server, os.environ.get(API_KEY_VARIABLE), os.environ.get(ADMIN_KEY_VARIABLE)
    )
    source = _source(args, catalog) if service.admin_key else None
    return application_for_any_node(
        catalog, scaling, service.with_key(None), needs_key=service.api_key is not None, source=source
    )


def read_arguments(args: Mapping[str, Any]) -> tuple[Catalog, Scaling]:
    """Validates the builder's arguments, and splits them into the models and their scaling."""
    if message := unknown_keys(args, (*_FILE_KEYS, "config", "model", *_SCALING_KEYS), "argument"):
        raise LoadError(message)
    given = {key: value for key, value in args.items() if value is not None}
    scaling = {key: _decoded(given[key]) for key in _SCALING_KEYS if key in given}
    return _catalog(given), Scaling.from_user(scaling, "args")


def _catalog(given: Mapping[str, Any]) -> Catalog:
    if sum(key in given for key in ("models", "model", "config")) != 1:
        raise LoadError("give one of `models` (a list), `model` (a hub name or folder) and `config` (a file)")
    document = {
        key: given[key] if key == "default" else _decoded(given[key]) for key in given.keys() & _FILE_KEYS
    }
    if "config" in given:
        file = Catalog.read(Path(given["config"]))
        document = {"models": file.models, "default": file.default, "server": file.server, **document}
    elif "model" in given:
        document["models"] = [{"path": given["model"]}]
    return Catalog.parse(document)


def _source(args: Mapping[str, Any], catalog: Catalog) -> SettingsSource:
    file = None if args.get("config") is None else Path(args["config"]).absolute()
    given = {key: getattr(catalog, key) for key in ("default", "server") if args.get(key) is not None}
    return SettingsSource(catalog, file, in_place_of_file=given)


def _decoded(value: object) -> Any:
    """Decodes an argument that is JSON, as Serve's command line passes every argument as a string."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value

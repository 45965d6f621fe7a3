"""Serve reward models over HTTP."""

import os
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rewardserve.models.catalog import Catalog
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.api import examples
from rewardserve.serve.cli.flags import add_flag, add_model_flags, catalog_from, model_flags_given
from rewardserve.serve.config.base import Setting, Settings
from rewardserve.serve.config.scaling import Replicas, Scaling
from rewardserve.serve.config.settings import (
    ADMIN_KEY_VARIABLE,
    API_KEY_VARIABLE,
    LaunchSettings,
    ServiceSettings,
)
from rewardserve.serve.errors import StartError
from rewardserve.serve.launcher.launch import run_server


def add_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    for setting in LaunchSettings.declared():
        _add_setting(parser, setting, default=setting.default)
    declared = {each.name: each for each in (*Scaling.declared(), *Replicas.declared())}
    for setting in (
        declared["min"]._replace(name="replicas", default=1),
        declared["max"]._replace(name="max_replicas"),
        declared["target_queued_tokens"],
        declared["front_ends"],
        declared["cpus"]._replace(name="cpus_per_replica", type=int),
        declared["drain_seconds"],
    ):
        _add_setting(parser, setting, default=setting.default)
    for setting in ServiceSettings.declared():
        _add_setting(parser, setting, default=None)  # An absent flag leaves the file's value in force.
    # An empty variable is most likely a missing secret. It must not pass for "no key".
    api_key = os.environ.get(API_KEY_VARIABLE)
    add_flag(parser, "--api-key", str, "Callers must send this bearer token.", default=api_key)
    meaning = (
        "The routes that reload, sleep and wake exist only with this, and need it as their bearer token."
    )
    add_flag(parser, "--admin-key", str, meaning, default=os.environ.get(ADMIN_KEY_VARIABLE))
    add_flag(parser, "--example", bool, "One rerank is printed once the server is ready.")


def run(arguments: Namespace) -> None:
    catalog = catalog_from(arguments)
    section = {**catalog.server, **_given(arguments, ServiceSettings)}
    service = ServiceSettings.parse(section, arguments.api_key, arguments.admin_key)
    settings = LaunchSettings.from_user(
        _given(arguments, LaunchSettings), catalog=catalog, scaling=_scaling(arguments), service=service
    )
    source = _source(arguments, catalog) if service.admin_key else None
    run_server(settings, lambda url, logs: _announce(url, logs, service.api_key, arguments.example), source)


def _source(arguments: Namespace, catalog: Catalog) -> SettingsSource:
    config = None if arguments.model else arguments.config or os.environ.get("REWARDSERVE_CONFIG")
    file = Path(config).absolute() if config else None  # A link is followed anew by each reload.
    return SettingsSource(catalog, file, model_flags_given(arguments), _given(arguments, ServiceSettings))


def _add_setting(parser: ArgumentParser, setting: Setting, default: object) -> None:
    note = "" if setting.default is None else f" (default: {setting.default})"
    flag = "--" + setting.name.replace("_", "-")
    add_flag(parser, flag, setting.type, setting.description + note, default=default)


def _given(arguments: Namespace, group: type[Settings]) -> dict[str, Any]:
    values = {each.name: getattr(arguments, each.name) for each in group.declared()}
    return {name: value for name, value in values.items() if value is not None}


def _scaling(arguments: Namespace) -> Scaling:
    least = Scaling.from_user({"replicas": arguments.replicas}).replicas.min
    most = least if arguments.max_replicas is None else arguments.max_replicas
    if most < least:
        raise StartError(f"--max-replicas must be at least --replicas, which is {least}, not {most}")
    replicas = {"min": least, "max": most, "target_queued_tokens": arguments.target_queued_tokens}
    given = {"front_ends": arguments.front_ends, "drain_seconds": arguments.drain_seconds}
    return Scaling.from_user({**given, "replicas": replicas, "cpus": arguments.cpus_per_replica})


def _announce(url: str, logs: Path, api_key: str | None, with_example: bool) -> None:
    import httpx

    from rewardserve.clients import APIError, ClientError, RewardClient

    with RewardClient(url, api_key=api_key, http_client=httpx.Client(trust_env=False)) as client:
        try:
            served = client.models()
        except ClientError as error:
            raise StartError(f"the server started but does not answer: {error}") from error
        for model in served.models:
            print(f"Model {model.name}, fingerprint {model.fingerprint}")
            for note in [*model.notes, *getattr(model, "engine", {}).get("notes", [])]:
                print(f"  {note}")
        if with_example:
            name = served.default or served.models[0].name
            try:
                ranking = client.rerank(examples.PROMPT, examples.RESPONSES, model=name)
            except APIError as error:
                print(f"The example was refused: {error}", file=sys.stderr)
            else:
                print(f"\nPOST /rerank: {examples.PROMPT}")
                for result in ranking.results:
                    score = "failed" if result.score is None else f"{result.score:+.3f}"
                    print(f"{score:>9}  {textwrap.shorten(examples.RESPONSES[result.index], 90)}")
                print()
    print(f"Logs are in {logs / 'serve'}")
    print(f"Ready at {url} (playground: {url}/, API docs: {url}/docs). Ctrl-C stops it.", flush=True)

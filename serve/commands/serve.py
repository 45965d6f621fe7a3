"""Serve reward models over HTTP."""

import os
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rewardserve.serve import examples
from rewardserve.serve.errors import StartError
from rewardserve.serve.flags import add_flag, add_model_flags, catalog_from
from rewardserve.serve.launch import run_server
from rewardserve.serve.settings import ServerSettings, ServiceSettings


def add_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_flag(parser, "--host", str, "where to listen (default: 127.0.0.1)", default=ServerSettings.host)
    add_flag(parser, "--port", int, "0 picks a free one (default: 8000)", default=ServerSettings.port)
    add_flag(parser, "--replicas", int, "copies of the models (default: 1)", default=ServerSettings.replicas)
    # An empty variable is most likely a missing secret. It must not pass for "no key".
    api_key = os.environ.get("REWARDSERVE_API_KEY")
    add_flag(parser, "--api-key", str, "the bearer token that callers must send", default=api_key)
    add_flag(parser, "--example", bool, "print one rerank once the server is ready")
    for each in ServiceSettings.declared():
        default = "" if each.default is None else f" (default: {each.default})"
        flag = "--" + each.name.replace("_", "-")
        add_flag(parser, flag, each.metadata["kind"], each.metadata["meaning"] + default)


def run(arguments: Namespace) -> None:
    catalog = catalog_from(arguments)
    flags = {each.name: getattr(arguments, each.name) for each in ServiceSettings.declared()}
    given = {key: value for key, value in flags.items() if value is not None}
    service = ServiceSettings.parse({**catalog.server, **given}, arguments.api_key)
    settings = ServerSettings(catalog, arguments.host, arguments.port, arguments.replicas, service)
    run_server(settings, lambda url, logs: _announce(url, logs, service.api_key, arguments.example))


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
    print(f"Ready at {url} (try {url}/docs; Ctrl-C stops the server)", flush=True)

"""Deploys the application from the command, and takes it down again."""

import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from ray import serve
from ray.serve.schema import LoggingConfig

from rewardserve.serve.errors import StartError
from rewardserve.serve.failures import fenced_message, last_line


def start_proxy(host: str, port: int, logging: LoggingConfig) -> None:
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=logging)
    except Exception as error:
        raise StartError(f"Ray Serve did not start on {host}:{port}: {last_line(str(error))}") from error


def deploy(app: serve.Application, name: str, route_prefix: str, *, may_lack_room: bool = False) -> None:
    """Returns once every replica is ready, and raises as soon as one has failed.

    By itself Serve would retry for ever a replica that fails after another has started.
    """
    outcome: Future[Exception | None] = Future()

    def run() -> None:
        try:
            serve.run(app, name=name, route_prefix=route_prefix)
        except Exception as error:
            outcome.set_result(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], timeout=1).done:
        messages = _messages(name)
        _raise_any_failure(messages)
        if may_lack_room and any("to be scheduled" in each for each in messages):
            may_lack_room = False
            print("Waiting for the cluster to have CPUs or GPUs for every replica.", file=sys.stderr)
    if error := outcome.result():
        _raise_any_failure(_messages(name))
        raise StartError(f"the application did not start: {last_line(str(error))}") from error


def withdraw(name: str, seconds: float, has_placed_models: bool) -> None:
    """Returns once the replicas have finished what they accepted."""
    with suppress(Exception):  # The cluster may be going down too.
        if has_placed_models:  # Serve stops all deployments at once, while these are still needed.
            serve.get_app_handle(name).broadcast("finish").results(timeout_s=seconds, return_exceptions=True)
    with suppress(Exception):
        serve.delete(name, _blocking=False)
        while name in serve.status().applications:
            time.sleep(0.1)


def stop_serve_if_unused() -> None:
    with suppress(Exception):
        if not serve.status().applications:
            serve.shutdown()


def _messages(name: str) -> list[str]:
    status = serve.status().applications.get(name)
    return [each.message for each in status.deployments.values()] if status else []


def _raise_any_failure(messages: list[str]) -> None:
    if report := "\n".join(each for each in messages if "failed to start" in each):
        raise StartError(fenced_message(report) or f"a replica died while loading: {last_line(report)}")

"""The real server in a process of its own, and its application in this one."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from rewardserve.serve.api.app import create_app
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.service.service import Service
from tests.support.slow import require_slow_mark

START_SECONDS = 240
STOP_SECONDS = 60


class Server:
    """Runs `rewardserve serve ARGUMENTS` on a free loopback port, unless the arguments name one."""

    def __init__(self, *arguments, env=None):
        require_slow_mark("Ray")
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("REWARDSERVE_")}
        with open(self._output.name, "a") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rewardserve.serve", "serve", "--port", "0", *map(str, arguments)],
                stdout=output,
                stderr=output,
                env={**inherited, **(env or {})},
            )
        self._seen = set()

    @property
    def output(self):
        self._output.seek(0)
        return self._output.read()

    def wait_until_ready(self):
        """Returns the server's URL."""
        self._wait_for(lambda: "Ready at" in self.output or self.process.poll() is not None, START_SECONDS)
        assert self.process.poll() is None, self.output
        self.url = re.search(r"Ready at (\S+)", self.output)[1]
        return self.url

    def wait_for_exit(self, seconds=START_SECONDS):
        self._wait_for(lambda: self.process.poll() is not None, seconds)
        return self.process.returncode

    def wait_for_process(self, name):
        self._wait_for(lambda: any(_name_of(process) == name for process in self.processes()), START_SECONDS)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.wait_for_exit(STOP_SECONDS)

    def processes(self):
        """Every live process that this server started, even if it has lost its parent."""
        with suppress(psutil.Error):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if _is_alive(process)]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self.stop()
        finally:
            for process in self.processes():
                process.kill()
            self.process.kill()
            self._output.close()

    def _wait_for(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out; the server wrote:\n{self.output}"
            self.processes()
            time.sleep(0.1)


def app_client(*models, default=None, api_key=None, admin_key=None, **server_settings):
    """An HTTP client for the started application, with no Ray and no socket."""
    service = Service(models, default, ServiceSettings.parse(server_settings, api_key, admin_key))
    asyncio.run(service.start())
    return TestClient(create_app(service))


def async_client(started):
    """For concurrent calls to the application behind an `app_client`."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(started.app), base_url="http://localhost")


def metric(exposition, name, **labels):
    """The sum of the samples with this name and these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == f"rewardserve_{name}" and labels.items() <= sample.labels.items()
    )


def _name_of(process):
    with suppress(psutil.Error):
        return process.name()


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

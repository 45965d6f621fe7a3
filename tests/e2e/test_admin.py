"""Reload, sleep and wake on real Ray, with two replicas of an engine and a front end each."""

import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from rewardserve.clients import RewardClient
from tests.e2e.test_front_ends import processes
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.serve.server import Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

KEY = "only-for-admins"
PAIRS = [(f"why {number % 2} " * 9, f"it is {number}") for number in range(4)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("admin")
    folder, config = save_classifier(root / "model"), root / "settings.yaml"
    config.write_text(yaml.safe_dump({"models": [{"name": "rm", "path": os.path.relpath(folder)}]}))
    expected = {}

    def train_and_reload(seed):
        """Overwrites the served file in place, and notes the scores of the fingerprint that results."""
        trained = save_classifier(root / f"training-{seed}", seed=seed)
        shutil.copyfile(trained / "model.safetensors", folder / "model.safetensors")
        reply = admin.reload()
        expected[reply.fingerprints["rm"]] = pytest.approx(reference_scores(trained, PAIRS), abs=1e-4)
        return reply

    flags = ("--config", config, "--replicas", 2, "--front-ends", 1, "--prefix-cache-mb", 1)
    with Server(*flags, env={"REWARDSERVE_ADMIN_KEY": KEY}) as server:
        url = server.wait_until_ready()
        with RewardClient(url, admin_key=KEY, timeout=300) as admin:
            expected[admin.score(PAIRS).fingerprint] = pytest.approx(
                reference_scores(folder, PAIRS), abs=1e-4
            )
            yield SimpleNamespace(
                server=server, url=url, admin=admin, expected=expected, reload=train_and_reload
            )


def plain_call(url):
    """It has a connection of its own, so it reaches either front end, and it is never sent again."""
    return httpx.post(f"{url}/score", json={"pairs": PAIRS}, timeout=300, trust_env=False)


def listening_ports(process):
    return {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}


@contextmanager
def load_of(call):
    """Gives the list of results, which grows until the block ends."""
    results, stop = [], threading.Event()

    def keep_calling():
        while not stop.wait(0.05):
            results.append(call())

    with ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(keep_calling) for _ in range(3)]
        try:
            wait_until(lambda: len(results) > 5)
            yield results
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def test_a_reload_under_load_drops_no_call_and_mixes_none(served):
    with load_of(lambda: plain_call(served.url)) as replies:
        reloaded = served.reload(seed=1)
        after = [plain_call(served.url) for _ in range(20)]
    assert reloaded.changed == ["rm"]
    assert {reply.status_code for reply in replies} == {200}
    assert {reply.json()["fingerprint"] for reply in after} == {reloaded.fingerprints["rm"]}
    for reply in (*replies, *after):
        assert reply.json()["scores"] == served.expected[reply.json()["fingerprint"]]


def test_sleep_refuses_calls_everywhere_and_wake_gives_the_same_scores(served):
    before = plain_call(served.url).json()["fingerprint"]
    assert served.admin.sleep().asleep
    assert {plain_call(served.url).json()["error"]["code"] for _ in range(10)} == {"asleep"}
    assert httpx.get(f"{served.url}/health", trust_env=False).status_code == 200
    assert not served.admin.wake().asleep
    for reply in (plain_call(served.url).json() for _ in range(10)):
        assert (reply["fingerprint"], reply["scores"]) == (before, served.expected[before])


def test_an_engine_that_is_killed_in_mid_reload_comes_back_with_the_new_version(served):
    victim, survivor = processes(served.server, "rewardserve:engine")
    with (
        RewardClient(served.url, allow_model_change=True) as client,
        load_of(lambda: client.score(PAIRS)) as replies,
        ThreadPoolExecutor() as thread,
    ):
        earlier = listening_ports(survivor)  # Each version that it loads gets a port.
        victim.suspend()  # The reload waits for it, until the connection times out.
        try:
            reloading = thread.submit(served.reload, seed=2)
            wait_until(lambda: reloading.done() or listening_ports(survivor) - earlier)
            assert not reloading.done()
        finally:
            victim.kill()
        new = reloading.result().fingerprints["rm"]
    for reply in replies:
        assert reply.scores == served.expected[reply.fingerprint]

    wait_until(lambda: "Recovered: an engine" in served.server.output, lambda: served.server.output)
    survivor.kill()  # Only the replacement can answer now.
    with RewardClient(served.url) as client:
        reply = client.score(PAIRS)
    assert (reply.fingerprint, reply.scores) == (new, served.expected[new])


def test_the_admin_key_is_in_no_log(served):
    logs = Path(re.search("Logs are in (.*)", served.server.output)[1]).parent
    written = [file.read_text(errors="replace") for file in logs.rglob("*") if file.is_file()]
    assert any("rewardserve" in text for text in written)
    assert not any(KEY in text for text in (*written, served.server.output))

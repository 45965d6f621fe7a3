"""Time is a clock that the tests turn, so nothing here depends on this machine's speed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torch import nn

from rewardserve.models import load
from rewardserve.models.core import watchdog
from rewardserve.models.engine.runners.fused import FusedDecoder
from rewardserve.models.engine.weights import loading
from tests.support.models.checkpoints import save_language_model
from tests.support.serve.server import app_client

PAIR = {"prompt": "why", "response": "no"}
STALL = 60
CUDA_FAULT = RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture(scope="module")
def language_folder(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("language"))


@pytest.fixture(params=["fused", "padded", "generating"])
def rigged(request, folder, language_folder, monkeypatch):
    """A served model that calls `before_layer`, on its own thread, whenever it starts a layer."""
    rig = SimpleNamespace(before_layer=lambda: None)
    run_layer, report_progress = FusedDecoder._run_layer, loading._report_progress

    def rig_layers(model):
        report_progress(model)
        for layer in next(each for each in model.modules() if isinstance(each, nn.ModuleList)):
            layer.register_forward_pre_hook(lambda *_: rig.before_layer())

    monkeypatch.setattr(loading, "_report_progress", rig_layers)
    monkeypatch.setattr(FusedDecoder, "_run_layer", lambda *given: rig.before_layer() or run_layer(*given))
    if request.param == "generating":
        model = load(language_folder, kind="judge", max_new_tokens=3, device="cpu")
    else:
        if request.param == "padded":
            monkeypatch.setattr("rewardserve.models.engine.backends.obstacle_to_sharing", lambda _: "asked")
        model = load(folder, device="cpu")
        assert model.backbones[0].info.path == request.param
    with model:
        rig.http = app_client(model, stall_seconds=STALL)
        rig.score = lambda: rig.http.post("/score", json={**PAIR, "on_error": 0})
        yield rig


def test_a_stuck_model_fails_its_health_check(rigged, clock):
    entered, released = threading.Event(), threading.Event()
    rigged.before_layer = lambda: entered.set() or (released.wait(60) and None)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(rigged.score)
        assert entered.wait(60)
        clock.now = STALL + 1
        probes = [rigged.http.get(path) for path in ("/health", "/ready")]
        released.set()
    assert [(each.status_code, each.json()["error"]["code"]) for each in probes] == [(503, "model_stuck")] * 2
    assert reply.result().status_code == 200


def test_a_slow_model_and_an_idle_one_pass(rigged, clock):
    statuses = []

    def take_long():
        clock.now += STALL - 1
        statuses.append(rigged.http.get("/health").status_code)

    rigged.before_layer = take_long
    assert rigged.score().status_code == 200
    assert clock.now > STALL
    assert set(statuses) == {200}
    threading.Event().wait(0.2)  # The device's thread goes idle just after it has answered.
    clock.now += 100 * STALL
    assert rigged.http.get("/health").status_code == 200


def test_loading_is_never_a_stall(folder, clock, monkeypatch):
    stalls, report_progress = [], loading._report_progress

    def load_slowly(model):
        clock.now += 3600
        stalls.append(watchdog.stalled_seconds())
        report_progress(model)

    monkeypatch.setattr(loading, "_report_progress", load_slowly)
    load(folder, device="cpu").close()
    assert stalls == [0]


def test_a_lost_device_fails_the_check_and_asks_for_a_retry_instead_of_giving_a_fallback(rigged):
    def fail():
        raise CUDA_FAULT

    rigged.before_layer = fail
    during = rigged.score()
    rigged.before_layer = lambda: None
    for reply in (during, rigged.score(), rigged.http.get("/health")):
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["retryable"]) == (503, "device_lost", True)


def test_an_ordinary_exception_leaves_the_model_healthy(rigged):
    rigged.before_layer = lambda: 1 / 0
    assert rigged.score().json()["details"][0]["error"]["code"] == "model_fault"
    assert rigged.http.get("/health").status_code == 200

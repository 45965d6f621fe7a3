"""On the CPU, sleeping takes the same way as on a GPU, with a file in place of host memory."""

import asyncio
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
import torch

from rewardserve.models import LoadError, UnavailableError, load
from rewardserve.models.engine import offload
from rewardserve.models.engine.inputs import Adapter, EngineInput
from rewardserve.models.engine.local_backbone import LocalBackbone
from rewardserve.models.engine.offload import Offloaded, Recording, scratch
from rewardserve.models.generation import local
from tests.support.models import every_kind
from tests.support.models.adapters import save_adapter
from tests.support.models.catalogs import built
from tests.support.models.checkpoints import reference_scores, save_classifier, save_language_model
from tests.support.models.questions import mock_endpoint
from tests.support.waiting import wait_until

PAIRS = [("why is the sky so blue today? " * 3, response) for response in ("no", "it is")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(folder):
    with load(folder, device="cpu", prefix_cache_mb=1) as loaded:
        yield loaded


def held_bytes(holder):
    found = (each for each in offload._reachable(holder, ()) if isinstance(each, torch.Tensor))
    storages = {each.untyped_storage() for each in found if each.layout == torch.strided and each.is_cpu}
    return sum(storage.nbytes() for storage in storages)


def test_tensors_are_found_in_closures_and_views_come_back():
    weight, cache = torch.arange(4096.0), scratch(torch.zeros(4096))
    holder = {"layer": partial(lambda view: (view, cache), weight[5:].view(-1, 1).T)}
    offloaded = Offloaded(holder)
    assert [each.untyped_storage().nbytes() for each in (weight, cache)] == [0, 0]
    assert offloaded._file.tell() == 4 * 4096  # The scratch is not saved.
    offloaded.restore()
    assert holder["layer"]()[0].tolist() == [list(range(5, 4096))]
    assert cache.untyped_storage().nbytes() == 4 * 4096


def test_tensors_of_the_rest_of_the_process_are_left_alone(monkeypatch):
    monkeypatch.setitem(globals(), "POLICY", policy := torch.ones(4096))

    class Trainer:
        weights = policy

    Offloaded([held_bytes, Trainer(), threading.Thread(args=(policy,)), {(policy,)}], apart=(set,))
    assert policy.untyped_storage().nbytes() == 4 * 4096


def test_a_recording_is_made_again_at_the_new_addresses():
    class Graph(Recording):
        def __init__(self):
            self.weight = torch.ones(4096)
            self.record()

        def discard(self):
            self.recorded = None

        def record(self):
            self.recorded = self.weight.data_ptr(), self.weight.sum().item()

    offloaded = Offloaded([graph := Graph()])
    assert graph.recorded is None
    offloaded.restore()
    assert graph.recorded == (graph.weight.data_ptr(), 4096)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("llama", each) for each in ("none", "int8-weights", "int8", "nf4")]
    + [("gemma2", "none"), ("bert", "none")],
)
def test_sleep_frees_the_weights_and_wake_gives_the_same_scores(tmp_path, family, quantization):
    sizes = {"hidden_size": 256, "intermediate_size": 512, **({} if family == "bert" else {"head_dim": 64})}
    save_classifier(tmp_path, family, **sizes)
    with load(tmp_path, device="cpu", dtype="float32", quantization=quantization, prefix_cache_mb=1) as model:
        before, runner = model.score(PAIRS), model.backbones[0]._loaded._runner
        awake = held_bytes(runner)
        for _ in range(2):
            model.sleep()
            model.sleep()
            assert held_bytes(runner) < awake / 10
            with pytest.raises(UnavailableError, match="asleep"):
                model.score(PAIRS, on_error=0)
            model.wake()
            model.wake()
            assert held_bytes(runner) == awake
            after = model.score(PAIRS)
            assert (after.scores, after.fingerprint) == (before.scores, before.fingerprint)
            assert after.usage == before.usage  # Nothing is read from the cache that was freed.


def test_every_kind_ranks_the_same_after_waking(tmp_path, monkeypatch):
    def rank(model):
        rows = [{"response": response, "logprob": -1.0} for response in ("no", "it is")]
        return [
            (each.index, pytest.approx(each.score, abs=1e-5)) for each in model.rerank("why", rows).results
        ]

    folders = every_kind.save_checkpoints(tmp_path)
    with mock_endpoint(monkeypatch) as endpoint, built(*every_kind.entries(folders, endpoint)) as models:
        ranking = {name: model for name, model in models.items() if "rubric" not in name}
        before = {name: rank(model) for name, model in ranking.items()}
        models["scalar"].sleep()
        assert held_bytes(models["logprob"]._kind.heads[0][1]) == 0
        generating = list(models["judge"].resources.generating.values())
        assert {
            each.model.get_input_embeddings().weight.untyped_storage().nbytes() for each in generating
        } == {0}
        models["scalar"].wake()
        assert {name: rank(model) for name, model in ranking.items()} == before


def test_an_adapter_sleeps_with_its_base(tmp_path, folder):
    save_adapter(tmp_path, folder, r=32)
    with load(tmp_path, device="cpu") as model:
        before = model.score(PAIRS).scores
        awake = held_bytes(model.backbones[0]._adapter)
        model.sleep()
        assert held_bytes(model.backbones[0]._adapter) < awake / 5
        assert model.backbones[0]._loaded._runner.adapters.active is None  # Or a graph would record it.
        model.wake()
        assert model.score(PAIRS).scores == before


def test_a_cache_that_a_long_input_has_grown_sleeps_at_its_usual_size(folder):
    long = [("why " * 300, "no")]
    with load(folder, device="cpu", prefix_cache_mb=0, max_batch_tokens=64) as model:
        pool = model.backbones[0]._loaded._runner.runner.splitter._pools[0]
        grown = []
        model.backbones[0].observers.append(lambda report: grown.append(pool.is_grown))
        model.score(long)
        assert any(grown)
        model.sleep()
        assert not pool.is_grown
        model.wake()
        assert model.score(long).scores == pytest.approx(reference_scores(folder, long), abs=1e-4)


def test_adapters_past_those_that_the_cache_can_tell_apart_are_refused(monkeypatch):
    monkeypatch.setattr(Adapter, "_numbers", itertools.count(2047))
    assert EngineInput([2**20 - 1], [0], adapter=Adapter({})).key == (2**31 - 1).to_bytes(4, "little")
    with pytest.raises(LoadError, match="restart"):
        Adapter({})


def test_sleep_finishes_the_calls_in_progress(model, folder):
    running, released = threading.Event(), threading.Event()
    model.backbones[0].observers.append(lambda report: (running.set(), released.wait(60)))
    with ThreadPoolExecutor() as threads:
        admitted = threads.submit(model.score, PAIRS)
        running.wait(60)
        sleeping = threads.submit(model.sleep)
        wait_until(lambda: model.resources._asleep)
        assert not sleeping.done()
        released.set()
    sleeping.result()
    assert admitted.result().scores == pytest.approx(reference_scores(folder, PAIRS), abs=1e-4)


def test_a_judge_does_not_start_on_weights_that_went_to_sleep_while_it_waited(tmp_path, monkeypatch):
    asked, asleep, batches = threading.Event(), threading.Event(), []

    class LateLock:
        def __enter__(self):
            if threading.current_thread().name == "rewardserve-generation":
                asked.set()
                asleep.wait(60)

        def __exit__(self, *exception):
            pass

    async def leave_once_asked(judge):
        call = asyncio.create_task(judge.ascore(PAIRS[:1]))
        await asyncio.to_thread(asked.wait, 60)
        call.cancel()
        await asyncio.wait([call])

    monkeypatch.setattr(local.GenerationBatch, "run", lambda *arguments: batches.append(arguments))
    settings = {"kind": "judge", "max_new_tokens": 1, "prompt_template": "{{ prompt }} {{ response }}"}
    with load(save_language_model(tmp_path), device="cpu", **settings) as judge:
        (weights,) = judge.resources.generating.values()
        weights.in_use = LateLock()
        asyncio.run(leave_once_asked(judge))
        judge.sleep()
        asleep.set()
    assert (asked.is_set(), batches) == (True, [])


@pytest.mark.parametrize("adapted", [False, True])
def test_a_checkpoint_that_is_overwritten_while_it_loads_is_refused(tmp_path, folder, monkeypatch, adapted):
    base, start = save_classifier(tmp_path / "base", seed=1), LocalBackbone.__init__
    if adapted:
        save_adapter(tmp_path / "adapter", base)

    def overwrite_and_start(*arguments, **keywords):
        shutil.copy(folder / "model.safetensors", base)
        start(*arguments, **keywords)

    monkeypatch.setattr(LocalBackbone, "__init__", overwrite_and_start)
    with pytest.raises(LoadError, match="changed while they were being loaded"):
        load(tmp_path / "adapter" if adapted else base, device="cpu")


def test_a_failed_sleep_leaves_it_awake_and_a_failed_wake_asleep(model):
    def fail(*arguments):
        raise OSError("No space left on device")

    before = model.score(PAIRS).scores
    with patch.object(offload, "_temporary_file", fail), pytest.raises(LoadError, match="No space"):
        model.sleep()
    assert model.score(PAIRS).scores == before

    model.sleep()
    with patch.object(offload, "_read", fail), pytest.raises(LoadError, match="back to the device"):
        model.wake()
    with pytest.raises(UnavailableError):
        model.score(PAIRS)
    model.wake()
    assert model.score(PAIRS).scores == before


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_checkpoint_that_is_overwritten_in_place_does_not_change_a_loaded_model(tmp_path, family):
    served, other = (save_classifier(tmp_path / name, family, seed) for seed, name in enumerate("ab"))
    expected = reference_scores(served, PAIRS)
    with load(served, device="cpu", dtype="float32") as model:
        with (served / "model.safetensors").open("r+b") as file:
            file.write((other / "model.safetensors").read_bytes())
        assert model.score(PAIRS).scores == pytest.approx(expected, abs=1e-4)

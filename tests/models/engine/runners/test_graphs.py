"""The tables and the choices of `GraphedDecoder`, with a recorder that runs the recorded call again."""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rewardserve.models.engine import hardware
from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.runners import graphs
from tests.support.models.decoders import assert_matches_plain, backbone_of, group, random_tree, tiny_decoder

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")


@pytest.fixture
def replayed(monkeypatch):
    """The number of rows of each replay."""
    sizes = []

    class Recorder:
        def __init__(self, device):
            pass

        def record(self, run):
            states, (tables,) = run(), run.args[0].on.values()
            return lambda: (sizes.append(len(tables.token_ids)), states.copy_(run())), states

    monkeypatch.setattr(graphs, "_Recorder", Recorder)
    monkeypatch.setattr(graphs, "_SMALL_ROWS", (32, 128))
    monkeypatch.setattr(graphs, "_LARGE_ROWS", (256, 384))
    monkeypatch.setattr(graphs.GraphedDecoder, "suits", lambda *_: True)
    monkeypatch.setattr(NativeKernels, "recordable", True)
    return sizes


def test_recorders_that_are_alive_have_different_streams(monkeypatch):
    dealt = itertools.cycle(range(3))
    monkeypatch.setattr(graphs.torch.cuda, "Stream", lambda device: SimpleNamespace(cuda_stream=next(dealt)))
    monkeypatch.setattr(graphs.torch.cuda, "graph_pool_handle", tuple)
    kept = graphs._Recorder(None)
    passing = [graphs._Recorder(None)._stream.cuda_stream for _ in range(4)]
    assert (kept._stream.cuda_stream, passing) == (0, [1, 2, 1, 2])


def graphed(monkeypatch, ratios, **settings):
    """Loads a model whose trial finds these ratios of a replay's time to a launch's."""
    seconds = iter(np.ravel([(ratio, 1) for ratio in ratios]))
    monkeypatch.setattr(graphs, "seconds_of", lambda *_: next(seconds))
    model = tiny_decoder("llama", num_hidden_layers=2)
    return model, backbone_of(model, max_batch_tokens=500, **settings)


@pytest.mark.parametrize(
    ("ratios", "expected"), [((0.5, 0.9, 0.9), [256, 384, 500]), ((0.5, 1.1), [256]), ((0.95,), [])]
)
def test_a_large_batch_is_replayed_only_where_that_was_faster_with_its_padding(
    replayed, monkeypatch, ratios, expected
):
    model, backbone = graphed(monkeypatch, ratios)
    replayed.clear()
    for seed, rows in enumerate((140, 300, 380, 490)):
        assert_matches_plain(backbone, model, group(rows - 50, 5, seed=seed))
    assert replayed == expected


def test_any_tree_gives_the_same_states_and_a_grown_pool_is_not_replayed(replayed, monkeypatch):
    model, backbone = graphed(monkeypatch, (0.1, 0.1, 0.1), prefix_cache_mb=0)
    replayed.clear()
    assert_matches_plain(backbone, model, group(600, 2))
    assert not replayed
    for seed in range(4):
        assert_matches_plain(backbone, model, random_tree(seed, count=3, longest_branch=20))
    assert replayed


def test_a_large_graph_that_cannot_be_recorded_leaves_the_small_ones(replayed, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(graphs, "agrees", out_of_memory)
    assert graphed(monkeypatch, ())[1].info.kernels["small passes"].endswith("128 tokens")


def test_large_graphs_are_given_up_if_they_no_longer_fit_on_waking(replayed, monkeypatch):
    model, backbone = graphed(monkeypatch, (0.1, 0.1, 0.1))
    record = graphs.GraphedDecoder._record

    def record_if_small(decoder, rows, recorder):
        if rows > 128:
            raise torch.OutOfMemoryError
        return record(decoder, rows, recorder)

    monkeypatch.setattr(graphs.GraphedDecoder, "_record", record_if_small)
    backbone.sleep()
    backbone.wake()
    replayed.clear()
    for prompt in (250, 50):
        assert_matches_plain(backbone, model, group(prompt, 5, seed=prompt))
    assert replayed == [128]


@pytest.mark.parametrize(("free_tokens", "largest"), [(400, 128), (500 + 4 * 384, 384), (10**6, 500)])
def test_graphs_leave_memory_for_a_full_batch(replayed, monkeypatch, free_tokens, largest):
    monkeypatch.setattr(hardware, "activation_bytes", lambda _: 1000)
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 1000 * free_tokens)
    assert graphed(monkeypatch, (0.1, 0.1, 0.1))[1].info.kernels["small passes"].endswith(f"{largest} tokens")


def test_with_no_trials_nothing_is_timed(replayed, monkeypatch):
    backbone = graphed(monkeypatch, (0.1, 0.1, 0.1), kernel_trials=False)[1]
    assert backbone.info.kernels["small passes"].endswith("128 tokens")

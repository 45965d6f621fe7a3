"""The trial of matmuls that also do the next step, with stand-ins for them in plain torch."""

import pytest
import torch
from torch.nn.functional import linear

from rewardserve.models.engine import backends
from rewardserve.models.engine.kernels import trials
from rewardserve.models.engine.kernels.portable import Kernels
from rewardserve.models.engine.runners import fused
from rewardserve.models.engine.weights import projections
from tests.support.models.decoders import assert_matches_plain, backbone_of, group, variant


class GatingMatmul:
    def __init__(self, finish):
        self.finish = finish

    def gated(self, inputs, weight, bias):
        return self.finish(Kernels().gate(linear(inputs, weight, bias), inputs.dtype))


def wrong_in_an_unfilled_tile(rows):
    rows[len(rows) // 32 * 32 :] = 0
    return rows


def out_of_memory_in_an_unfilled_tile(rows):
    if len(rows) % 32:
        raise torch.OutOfMemoryError
    return rows


@pytest.mark.parametrize(
    ("finish", "kept"),
    [(torch.clone, "gate"), (wrong_in_an_unfilled_tile, None), (out_of_memory_in_an_unfilled_tile, None)],
)
def test_a_fusion_is_kept_only_if_the_whole_model_runs_rightly_with_it(monkeypatch, finish, kept):
    monkeypatch.setattr(Kernels, "fused_matmuls", [GatingMatmul(finish)])
    monkeypatch.setattr(backends, "choose_kernels", lambda *_, **__: Kernels())
    monkeypatch.setattr(projections, "_fastest", lambda *_: "torch")
    monkeypatch.setattr(fused, "_FEWEST_ROWS_TO_FUSE", 129)
    monkeypatch.setattr(trials, "seconds_of", lambda trial, *_: 1 if trial.args[-1] is None else 0.5)
    model = variant("llama")
    backbone = backbone_of(model, max_batch_tokens=256)
    assert (backbone.info.path, backbone.info.kernels.get("inside the matmuls")) == ("fused", kept)
    assert_matches_plain(backbone, model, group(100, 5))

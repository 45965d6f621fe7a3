"""Layers that a quantization has to leave as they are."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from rewardserve.models import load
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.weights.loading import load_weights
from rewardserve.models.engine.weights.quantization import Fp8Linear, linear_layers
from tests.support.models.checkpoints import save_language_model
from tests.support.models.decoders import backbone_of, group, plain_states, run_on, tiny_decoder, variant


@pytest.mark.parametrize(
    ("model", "spared"),
    [
        (lambda: variant("phimoe"), "router"),
        (lambda: tiny_decoder("mamba"), "dt_proj"),
        (lambda: tiny_decoder("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=2), "dt_proj"),
    ],
)
def test_a_layer_that_is_more_than_a_product_keeps_its_weight(model, spared):
    model, sequences = model(), group(40, 2)
    backbone = backbone_of(model, quantization="int8-weights")
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not name.endswith(spared):
            step = layer.weight.abs().amax(1, keepdim=True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)
    states = np.concatenate(run_on(backbone, sequences).outputs)
    np.testing.assert_allclose(states, plain_states(model, sequences), atol=1e-3)


def test_mamba_runs_through_bitsandbytes(tmp_path):
    scores = []
    for quantization in ("none", "int8"):
        with load(save_language_model(tmp_path, "mamba"), kind="logprob", quantization=quantization) as model:
            scores.append(model.score([("what is 2 + 2", "four")]).scores[0])
    assert 0 < abs(scores[1] / scores[0] - 1) < 0.01


def test_fp8_leaves_out_the_shapes_that_a_gpu_cannot_multiply():
    model, settings = variant("qwen3.5-moe"), EngineSettings("cpu", "bfloat16", quantization="fp8")
    loaded = load_weights(lambda **_: copy.deepcopy(model).to(torch.bfloat16), model.config, settings)
    left = {name.rpartition(".")[2] for name, layer in linear_layers(loaded) if type(layer) is not Fp8Linear}
    assert left == {"shared_expert_gate", "in_proj_a", "in_proj_b"}  # They have 1, 4 and 4 outputs.

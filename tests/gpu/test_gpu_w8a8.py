import numpy as np
import pytest
import torch

from rewardserve.models.engine.kernels.int8.portable import LibraryInt8Matmul
from tests.support.models.decoders import backbone_of, plain_states, random_tree, run_on, variant
from tests.support.models.int8 import SHAPES, check_matmul, check_triton


def test_the_triton_kernels_give_the_right_values():
    check_triton("cuda:0", "bfloat16")


@pytest.mark.parametrize("shape", SHAPES)
def test_cublas_takes_any_shape(shape):
    check_matmul(LibraryInt8Matmul(), "cuda", torch.bfloat16, *shape)


def test_a_model_runs_fused_on_them():
    model, sequences = variant("qwen3"), random_tree(0)
    backbone = backbone_of(model, "cuda", "bfloat16", quantization="w8a8")
    assert backbone.info.path == "fused"
    assert backbone.info.kernels["products"].startswith("int8, Triton")
    states, exact = np.concatenate(run_on(backbone, sequences).outputs), plain_states(model, sequences)
    assert np.linalg.norm(states - exact) < 0.07 * np.linalg.norm(exact)

import shutil

import pytest
import torch

from rewardserve.models.engine.attention import HeadShape
from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.kernels.portable import Kernels
from tests.support.kernels import RULES, check_attention, check_row_steps


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=["portable", "native"])
def kernels(request, dtype):
    if request.param == "portable":
        return Kernels()
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    return NativeKernels(dtype, 32)


@pytest.mark.parametrize("rule", RULES)
def test_attention(kernels, dtype, rule):
    check_attention(kernels, "cpu", dtype, RULES[rule])


@pytest.mark.parametrize("shape", [HeadShape(2, 2, 128), HeadShape(7, 1, 16)], ids=str)
def test_attention_in_other_head_shapes(kernels, dtype, shape):
    check_attention(kernels, "cpu", dtype, RULES["causal"], shape, longest_branch=400)


@pytest.mark.parametrize("width", [96, 20])
def test_row_steps(kernels, dtype, width):
    check_row_steps(kernels, "cpu", dtype, width)

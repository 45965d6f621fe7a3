import shutil

import pytest
import torch

from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.kernels.portable import Kernels
from rewardserve.models.engine.runners.attention import HeadShape
from rewardserve.models.engine.weights.prepacked import PrepackedLinear, round_rows, works_here
from tests.support.models.kernels import (
    RULES,
    SHAPE,
    check_attention,
    check_fixed_order_attention,
    check_matmul,
    check_row_steps,
)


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


@pytest.mark.parametrize("shape", [HeadShape(2, 2, 128), HeadShape(7, 1, 16), HeadShape(2, 1, 512)], ids=str)
def test_attention_in_other_head_shapes(kernels, dtype, shape):
    check_attention(kernels, "cpu", dtype, RULES["causal"], shape, longest_branch=400)


@pytest.mark.parametrize("width", [96, 20])
def test_row_steps(kernels, dtype, width):
    check_row_steps(kernels, "cpu", dtype, width)


@pytest.mark.parametrize("matmul", ["native", "oneDNN"])
@pytest.mark.parametrize(("rows", "width", "biased"), [(1, 7, True), (149, 901, True), (1100, 64, False)])
def test_matmuls(matmul, rows, width, biased):
    if not (shutil.which("c++") if matmul == "native" else works_here(torch.float32)):
        pytest.skip("not available here")
    linear = NativeKernels(torch.float32, 32).linear if matmul == "native" else PrepackedLinear
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(rows, width), torch.randn(448, width), torch.randn(448) * biased
    expected = inputs.double() @ weight.double().T + bias
    actual = linear(weight, bias if biased else None)(inputs)
    torch.testing.assert_close(actual.double(), expected, atol=2e-4, rtol=0)


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
@pytest.mark.parametrize("rule", RULES)
def test_the_native_kernels_sum_in_a_fixed_order(rule):
    kernels = NativeKernels(torch.float32, 32)
    check_fixed_order_attention(kernels, "cpu", torch.float32, RULES[rule], SHAPE, length=300)
    check_matmul(kernels, "cpu", torch.float32)


def test_onednn_is_shown_few_row_counts():
    assert all(round_rows(rows) >= rows for rows in range(1, 1025))
    assert len({round_rows(rows) for rows in range(1, 1025)}) < 50

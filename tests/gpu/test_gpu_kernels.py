import pytest
import torch

from rewardserve.models.engine.kernels import choose_kernels
from rewardserve.models.engine.kernels.flash import FlashKernels
from rewardserve.models.engine.kernels.portable import FP8
from rewardserve.models.engine.kernels.trials import long_run_candidates
from rewardserve.models.engine.runners.attention import HeadShape
from tests.support.models.kernels import (
    RULES,
    SHAPE,
    check_attention,
    check_fixed_order_attention,
    check_fused_matmuls,
    check_long_runs,
    check_matmul,
    check_row_steps,
)

CUDA = torch.device("cuda", 0)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def triton_kernels(dtype, head_width=32):
    notes = []
    kernels = choose_kernels(CUDA, dtype, head_width, notes)
    assert kernels.name == "Triton", notes
    return kernels


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_attention(dtype, rule):
    check_attention(triton_kernels(dtype), CUDA, dtype, RULES[rule])


@pytest.mark.parametrize(
    "shape", [HeadShape(8, 2, 128), HeadShape(7, 1, 80), HeadShape(2, 2, 256), HeadShape(4, 1, 512)], ids=str
)
def test_triton_attention_in_other_head_shapes(shape):
    kernels = triton_kernels(torch.bfloat16, shape.width)
    check_attention(kernels, CUDA, torch.bfloat16, RULES["causal"], shape, longest_branch=600)


@pytest.mark.parametrize("rule", RULES)
def test_flash_attention(rule, monkeypatch):
    monkeypatch.setattr("rewardserve.models.engine.kernels.flash._MOST_GATHERED_KEYS", 300)
    check_attention(FlashKernels(torch.float16, CUDA), CUDA, torch.float16, RULES[rule])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_row_steps(dtype):
    check_row_steps(triton_kernels(dtype), CUDA, dtype)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_with_a_fixed_order(dtype, rule):
    kernels = choose_kernels(CUDA, dtype, 32, notes := [], fixed_order=True)
    assert kernels.fixed_order, notes
    check_attention(kernels, CUDA, dtype, RULES[rule])
    check_fixed_order_attention(kernels, CUDA, dtype, RULES[rule], SHAPE, length=700)
    check_matmul(kernels, CUDA, dtype, rows=3000)


@pytest.mark.parametrize("candidate", range(4), ids=["wide tiles", "wider tiles", "flash", "cuDNN"])
def test_each_way_to_attend_to_long_runs(candidate):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs may lack the shared memory or the library, and the trial then drops it")
    kernels = triton_kernels(torch.bfloat16, 128)
    way = long_run_candidates(kernels, CUDA)[candidate]
    check_long_runs(kernels, way, CUDA, torch.bfloat16, HeadShape(4, 2, 128), stem=1700)


@pytest.mark.parametrize("head_width", [64, 128])
def test_matmuls_that_gate_and_rotate(head_width):
    check_fused_matmuls(
        triton_kernels(torch.bfloat16).fused_matmuls[0], CUDA, torch.bfloat16, 3000, head_width
    )


def test_fp8_rows_keep_three_bits_at_any_scale():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    rows = (
        torch.randn(4, 300, device=CUDA) * torch.tensor([[1e-3], [1], [1e4], [0]], device=CUDA)
    ).bfloat16()
    values, scales = triton_kernels(torch.bfloat16).downcast(rows, FP8)
    allowed = rows.float().abs() / 15.9 + rows.float().abs().amax(1, keepdim=True) * 1e-5
    assert ((values.float() * scales - rows.float()).abs() <= allowed).all()

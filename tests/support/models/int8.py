"""Checks of w8a8's kernels against the rotation as one matrix, in float64."""

import torch
from torch.nn import functional

from rewardserve.models.engine.kernels.int8.choice import require_exact
from rewardserve.models.engine.kernels.int8.rotation import narrow_weight
from rewardserve.models.engine.kernels.portable import Norm

SHAPES = [(1, 7, 1), (17, 100, 13), (150, 576, 200), (70, 2560, 31)]  # rows, inputs, outputs
_PADDED_AND_BLOCK = {
    **dict.fromkeys([1, 7], (64, 64)),
    100: (128, 128),
    576: (576, 64),
    1536: (1536, 512),
    2560: (2560, 512),
}


def with_outliers(rows, width):
    values = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))
    values[:, ::37] *= 20
    return values


def rotated(rows):
    padded, block = _PADDED_AND_BLOCK[rows.shape[1]]
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    rows = functional.pad(rows.cpu().double(), (0, padded - rows.shape[1]))
    return (rows.view(-1, block) @ torch.tensor(signs).double()).view(rows.shape)


def check_rows(narrowed, rows):
    exact = rotated(rows)
    step = exact.abs().amax(1, keepdim=True) / 127
    assert narrowed.values.dtype == torch.int8
    torch.testing.assert_close(narrowed.scales.cpu().double(), step, rtol=1e-4, atol=0)
    assert (narrowed.values.cpu() - exact / step).abs().max() < 0.501


def check_matmul(matmul, device, dtype, rows, width, outputs):
    inputs, weight = (
        with_outliers(rows, width).to(device, dtype),
        with_outliers(outputs, width).to(device) / 50,
    )
    bias, narrowed = torch.linspace(-1, 1, outputs, device=device), narrow_weight(weight)
    results = matmul(inputs, narrowed, bias, dtype)
    assert (results.dtype, results.shape, results.is_contiguous()) == (dtype, (rows, outputs), True)

    exact = rotated(inputs)
    step = exact.abs().amax(1, keepdim=True) / 127
    expected = (exact / step).round() * step @ (
        narrowed.values * narrowed.scales
    ).cpu().double().T + bias.cpu()
    errors = (results.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    # A value halfway between two steps may be rounded either way, so a few rows can differ by more.
    assert errors.median() < max(torch.finfo(dtype).eps, 1e-6)
    assert errors.max() < torch.finfo(dtype).eps + 2e-3
    unquantized = functional.linear(inputs.float(), weight, bias)
    assert (results - unquantized).norm() < 0.03 * unquantized.norm()


def check_triton(device, dtype):
    from rewardserve.models.engine.kernels.int8.triton_launch import TritonInt8Matmul
    from rewardserve.models.engine.kernels.triton_launch import TritonKernels

    device, dtype = torch.device(device), getattr(torch, dtype)
    kernels, matmul = TritonKernels(device, dtype, 32), TritonInt8Matmul(device)
    require_exact(matmul, device)
    for shape in SHAPES[:3]:
        check_matmul(matmul, device, dtype, *shape)
    for width in (100, 576, 1536):
        rows, update = with_outliers(3, width).to(device), with_outliers(3, width).flip(0).to(device, dtype)
        norm = Norm(torch.linspace(0.5, 2, width, device=device), 1e-6)
        normed = torch.rms_norm(rows + update, (width,), *norm)
        check_rows(kernels.add_and_norm(rows.clone(), update, norm, torch.int8), normed)
        gated = functional.silu(update.float()) * update.flip(1)
        check_rows(kernels.gate(torch.cat([update, update.flip(1)], 1), torch.int8), gated)
        rows[1, -1] = torch.nan
        assert kernels.downcast(rows, torch.int8).scales.isnan().flatten().tolist() == [False, True, False]

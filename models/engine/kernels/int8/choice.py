"""Picks the fastest w8a8 matmul that gives exact sums on a device."""

import functools
import logging
from collections.abc import Callable

import torch

from rewardserve.models.engine.kernels.int8.native import NativeInt8Matmul
from rewardserve.models.engine.kernels.int8.portable import Int8Matmul, LibraryInt8Matmul
from rewardserve.models.engine.kernels.int8.rotation import restore_inputs
from rewardserve.models.engine.kernels.portable import ScaledRows

logger = logging.getLogger(__name__)


@functools.cache
def choose_matmul(device: torch.device, width: int) -> Int8Matmul:
    """Chooses for narrowed rows of this width, as Triton compiles other code for each."""
    choices: dict[str, Callable[[], Int8Matmul]]
    if device.type == "cpu":
        choices = {"native": NativeInt8Matmul}
    else:
        choices = {"Triton": lambda: _triton_matmul(device), "cuBLAS": LibraryInt8Matmul}
    for name, build in choices.items():
        try:
            require_exact(matmul := build(), device, width)
            return matmul
        except Exception as error:  # a compiler can fail in any way
            logger.warning("w8a8 is slower at width %d, as the %s matmul failed: %s", width, name, error)
    return Int8Matmul()


def require_exact(matmul: Int8Matmul, device: torch.device, width: int = 512) -> None:
    """Raises ValueError unless the sums are right, also for the values at which an instruction saturates."""
    generator = torch.Generator().manual_seed(0)
    steps, weight = (torch.randint(-127, 128, (rows, width), generator=generator) for rows in (150, 300))
    steps[:, 0] = steps[0] = weight[0] = 127  # Every row's scale is then 1, and nothing is rounded.
    steps[1] = weight[1] = -127
    inputs = restore_inputs(ScaledRows(steps, torch.ones(1, 1)), width)
    narrowed = ScaledRows(weight.to(device, torch.int8), torch.ones(len(weight), 1, device=device))
    sums = matmul(inputs.to(device), narrowed, None, torch.float32).cpu()
    if not torch.allclose(sums, (steps.double() @ weight.double().T).float(), rtol=1e-6, atol=0):
        raise ValueError("its sums are wrong")


def _triton_matmul(device: torch.device) -> Int8Matmul:
    from rewardserve.models.engine.kernels.int8.triton_launch import TritonInt8Matmul

    return TritonInt8Matmul(device)

"""Picks the fastest kernels that work on a device."""

from collections.abc import Callable, Collection

import torch

from rewardserve.models.engine.kernels.flash import FlashKernels
from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.kernels.portable import Kernels


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    head_widths: int | Collection[int],
    notes: list[str],
    *,
    fixed_order: bool = False,
) -> Kernels:
    """Returns the first kernels that serve heads of all these widths. Notes why no faster ones do.

    With `fixed_order`, kernels that sum in a fixed order come first, although they may be slower.
    """
    widths = [head_widths] if isinstance(head_widths, int) else head_widths
    choices: dict[str, Callable[[], Kernels]] = {}
    if device.type == "cpu":
        choices["The native CPU kernels are"] = lambda: NativeKernels(dtype, *widths)
    else:
        if fixed_order:
            choices["The Triton kernels with a fixed order are"] = lambda: _triton_kernels(
                device, dtype, widths, True
            )
        choices["The Triton kernels are"] = lambda: _triton_kernels(device, dtype, widths, False)
        choices["Flash attention is"] = lambda: FlashKernels(dtype, device)
    for subject, build in choices.items():
        try:
            return build()
        except Exception as error:  # a compiler can fail in any way
            notes.append(f"{subject} not in use, so scoring is slower: {error}")
    return Kernels()


def _triton_kernels(
    device: torch.device, dtype: torch.dtype, head_widths: Collection[int], fixed_order: bool
) -> Kernels:
    from rewardserve.models.engine.kernels.triton_launch import FixedOrderTritonKernels, TritonKernels

    if not fixed_order:
        return TritonKernels(device, dtype, *head_widths)
    kernels = FixedOrderTritonKernels(device, dtype, *head_widths)
    kernels.confirm(device, dtype, max(head_widths))
    return kernels

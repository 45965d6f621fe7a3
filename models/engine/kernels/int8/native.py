"""Calls the w8a8 matmul of matmul.cpp."""

import os
from pathlib import Path

import torch
from torch import Tensor

from rewardserve.models.engine.kernels.int8.portable import Int8Matmul
from rewardserve.models.engine.kernels.int8.rotation import block_for
from rewardserve.models.engine.kernels.native import as_c, load_library
from rewardserve.models.engine.kernels.portable import Rows, ScaledRows


class NativeInt8Matmul(Int8Matmul):
    """Rotates, narrows and multiplies in one call. Raises OSError, with the reason, if it cannot be built."""

    name = "int8, native"

    def __init__(self) -> None:
        self._library = load_library(os.environ.get("CXX", "c++"), (Path(__file__).with_name("matmul.cpp"),))
        self._panel_rows: int = self._library.panel_rows()
        self._terms_per_lane: int = self._library.terms_per_lane()

    def __call__(self, inputs: Rows, weight: ScaledRows, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if isinstance(inputs, ScaledRows) or not len(inputs):
            return super().__call__(inputs, weight, bias, dtype)
        run_in = "bfloat16" if inputs.dtype == dtype == torch.bfloat16 else "float32"
        inputs = inputs.to(getattr(torch, run_in)).contiguous()
        (rows, width), (outputs, padded) = inputs.shape, weight.values.shape
        whole_rows = -(-rows // self._panel_rows) * self._panel_rows
        panels = torch.empty(whole_rows, padded // self._terms_per_lane, dtype=torch.int32)
        row_scales, results = torch.empty(whole_rows, dtype=torch.float32), inputs.new_empty(rows, outputs)
        tensors = (inputs, panels, row_scales, *weight, bias, results)
        sizes = (rows, width, padded, block_for(width), outputs, torch.get_num_threads())
        self._library[f"matmul_{run_in}"](*map(as_c, (*tensors, *sizes)))
        return results.to(dtype)

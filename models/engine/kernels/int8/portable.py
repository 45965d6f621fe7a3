"""The w8a8 matmul in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.models.engine.kernels.int8.rotation import narrow_inputs
from rewardserve.models.engine.kernels.portable import Rows, ScaledRows

_EXACT_TERMS = 1024  # float32 holds every sum of this many products of bytes
_LEAST_ROWS, _OUTPUT_STEP = 32, 8  # what cuBLAS needs


class Int8Matmul:
    """The reference, which runs on any device. Faster matmuls are subclasses, and give the same sums."""

    name = "int8 in float32, torch"
    narrows_as_kernels_do = False
    """True if it narrows with the code that the norm and the gate end in, so that its check covers them."""

    def __call__(self, inputs: Rows, weight: ScaledRows, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Multiplies rows, narrowed or not, by a narrowed weight. The bias is in float32."""
        rows = inputs if isinstance(inputs, ScaledRows) else narrow_inputs(inputs)
        outputs = (self._sums(rows.values, weight.values) * rows.scales).mul_(weight.scales.T)
        return (outputs if bias is None else outputs.add_(bias)).to(dtype)

    def _sums(self, rows: Tensor, weight: Tensor) -> Tensor:
        sums = rows.new_zeros(len(rows), len(weight), dtype=torch.int32)
        for left, right in zip(rows.split(_EXACT_TERMS, 1), weight.split(_EXACT_TERMS, 1), strict=True):
            sums += (left.float() @ right.float().T).int()
        return sums


class LibraryInt8Matmul(Int8Matmul):
    """Sums through torch's private int8 operator, which is cuBLAS on a GPU."""

    name = "int8, torch"

    def _sums(self, rows: Tensor, weight: Tensor) -> Tensor:
        left = _with_more_rows(rows, max(_LEAST_ROWS - len(rows), 0))
        right = _with_more_rows(weight, -len(weight) % _OUTPUT_STEP)
        return torch._int_mm(left, right.T)[: len(rows), : len(weight)]


def _with_more_rows(values: Tensor, count: int) -> Tensor:
    return functional.pad(values, (0, 0, 0, count)) if count else values

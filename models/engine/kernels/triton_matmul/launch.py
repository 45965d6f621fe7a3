"""Launches the matmuls of source.py."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewardserve.models.engine.kernels.portable import Norm, Prenormed, Rotation
from rewardserve.models.engine.kernels.triton_matmul import source


class MatmulTiling(NamedTuple):
    """The launch parameters of a matmul, and the matmuls that also do the step after them."""

    rows: int
    columns: int
    terms: int
    warps: int
    stages: int

    def added(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, norm: Norm
    ) -> Prenormed:
        outputs, width = weight.shape
        squares = residual.new_empty(len(residual), -(-outputs // self.columns))
        further = (residual, norm.weight, squares, width, outputs)
        values = _launch(source.added, inputs, weight, bias, further, outputs, self.columns, self)
        return Prenormed(values, squares, norm.eps)

    def gated(self, inputs: Tensor | Prenormed, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, width = len(weight) // 2, weight.shape[1]
        return _launch(source.gated, inputs, weight, bias, (width, outputs), outputs, self.columns // 2, self)

    def rotated(
        self,
        inputs: Tensor | Prenormed,
        weight: Tensor,
        bias: Tensor | None,
        query_heads: int,
        key_heads: int,
        by: Rotation,
        norms: tuple[Norm, Norm] | None,
    ) -> Tensor:
        """Fails to compile unless the heads' width is a power of two."""
        head_width = by.cos.shape[1]
        norming = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        further = (*by, *norming, query_heads, key_heads, weight.shape[1])
        tiling = self._replace(columns=head_width)
        heads = _launch(source.rotated, inputs, weight, bias, further, len(weight), head_width, tiling)
        return heads.view(len(heads), -1, head_width)


def usual_tiling(dtype: torch.dtype) -> MatmulTiling:
    """Returns tiles that fit the shared memory of any GPU from Ampere on. The batch has no say in them."""
    return MatmulTiling(64, 64, 32, 4, 2) if dtype == torch.float32 else MatmulTiling(128, 128, 64, 8, 3)


TILINGS_TO_TRY = (
    MatmulTiling(128, 128, 64, 8, 3),
    MatmulTiling(128, 256, 64, 8, 3),
    MatmulTiling(128, 128, 64, 4, 4),
)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tiling, (outputs, width) = usual_tiling(weight.dtype), weight.shape
    sizes = (width, outputs)
    return _launch(source.linear, inputs, weight, bias, sizes, outputs, tiling.columns, tiling)


def _launch(
    kernel: Any,
    inputs: Tensor | Prenormed,
    weight: Tensor,
    bias: Tensor | None,
    further: tuple[Any, ...],
    outputs: int,
    outputs_a_tile: int,
    tiling: MatmulTiling,
) -> Tensor:
    values, squares, eps = inputs if isinstance(inputs, Prenormed) else (inputs, None, 0.0)
    rows, parts = len(values), 0 if squares is None else squares.shape[1]
    results = values.new_empty(rows, outputs)
    programs = -(-rows // tiling.rows) * -(-outputs // outputs_a_tile)
    kernel[(programs,)](
        *(values.contiguous(), squares, eps, parts, weight, bias, results, rows, *further),
        *(tiling.rows, tiling.columns, tiling.terms),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return results

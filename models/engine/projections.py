"""Turns a model's linear layers into the fastest product for their weights and device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rewardserve.models.engine import prepacked
from rewardserve.models.engine.adapters import Adapters
from rewardserve.models.engine.kernels.portable import FP8, Kernels
from rewardserve.models.engine.quantization import Fp8Linear, RowScaledLinear
from rewardserve.models.engine.settings import EngineSettings

Projection = Callable[[Any], Tensor]
"""From [rows, inputs] in the projector's `input_dtype` to contiguous [rows, outputs] in the model's."""


class Projector:
    def __init__(self, settings: EngineSettings, kernels: Mapping[str, Kernels], adapters: Adapters) -> None:
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        self.input_dtype = FP8 if settings.quantization == "fp8" else self._dtype
        self._kernels = kernels
        self._adapters = adapters
        self._prepacked: dict[torch.Size, prepacked.PrepackedLinear] = {}
        # A choice made by the clock could differ between two starts, and the last bits with it.
        self._prepack = (
            settings.device == "cpu"
            and settings.quantization == "none"
            and prepacked.prepacking_pays(self._dtype, timed=not settings.deterministic)
        )

    @property
    def name(self) -> str:
        return "oneDNN, prepacked" if self._prepack else "torch"

    def round_rows(self, rows: int) -> int:
        return prepacked.round_rows(rows) if self._prepack else rows

    def join(self, layers: Sequence[Any]) -> Projection:
        """One product that gives the layers' outputs side by side."""
        return self._adapters.around(self._product(layers), layers)

    def _product(self, layers: Sequence[Any]) -> Projection:
        first = layers[0]
        if isinstance(first, RowScaledLinear):
            joined = type(first)(_join(layers, "values"), _join(layers, "scales"), _join_biases(layers))
            if isinstance(joined, Fp8Linear):
                joined.kernels = self._kernels[first.values.device.type]
            return joined
        if any(type(layer) is not nn.Linear for layer in layers):
            return lambda inputs: torch.cat([layer(inputs) for layer in layers], dim=-1).to(self._dtype)
        weight, bias = _join(layers, "weight"), _join_biases(layers)
        if not self._prepack:
            return partial(functional.linear, weight=weight, bias=bias)
        product = self._prepacked[weight.shape] = prepacked.PrepackedLinear(weight, bias)
        return product

    def warm_up(self) -> None:
        prepacked.warm_up(list(self._prepacked.values()), self._dtype)


def _join(layers: Sequence[Any], name: str) -> Tensor:
    return torch.cat([getattr(layer, name).detach() for layer in layers])


def _join_biases(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else _join(layers, "bias")

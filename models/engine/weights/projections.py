"""Turns a model's linear layers into the fastest matmul for their weights and device."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.kernels.int8.portable import Int8Matmul
from rewardserve.models.engine.kernels.native import NativeKernels
from rewardserve.models.engine.kernels.portable import FP8, Kernels
from rewardserve.models.engine.weights import prepacked
from rewardserve.models.engine.weights.adapters import Adapters
from rewardserve.models.engine.weights.quantization import Fp8Linear, RowScaledLinear, W8A8Linear
from rewardserve.models.engine.weights.trial import SpeedTrial

Projection = Callable[[Any], Tensor]
"""Maps [rows, inputs] in the model's dtype, or already narrowed, to contiguous [rows, outputs]."""
_Linear = Callable[[Tensor, Tensor | None], Projection]
_CLEARLY_SLOWER = 1.2


class Joined(NamedTuple):
    """A projection with its weights, if they are in floating point and torch multiplies them as they are."""

    project: Projection
    weight: Tensor | None = None
    bias: Tensor | None = None


class Projector:
    """Chooses a matmul implementation once, and builds every projection of a model with it."""

    def __init__(
        self,
        settings: EngineSettings,
        kernels: Mapping[str, Kernels],
        adapters: Adapters,
        fixed_order: bool = False,
    ) -> None:
        self.fixed_order = fixed_order
        """True while every projection is the kernels' own matmul, which sums in a fixed order."""
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        self.qkv_input_dtype = FP8 if settings.quantization == "fp8" else self._dtype
        """The dtype in which the projection to queries, keys and values takes its rows."""
        self._int8_matmuls: list[Int8Matmul] = []
        self._kernels = kernels
        self._adapters = adapters
        self._prepacked: dict[torch.Size, prepacked.PrepackedLinear] = {}
        self._name = "torch"
        self._dense: _Linear = _torch_linear
        if settings.device == "cpu":
            choices = self._cpu_matmuls(kernels["cpu"])
            # A choice made by the clock could differ between two starts, and the last bits with it.
            # Rounding to int8 would magnify those bits.
            fixed = settings.deterministic or settings.quantization == "w8a8"
            self._name = next(iter(choices)) if fixed else _fastest(choices, self._dtype)
            self._dense = choices[self._name]
            self._prepacked.clear()
        elif fixed_order:
            self._name, self._dense = "Triton", kernels["cuda"].linear
        if settings.quantization not in ("none", "w8a8"):
            self._name = "torch"
        self._trial = SpeedTrial(settings)

    @property
    def name(self) -> str:
        """Describes the matmuls of the projections built so far."""
        return "; otherwise ".join(dict.fromkeys([*(each.name for each in self._int8_matmuls), self._name]))

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype in which the MLP's projections take their rows, once they are all built."""
        checked = self._int8_matmuls and all(each.narrows_as_kernels_do for each in self._int8_matmuls)
        if checked and all(each.narrows_to_int8 for each in self._kernels.values()):
            return torch.int8
        return self.qkv_input_dtype

    def round_rows(self, rows: int) -> int:
        return prepacked.round_rows(rows) if self._prepacked else rows

    def join(self, layers: Sequence[Any]) -> Projection:
        """Returns one matmul that gives the layers' outputs side by side."""
        return self.join_openly(layers).project

    def join_openly(self, layers: Sequence[Any]) -> Joined:
        """Does as `join`, and shows the weights to a kernel that can do the next step in the same pass."""
        if all(type(layer) is nn.Linear for layer in layers):
            weight, bias = _join(layers, "weight"), _join_biases(layers)
            self.fixed_order = self.fixed_order and self._kernels[weight.device.type].can_multiply(weight)
            project = self._adapters.around(self._dense(weight, bias), layers)
            return Joined(project, weight, bias) if self._dense is _torch_linear else Joined(project)
        matmul, self.fixed_order = self._quantized_matmul(layers), False
        self._trial.add(matmul, layers)
        return Joined(self._adapters.around(matmul, layers))

    def is_adapted(self) -> bool:
        return self._adapters.active is not None

    def speed_notes(self) -> list[str]:
        """Times the quantized projections built so far, and says so if unquantized ones would be faster."""
        in_use = dict(self._prepacked)
        notes = self._trial.notes(lambda weight: self._dense(weight, None))
        self._prepacked = in_use
        return notes

    def _quantized_matmul(self, layers: Sequence[Any]) -> Projection:
        first = layers[0]
        if isinstance(first, RowScaledLinear):
            parts = _join(layers, "values"), _join(layers, "scales"), _join_biases(layers)
            joined = type(first)(*parts, first.in_features)
            if isinstance(joined, W8A8Linear):
                joined.output_dtype = self._dtype
                self._int8_matmuls.append(joined.matmul)
            if isinstance(joined, Fp8Linear):
                joined.kernels = self._kernels[first.values.device.type]
            return joined
        if len(layers) == 1:
            return lambda inputs: first(inputs).to(self._dtype)
        return lambda inputs: torch.cat([layer(inputs) for layer in layers], dim=-1).to(self._dtype)

    def _cpu_matmuls(self, kernels: Kernels) -> dict[str, _Linear]:
        """Returns the implementations that work here, the usually fastest first."""
        choices: dict[str, _Linear] = {}
        if isinstance(kernels, NativeKernels) and self._dtype == torch.float32:
            choices["native"] = partial(_native_linear, kernels)
        if prepacked.works_here(self._dtype):
            choices["oneDNN, prepacked"] = self._prepacked_linear
        return choices | {"torch": _torch_linear}

    def _prepacked_linear(self, weight: Tensor, bias: Tensor | None) -> Projection:
        matmul = self._prepacked[weight.shape] = prepacked.PrepackedLinear(weight, bias)
        return matmul

    def warm_up(self) -> None:
        prepacked.warm_up(list(self._prepacked.values()), self._dtype)


def _torch_linear(weight: Tensor, bias: Tensor | None) -> Projection:
    return partial(functional.linear, weight=weight, bias=bias)


def _native_linear(kernels: NativeKernels, weight: Tensor, bias: Tensor | None) -> Projection:
    return (kernels.linear if kernels.can_multiply(weight) else _torch_linear)(weight, bias)


def _fastest(choices: Mapping[str, _Linear], dtype: torch.dtype) -> str:
    """Names the first choice that is not clearly slower than another. They take turns, as speed wanders."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(rows, 768, generator=generator).to(dtype) for rows in (288, 1536))
    matmuls = {name: linear(weight, None) for name, linear in choices.items()}
    best = dict.fromkeys(matmuls, math.inf)
    for _ in range(6):
        for name, matmul in matmuls.items():
            start = time.perf_counter()
            matmul(inputs)
            best[name] = min(best[name], time.perf_counter() - start)
    return next(name for name in choices if best[name] <= _CLEARLY_SLOWER * min(best.values()))


def _join(layers: Sequence[Any], name: str) -> Tensor:
    return torch.cat([getattr(layer, name).detach() for layer in layers])


def _join_biases(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else _join(layers, "bias")

"""Times quantized projections against unquantized ones at the start, and warns if they are slower."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.kernels.trials import seconds_of
from rewardserve.models.engine.weights.quantization import ByteLinear, is_quantized, linear_layers

logger = logging.getLogger(__name__)

_Matmul = Callable[[Tensor], Tensor]
_ROWS = {"cpu": 256, "cuda": 2048}
_MOST_CPU_PRODUCTS = 2**32  # a larger projection is given fewer rows
_CALLS = {"cpu": 1, "cuda": 8}
_ROUNDS = 3


def _torch_linear(weight: Tensor) -> _Matmul:
    return partial(functional.linear, weight=weight)


class SpeedTrial:
    """Collects a model's quantized projections, and times one of each shape."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._samples: dict[tuple[int, int], tuple[_Matmul, torch.device]] = {}
        self._counts: Counter[tuple[int, int]] = Counter()

    @classmethod
    def of_layers(cls, model: nn.Module, settings: EngineSettings) -> "SpeedTrial":
        """Returns the trial of a model that runs its linear layers as they are."""
        trial = cls(settings)
        for _, layer in linear_layers(model):
            trial.add(layer, [layer])
        return trial

    def add(self, projection: _Matmul, layers: Sequence[Any]) -> None:
        """Counts a projection that gives these layers' outputs side by side, if any of them is quantized."""
        if quantized := next(filter(is_quantized, layers), None):
            shape = sum(layer.out_features for layer in layers), quantized.in_features
            device = getattr(quantized, "values" if isinstance(quantized, ByteLinear) else "weight").device
            self._samples.setdefault(shape, (projection, device))
            self._counts[shape] += 1

    def notes(self, dense: Callable[[Tensor], _Matmul] = _torch_linear) -> list[str]:
        """Runs the trial against the matmuls that `dense` builds. If they win, logs and returns a note."""
        if not self._samples or (speed := self._relative_speed(dense)) >= 1:
            return []
        asked = self._settings.quantization
        subject = "The checkpoint's quantization" if asked == "none" else asked
        note = (
            f"{subject} is slower than {self._settings.dtype} here, and saves only memory: in a short trial, "
            f"its projections ran at {math.floor(100 * speed) / 100:.2f} times the speed."
        )
        logger.warning(note)
        return [note]

    @torch.inference_mode()
    def _relative_speed(self, dense: Callable[[Tensor], _Matmul]) -> float:
        dtype, totals = getattr(torch, self._settings.dtype), [0.0, 0.0]
        for (outputs, width), (projection, device) in self._samples.items():
            rows = _ROWS[device.type]
            if device.type == "cpu":
                rows = max(min(rows, _MOST_CPU_PRODUCTS // (outputs * width)), 64)
            generator = torch.Generator(device).manual_seed(0)
            random = partial(torch.randn, generator=generator, dtype=dtype, device=device)
            inputs, sides = random(rows, width), (dense(random(outputs, width)), projection)
            rounds = [[_seconds(side, inputs) for side in sides] for _ in range(_ROUNDS)]
            for side, times in enumerate(zip(*rounds, strict=True)):
                totals[side] += min(times) / rows * self._counts[outputs, width]
        return totals[0] / totals[1]


def _seconds(projection: _Matmul, inputs: Tensor) -> float:
    with torch.cuda.device(inputs.device if inputs.is_cuda else -1):
        calls = _CALLS[inputs.device.type]
        return calls * seconds_of(partial(projection, inputs), inputs.device, calls)

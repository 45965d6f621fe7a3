"""Eight- and four-bit weights. With none of them does a score depend on the rest of its batch."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import BitsAndBytesConfig

from rewardserve.models.config.engine import Quantization
from rewardserve.models.engine.kernels.int8.choice import choose_matmul
from rewardserve.models.engine.kernels.int8.rotation import narrow_weight
from rewardserve.models.engine.kernels.portable import FP8, FP8_MAX, Kernels, Rows, ScaledRows

HEAD_MODULES = (
    "classification_head",
    "classifier",
    "lm_head",
    "logits_proj",
    "pooler",
    "pre_classifier",
    "score",
)
"""The names that transformers gives to the layers above the backbone. They stay in floating point."""
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value", "query", "key", "value")


def bitsandbytes_config(quantization: str, dtype: torch.dtype, spared: Sequence[str]) -> Any:
    if quantization != "int8":
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=list(spared),
        )
    # It would otherwise announce, on every matmul, that it narrows its inputs.
    warnings.filterwarnings("ignore", "MatMul8bitLt: inputs will be cast")
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    # Above threshold 0, outlier columns are picked across the whole batch.
    return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, llm_int8_skip_modules=list(spared))


class ByteLinear(nn.Module):
    """A linear layer whose weight is stored as 8-bit values and their scales."""

    def __init__(self, values: Tensor, scales: Tensor, bias: Tensor | None, in_features: int) -> None:
        super().__init__()
        self.values = values
        self.scales = scales
        self.bias = bias
        self.out_features, self.in_features = len(values), in_features


class SavedLinear(ByteLinear):
    """Keeps a weight as its checkpoint saved it, and widens it to `dtype` for each matmul.

    `scales` is [outputs, groups], where a group is `group_width` inputs.
    """

    def __init__(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, group_width: int, dtype: torch.dtype
    ) -> None:
        super().__init__(values, scales, bias, values.shape[1])
        self._group_width = group_width
        self._dtype = dtype

    @property
    def weight(self) -> Tensor:
        return widened(self.values, self.scales, self._group_width, self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)

    def as_linear(self) -> nn.Linear:
        """Returns the layer with its weight widened for good."""
        layer: Any = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight, requires_grad=False), self.bias
        return cast(nn.Linear, layer)


def widened(values: Tensor, scales: Tensor, group_width: int, dtype: torch.dtype) -> Tensor:
    """Multiplies each group of a row's bytes by its float32 scale. The last group may be short."""
    weight = values.to(dtype, copy=True)  # Every float dtype holds a byte's value exactly.
    whole = values.shape[-1] // group_width
    weight[..., : whole * group_width].unflatten(-1, (whole, group_width)).mul_(scales[..., :whole, None])
    weight[..., whole * group_width :].mul_(scales[..., -1:])
    return weight


class RowScaledLinear(ByteLinear):
    """Eight-bit weights with one scale for each output."""

    storage: torch.dtype
    largest: float
    spares: tuple[str, ...] = ("dt_proj",)  # Mamba multiplies by this one's weight without calling it.
    """The names of the backbone's layers that are left as they are."""
    size_step = 1
    """The matmul needs both sides of a weight to be multiples of this."""

    @classmethod
    def takes(cls, name: str, shape: Sequence[int]) -> bool:
        """Tells whether to quantize the backbone's layer that has this name, and a weight of this shape."""
        return name.rpartition(".")[2] not in cls.spares and not any(size % cls.size_step for size in shape)

    @classmethod
    def quantize(cls, layer: Any) -> "RowScaledLinear":
        bias = None if layer.bias is None else layer.bias.detach()
        return cls(*cls._narrow(layer), bias, layer.in_features)

    @classmethod
    def _narrow(cls, layer: Any) -> tuple[Tensor, Tensor]:
        if (
            isinstance(layer, SavedLinear)
            and layer.values.dtype == cls.storage
            and layer.scales.shape[1] == 1
        ):
            return layer.values.detach(), layer.scales.detach()[:, 0]
        weight = layer.weight.detach().float()
        scales = weight.abs().amax(1).clamp_min(1e-12) / cls.largest
        values = weight / scales[:, None]
        return (values if cls.storage.is_floating_point else values.round()).to(cls.storage), scales


class Int8WeightsLinear(RowScaledLinear):
    """Stores int8 weights to save memory. The matmul itself runs in the model's dtype."""

    storage = torch.int8
    largest = 127.0

    def forward(self, inputs: Tensor) -> Tensor:
        weight = torch.empty_like(self.values, dtype=inputs.dtype)
        return functional.linear(inputs, torch.mul(self.values, self.scales[:, None], out=weight), self.bias)


class Fp8Linear(RowScaledLinear):
    """Multiplies fp8 weights by fp8 activations."""

    storage = FP8
    largest = FP8_MAX
    size_step = 16
    kernels = Kernels()

    def forward(self, inputs: Rows) -> Tensor:
        if isinstance(inputs, ScaledRows):
            return self._multiply(inputs)
        cast = self.kernels.downcast(inputs.flatten(0, -2).contiguous(), FP8)
        assert isinstance(cast, ScaledRows)
        return self._multiply(cast).view(*inputs.shape[:-1], -1)

    def _multiply(self, rows: ScaledRows) -> Tensor:
        return torch._scaled_mm(
            rows.values,
            self.values.T,
            rows.scales,
            self.scales[None],
            bias=self.bias,
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )


class W8A8Linear(RowScaledLinear):
    """Multiplies int8 weights by int8 activations, after a Hadamard rotation of both."""

    spares = (*RowScaledLinear.spares, *_ATTENTION_INPUTS)  # For their work, they add the most error.

    def __init__(self, values: Tensor, scales: Tensor, bias: Tensor | None, in_features: int) -> None:
        super().__init__(values, scales, None if bias is None else bias.float(), in_features)
        self.matmul = choose_matmul(values.device, values.shape[1])
        self.output_dtype: torch.dtype | None = None
        """Has to be set if the inputs come narrowed, as they then no longer show the model's dtype."""

    @classmethod
    def _narrow(cls, layer: Any) -> tuple[Tensor, Tensor]:
        return narrow_weight(layer.weight.detach())

    def forward(self, inputs: Rows) -> Tensor:
        weight = ScaledRows(self.values, self.scales)
        if isinstance(inputs, ScaledRows):
            assert self.output_dtype is not None
            return self.matmul(inputs, weight, self.bias, self.output_dtype)
        outputs = self.matmul(inputs.reshape(-1, self.in_features), weight, self.bias, inputs.dtype)
        return outputs.view(*inputs.shape[:-1], self.out_features)


def linear_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """Lists the layers that only multiply by a weight and add a bias."""
    layers = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear | ByteLinear)]
    return [(name, layer) for name, layer in layers if not _does_more(type(layer))]


def _does_more(layer_class: type[Any]) -> bool:
    """Tests for an architecture's own subclass, such as PhiMoE's router. Falcon's is only a product."""
    is_own = layer_class.__module__.startswith("transformers.models.")
    return is_own and layer_class.__name__ != "FalconLinear"


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, ByteLinear) or type(layer).__module__.startswith("bitsandbytes")


ROW_SCALED: dict[Quantization, type[RowScaledLinear]] = {
    "int8-weights": Int8WeightsLinear,
    "fp8": Fp8Linear,
    "w8a8": W8A8Linear,
}

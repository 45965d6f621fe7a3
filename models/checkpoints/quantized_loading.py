"""Builds a model from a checkpoint that may have been saved quantized."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AutoHfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.hub import first_line
from rewardserve.models.checkpoints.pretrained import build_skeleton, load_strictly
from rewardserve.models.checkpoints.quantized_weights import QuantizedWeight, ScaledWeight
from rewardserve.models.checkpoints.tensors import MappedFiles
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.weights.quantization import (
    HEAD_MODULES,
    SavedLinear,
    bitsandbytes_config,
    linear_layers,
)

_METHOD = "rewardserve-scaled"


def load_saved(
    model_class: Any,
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    keep_quantized: bool = False,
    **given: Any,
) -> PreTrainedModel:
    """Calls `load_strictly`, with the weights of any format that is read here. It may change the config.

    All weights are widened to floating point, unless `keep_quantized` spares the backbone's linear layers.
    """
    saved = checkpoint.saved_format
    if saved and saved.layout == "foreign":
        _require_library(checkpoint, config, saved.name, given.get("device_map"))
    elif saved:
        _undeclare(config)
    if saved is None or saved.layout == "foreign" or "state_dict" in given:
        return load_strictly(model_class, checkpoint.folder, config=config, **given)

    skeleton = build_skeleton(model_class, config, checkpoint)
    config = config if type(config) is type(skeleton.config) else config.get_text_config()
    dtype = given["dtype"] if isinstance(given.get("dtype"), torch.dtype) else _own_dtype(config)
    kept = _backbone_layers(checkpoint, skeleton) if keep_quantized else {}
    files, kept_names = MappedFiles(), {weight.name for weight in kept.values()}
    state = {
        name: each.widened(files, dtype) if isinstance(each, QuantizedWeight) else each.mapped(files)
        for name, each in checkpoint.tensors.items()
        if name not in kept_names
    }
    if kept and saved.layout == "bitsandbytes":
        spared = [f"{re.escape(name)}$" for name, _ in linear_layers(skeleton) if name not in kept]
        config.quantization_config = bitsandbytes_config(saved.name, dtype, spared).to_dict()
        given.pop("quantization_config", None)
        state |= {name: part for weight in kept.values() for name, part in weight.as_stored(files).items()}
    elif kept:
        config.quantization_config = _keep_scaled(kept, files, state)
    given |= {"config": config, "dtype": dtype, "state_dict": state}
    model = load_strictly(type(skeleton), checkpoint.folder, **given)
    if model.can_generate() and (checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(
            checkpoint.folder
        )  # It has the stop tokens.
    return model


def _undeclare(config: PreTrainedConfig) -> None:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)


def _own_dtype(config: PreTrainedConfig) -> torch.dtype:
    return config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32


def _require_library(checkpoint: Checkpoint, config: PreTrainedConfig, name: str, device_map: Any) -> None:
    """Refuses a format that cannot run here. Given an unknown one, transformers would only warn."""
    declared = getattr(config, "quantization_config", None) or config.get_text_config().quantization_config
    try:
        quantizer = AutoHfQuantizer.from_config(dict(declared), pre_quantized=True)
        quantizer.validate_environment(device_map=device_map, weights_only=True)
    except Exception as error:  # Each format complains in its own way.
        reason = first_line(error).partition(" - supported types")[0]
        raise LoadError(
            f"{checkpoint} was saved quantized as {name}, which cannot be loaded here: {reason}"
        ) from error


def _backbone_layers(checkpoint: Checkpoint, skeleton: PreTrainedModel) -> dict[str, QuantizedWeight]:
    """Finds the quantized weights of linear layers below the head, by the layers' names in the model."""
    wrappers = {skeleton.base_model_prefix, "model", "language_model"}

    def unwrapped(name: str) -> tuple[str, ...]:
        """Drops the parts of a name that transformers adds, removes or reorders as it loads."""
        return tuple(part for part in name.split(".") if part not in wrappers)

    tensors = {unwrapped(name): each for name, each in checkpoint.tensors.items()}
    backbone, layers = set(skeleton.base_model.modules()), {}
    for name, layer in skeleton.named_modules():
        if type(layer) is nn.Linear and layer in backbone and not set(name.split(".")) & set(HEAD_MODULES):
            stored = tensors.get(unwrapped(f"{name}.weight"))
            if isinstance(stored, QuantizedWeight) and stored.shape == layer.weight.shape:
                layers[name] = stored
    return layers


def _keep_scaled(kept: Mapping[str, QuantizedWeight], files: MappedFiles, state: dict[str, Any]) -> Any:
    """Adds the layers' bytes and scales to `state`, and returns the config that makes room for them."""
    layers = {}
    for name, weight in kept.items():
        assert isinstance(weight, ScaledWeight)
        values, scales = weight.values_and_scales(files)
        stem = weight.name.removesuffix("weight")
        state[f"{stem}values"], state[f"{stem}scales"] = values, scales
        layers[name] = [str(values.dtype).removeprefix("torch."), weight.block[1]]
    return {"quant_method": _METHOD, "layers": layers}


@register_quantization_config(_METHOD)
class _ScaledConfig(QuantizationConfigMixin):
    def __init__(self, layers: Mapping[str, tuple[str, int]], **_: Any) -> None:
        self.quant_method: Any = _METHOD
        self.layers = layers
        """Each kept layer's dtype, and how many inputs share a scale."""


@register_quantizer(_METHOD)
class _ScaledQuantizer(HfQuantizer):
    """Swaps in `SavedLinear` before transformers places the weights, so that no device holds them wide."""

    quantization_config: _ScaledConfig
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name, (storage, group_width) in self.quantization_config.layers.items():
            layer = model.get_submodule(name)
            outputs, inputs = layer.weight.shape
            values = _placeholder(outputs, inputs, getattr(torch, storage))
            scales = _placeholder(outputs, -(-inputs // group_width), torch.float32)
            model.set_submodule(
                name, SavedLinear(values, scales, layer.bias, group_width, layer.weight.dtype)
            )


def _placeholder(rows: int, columns: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns, dtype=dtype, device="meta"), requires_grad=False)

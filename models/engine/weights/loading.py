"""Puts a model's weights on their devices, quantized as asked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.watchdog import progressed
from rewardserve.models.engine.hardware import devices_of
from rewardserve.models.engine.saved_format import SavedFormat, saved_format
from rewardserve.models.engine.weights.quantization import (
    HEAD_MODULES,
    ROW_SCALED,
    RowScaledLinear,
    SavedLinear,
    bitsandbytes_config,
    is_quantized,
    linear_layers,
)

ModelLoader = Callable[..., PreTrainedModel]
"""A function that loads a model, given keyword arguments of `from_pretrained`.

For a quantized checkpoint it also takes `keep_quantized`. Without it, weights are widened.
"""


def load_weights(loader: ModelLoader, config: PretrainedConfig, settings: EngineSettings) -> PreTrainedModel:
    dtype = getattr(torch, settings.dtype)
    arguments: dict[str, Any] = {"dtype": dtype, **_placement(settings)}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"  # the default one can leave the cap out
    if keeps_saved_format(saved_format(config), settings):
        arguments["keep_quantized"] = True
    if settings.quantization in ("int8", "nf4"):
        # Jamba and Falcon-Mamba can call a layer of bitsandbytes where Mamba would read its weight.
        names = (*HEAD_MODULES, *(RowScaledLinear.spares if config.model_type == "mamba" else ()))
        spared = [rf"(.*\.)?{name}(\..*)?$" for name in names]
        arguments["quantization_config"] = bitsandbytes_config(settings.quantization, dtype, spared)
    model: PreTrainedModel = loader(**arguments).eval().requires_grad_(False)
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()) and settings.device != "cpu":
        raise LoadError(f"the model does not fit on {settings.gpus} GPUs: give it more, or quantize it")
    if quantized_class := ROW_SCALED.get(settings.quantization):
        _quantize(model, quantized_class)
    if settings.quantization != "none":
        _check_quantized(model, settings)
    _detach_from_files(model)
    _report_progress(model)
    return model


def _quantize(model: PreTrainedModel, quantized_class: type[RowScaledLinear]) -> None:
    # The list holds only names, so that each layer is freed as soon as it is replaced.
    for name in [name for name, _ in linear_layers(model) if not _is_head(model, name)]:
        layer: Any = model.get_submodule(name)
        if quantized_class.takes(name, (layer.out_features, layer.in_features)):
            model.set_submodule(name, quantized_class.quantize(layer))
        elif isinstance(layer, SavedLinear):
            model.set_submodule(name, layer.as_linear())


def _detach_from_files(model: nn.Module) -> None:
    """Copies the memory-mapped weights, which would change when a trainer overwrites the checkpoint."""
    for module in model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
            if isinstance(tensor, torch.Tensor) and not tensor.untyped_storage().resizable():
                tensor.data = tensor.data.clone()


def keeps_saved_format(saved: SavedFormat | None, settings: EngineSettings) -> bool:
    """Tells whether to load a checkpoint's quantized layers as they are, or else widen them all first."""
    if saved is None or saved.layout in ("foreign", "mxfp4"):
        return False
    if saved.layout == "bitsandbytes":
        return settings.quantization in ("none", saved.name)
    # A CPU would spend longer on widening a weight for each batch than on multiplying by it.
    return settings.quantization in ROW_SCALED or (
        settings.quantization == "none" and settings.device != "cpu"
    )


def _report_progress(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            for layer in module.children():
                layer.register_forward_hook(progressed)


def _placement(settings: EngineSettings) -> dict[str, Any]:
    devices = devices_of(settings)
    if len(devices) == 1:
        return {"device_map": {"": devices[0]}}
    free = {device.index: torch.cuda.mem_get_info(device)[0] for device in devices}
    return {"device_map": "balanced", "max_memory": free}


def _is_head(model: PreTrainedModel, name: str) -> bool:
    outside_backbone = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
    return outside_backbone or any(part in HEAD_MODULES for part in name.split("."))


def _check_quantized(model: PreTrainedModel, settings: EngineSettings) -> None:
    quantized = [name for name, layer in linear_layers(model) if is_quantized(layer)]
    if not quantized:
        raise LoadError(f"this model has no layer that {settings.quantization} can quantize")
    if heads := [name for name in quantized if _is_head(model, name)]:
        raise LoadError(
            f"{settings.quantization} would quantize the head ({', '.join(heads)}); load it without"
        )

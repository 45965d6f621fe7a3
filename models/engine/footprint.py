"""Estimates the memory that a model will take, to keep it within a bound or beside another model."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from transformers import PretrainedConfig

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine import hardware
from rewardserve.models.engine.saved_format import saved_format
from rewardserve.models.engine.weights.loading import keeps_saved_format
from rewardserve.models.engine.weights.quantization import ROW_SCALED, RowScaledLinear

_MIB = 2**20
_QUANTIZED_BYTES = {"nf4": 0.57, "fp4": 0.57}
"""The bytes of one quantized weight with its scales, where that is not 1."""
_CONTEXT_BYTES = 768 * _MIB
"""CUDA's context, its libraries and their workspaces."""
_GRAPH_TOKENS = 2048
"""CUDA graphs keep the activations of their largest batch."""
_LEAST_BATCH_TOKENS = 256
_SHARE_FOR_WEIGHTS = 0.8
"""The rest of the free memory is left for the batches of both models."""


Shapes = Mapping[str, Sequence[int]]
"""The unquantized shape of each of a checkpoint's tensors, by name."""


def weight_bytes(shapes: Shapes, config: PretrainedConfig, settings: EngineSettings) -> int:
    """Estimates the size of a checkpoint's tensors once they are loaded."""
    wide, quantization = getattr(torch, settings.dtype).itemsize, settings.quantization
    saved = saved_format(config)
    if saved and quantization == "none" and keeps_saved_format(saved, settings):
        narrow = _QUANTIZED_BYTES.get(saved.name, 1)
    else:
        narrow = wide if quantization == "none" else _QUANTIZED_BYTES.get(quantization, 1)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    takes = ROW_SCALED.get(quantization, RowScaledLinear).takes

    def size(name: str, shape: Sequence[int]) -> float:
        is_linear = len(shape) == 2 and shape[0] != vocabulary and ".experts." not in name
        return math.prod(shape) * (
            narrow if is_linear and takes(name.removesuffix(".weight"), shape) else wide
        )

    return math.ceil(sum(itertools.starmap(size, shapes.items())))


def loading_bytes(shapes: Shapes, config: PretrainedConfig, settings: EngineSettings) -> int:
    """Estimates the most that the tensors take while they load, as some quantizations come only after."""
    as_loaded = replace(settings, quantization="none") if settings.quantization in ROW_SCALED else settings
    return max(weight_bytes(shapes, config, each) for each in (settings, as_loaded))


def require_room(needed: int, settings: EngineSettings, *, while_serving: bool) -> None:
    """Refuses a model before loading it runs the device out of memory, which others would suffer too.

    While other models serve, it may take only most of this process's share of what is free.
    """
    devices = hardware.devices_of(settings)
    if while_serving:
        room = _SHARE_FOR_WEIGHTS * sum(map(hardware.free_bytes, devices))
    else:
        room = sum(map(_all_free_bytes, devices))
    if needed > room:
        raise LoadError(
            f"it does not fit in memory: it takes {needed / _MIB:,.0f} MiB, and there is room for "
            f"{room / _MIB:,.0f} MiB on {settings.device}"
        )


def within_bound(settings: EngineSettings, config: PretrainedConfig, weights: int) -> EngineSettings:
    """Sizes the batch and the prefix cache, unless they are set, so that all stays within `gpu_memory_mb`."""
    if settings.gpu_memory_mb is None or settings.device == "cpu":
        return settings
    a_token = hardware.activation_bytes(config)
    fixed = weights // settings.gpus + _CONTEXT_BYTES + _GRAPH_TOKENS * a_token
    room = settings.gpu_memory_mb * _MIB - fixed
    set_cache = (settings.prefix_cache_mb or 0) * _MIB // settings.gpus
    for_batch = room // 2 if settings.prefix_cache_mb is None else room - set_cache
    batch = settings.max_batch_tokens or max(
        _LEAST_BATCH_TOKENS, min(hardware.batch_tokens(settings, config), for_batch // a_token)
    )
    if (left := room - batch * a_token) < set_cache:
        least = math.ceil((fixed + batch * a_token + set_cache) / _MIB)
        raise LoadError(
            f"gpu_memory_mb is {settings.gpu_memory_mb}, but this model needs {least} with these settings; "
            "raise it, quantize the model, or lower max_batch_tokens or prefix_cache_mb"
        )
    if settings.prefix_cache_mb is None:
        usual = min(map(hardware.spare_bytes, hardware.devices_of(settings)))
        settings = replace(settings, prefix_cache_mb=min(left * settings.gpus, usual) // _MIB)
    return replace(settings, max_batch_tokens=batch)


def _all_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    import psutil  # not needed on a GPU

    return int(psutil.virtual_memory().available)

"""Estimates the memory that a model will take, to keep it within a bound or beside another model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from transformers import PretrainedConfig

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine import hardware

_MIB = 2**20
_QUANTIZED_BYTES = {"nf4": 0.57}
"""The bytes of one quantized weight with its scales, where that is not 1."""
_CONTEXT_BYTES = 768 * _MIB
"""CUDA's context, its libraries and their workspaces."""
_GRAPH_TOKENS = 2048
"""CUDA graphs keep the activations of their largest batch."""
_LEAST_BATCH_TOKENS = 256
_SHARE_FOR_WEIGHTS = 0.8
"""The rest of the free memory is left for the batches of both models."""


def weight_bytes(shapes: Iterable[Sequence[int]], config: PretrainedConfig, settings: EngineSettings) -> int:
    """Estimates the size of a checkpoint's tensors once they are loaded."""
    width = getattr(torch, settings.dtype).itemsize
    narrow = width if settings.quantization == "none" else _QUANTIZED_BYTES.get(settings.quantization, 1)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    return math.ceil(
        sum(
            math.prod(shape) * (narrow if len(shape) > 1 and shape[0] != vocabulary else width)
            for shape in shapes
        )
    )


def require_room(weights: int, settings: EngineSettings, *, while_serving: bool) -> None:
    """Refuses weights before loading them runs the device out of memory, which others would suffer too.

    While other models serve, the weights may take only most of this process's share of what is free.
    """
    devices = hardware.devices_of(settings)
    if while_serving:
        room = _SHARE_FOR_WEIGHTS * sum(map(hardware.free_bytes, devices))
    else:
        room = sum(map(_all_free_bytes, devices))
    if weights > room:
        raise LoadError(
            f"it does not fit in memory: its weights take {weights / _MIB:,.0f} MiB, and there is room for "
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

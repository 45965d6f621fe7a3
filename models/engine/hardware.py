"""Finds the devices, dtypes and memory that this machine offers, and sizes batches and caches to them."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PretrainedConfig

from rewardserve.models.config.engine import DType, EngineSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.saved_format import with_saved_format

_FP8_CAPABILITY = (8, 9)
_CPU_BATCH_TOKENS = 1024  # larger batches fall out of the processor's caches and are no faster
_GPU_BATCH_TOKENS = 16384
_CACHED_TOKENS = {"cpu": 32768, "cuda": 262144}
_SHARE_OF_FREE_MEMORY = 0.25
_memory_shares = {"cpu": 1.0, "cuda": 1.0}


def share_memory(host: float, gpu: float) -> None:
    """Sets this process's share of host and of GPU memory, when other replicas use the rest."""
    _memory_shares.update(cpu=host, cuda=gpu)


def resolve_settings(settings: EngineSettings, config: PretrainedConfig) -> EngineSettings:
    """Replaces an `auto` device and dtype with real ones, and refuses what this machine cannot do."""
    settings = with_saved_format(settings, config)
    device = _resolve_device(settings)
    dtype = _native_dtype(config, device) if settings.dtype == "auto" else settings.dtype
    if settings.quantization == "fp8":
        if device == "cpu" or torch.cuda.get_device_capability(device) < _FP8_CAPABILITY:
            raise LoadError("fp8 needs an NVIDIA GPU of compute capability 8.9 or more; try int8-weights")
        if settings.dtype not in ("auto", "bfloat16"):
            raise LoadError(f"fp8 works with dtype bfloat16, not {settings.dtype}")
        dtype = "bfloat16"
    return replace(settings, device=device, dtype=dtype)


def _resolve_device(settings: EngineSettings) -> str:
    gpus = torch.cuda.device_count()
    device = settings.device
    if device == "auto":
        device = "cuda" if gpus or settings.gpus > 1 else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise LoadError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if device == "cpu" and settings.gpus > 1:
        raise LoadError(f"{settings.gpus} GPUs were asked for, but the device is cpu")
    needed = (torch.device(device).index or 0) + settings.gpus
    if device != "cpu" and needed > gpus:
        raise LoadError(f"device {device} needs {needed} NVIDIA GPU(s), and torch sees {gpus}")
    return device


def _native_dtype(config: PretrainedConfig, device: str) -> DType:
    stored = str(config.dtype).removeprefix("torch.")
    if stored == "bfloat16" and _runs_bfloat16(device):
        return "bfloat16"
    return "float16" if stored == "float16" and device != "cpu" else "float32"


def _runs_bfloat16(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def devices_of(settings: EngineSettings) -> list[torch.device]:
    if settings.device == "cpu":
        return [torch.device("cpu")]
    first = torch.device(settings.device).index or 0
    return [torch.device("cuda", first + offset) for offset in range(settings.gpus)]


def upload(values: Ints, device: torch.device) -> torch.Tensor:
    """Copies to a device through pinned memory, as any other copy to a GPU waits for earlier work."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def spare_bytes(device: torch.device) -> int:
    """Returns the share of free memory that one use may take, so that some is left for others."""
    return int(free_bytes(device) * _SHARE_OF_FREE_MEMORY)


def free_bytes(device: torch.device) -> int:
    """Returns this process's share of the device's free memory."""
    if device.type == "cpu":
        return int(_free_host_bytes() * _memory_shares["cpu"])
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0] * _memory_shares["cuda"])


def _free_host_bytes() -> int:
    import psutil  # not needed on a GPU, where the engine runs on torch and transformers alone

    free = psutil.virtual_memory().available
    if limit := container_memory_limit():
        free = min(free, max(limit - psutil.Process().memory_info().rss, 0))
    return free


def container_memory_limit() -> int | None:
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # by cgroup version
        with suppress(OSError, ValueError):
            return int(Path("/sys/fs/cgroup", file).read_text())
    return None


def batch_tokens(settings: EngineSettings, config: PretrainedConfig) -> int:
    """Returns the most tokens to compute in one batch."""
    if settings.max_batch_tokens:
        return settings.max_batch_tokens
    if settings.device == "cpu":
        return _CPU_BATCH_TOKENS
    spare = min(map(spare_bytes, devices_of(settings)))
    return max(256, min(_GPU_BATCH_TOKENS, spare // activation_bytes(config)))


def activation_bytes(config: PretrainedConfig) -> int:
    """Returns the size of one token's activations in a layer, were they all float32."""
    text = config.get_text_config()
    hidden = getattr(text, "hidden_size", 1024)
    widest = getattr(text, "intermediate_size", None) or 4 * hidden
    return 4 * (3 * widest + 6 * hidden)


def graph_tokens(settings: EngineSettings, config: PretrainedConfig, budget: int) -> int:
    """Returns the largest batch whose CUDA graph can keep its memory, and leave room for any other batch."""
    if settings.gpu_memory_mb:
        return 0
    fitting = min(map(free_bytes, devices_of(settings))) // activation_bytes(config)
    return min(budget, int(max(fitting - budget, 0) * _SHARE_OF_FREE_MEMORY))


def held_tokens(settings: EngineSettings, bytes_per_token: int) -> int:
    """Returns how many tokens the prefix cache may grow to, for sequences that are run in pieces."""
    if settings.gpu_memory_mb is not None and settings.device != "cpu":
        return 0
    return 2 * min(map(spare_bytes, devices_of(settings))) // bytes_per_token


def cached_tokens(settings: EngineSettings, bytes_per_token: int) -> int:
    """Returns how many tokens the prefix cache holds."""
    if settings.prefix_cache_mb is not None:
        return settings.prefix_cache_mb * 2**20 // bytes_per_token
    devices = devices_of(settings)
    return min(_CACHED_TOKENS[devices[0].type], min(map(spare_bytes, devices)) // bytes_per_token)

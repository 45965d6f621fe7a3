"""The settings of the engine that runs a backbone."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rewardserve.models.core.records import Count, Record, at_least

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["none", "int8", "nf4", "int8-weights", "fp8", "w8a8"]


@dataclass(frozen=True)
class EngineSettings(Record):
    """How a backbone is run. Models share a backbone's weights only if they agree on all of these."""

    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one. `cuda:N` reserves N + 1 GPUs."""
    dtype: DType = "auto"
    """`auto` is the checkpoint's dtype where the hardware runs it natively, and otherwise `float32`."""
    quantization: Quantization = "none"
    """How the weights are quantized. `none` runs them as they were saved. `rewardserve check` measures it."""
    gpus: Count = 1
    """How many GPUs the layers are spread over. Its flag is `--gpus-per-replica`."""
    max_batch_tokens: Count | None = None
    """The most tokens that one batch computes. By default it is sized for the device."""
    prefix_cache_mb: Annotated[int, at_least(0)] | None = None
    """Memory for recent prompts' keys and values. By default it is sized from free memory; 0 turns it off."""
    gpu_memory_mb: Count | None = None
    """The memory that the model may take on each GPU, in MiB. Batches and the prefix cache are sized to fit.
    """
    deterministic: bool = False
    """Gives bit-identical scores whatever else is being scored. Some models give up batching for it."""
    kernel_trials: bool = True
    """Times further kernels at the start, and keeps the faster ones. Turn it off if one fails on your GPU."""

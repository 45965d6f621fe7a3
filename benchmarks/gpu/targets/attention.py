"""One layer's causal attention over a long input, beside each of torch's own kernels."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.targets.setting import Setting
from benchmarks.tables import Row, table
from rewardserve.models.engine.kernels import choose_kernels
from rewardserve.models.engine.kernels.agreement import agrees
from rewardserve.models.engine.kernels.portable import AttentionSpec
from rewardserve.models.engine.kernels.tiles import TiledKernels
from rewardserve.models.engine.kernels.trials import choose_long_runs, long_run_candidates, seconds_of
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import build_pack
from rewardserve.models.engine.runners.attention import HeadShape, TreeAttention

_TARGET = 0.85
_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


@torch.inference_mode()
def measure(setting: Setting) -> str:
    rows = [row for length in setting.lengths for row in _at_length(setting, length)]
    header = ["tokens", "kernel", "ms", "share of torch's fastest", "target", ""]
    return table("Attention. The engine uses the kernel marked *, which its trial chose.", header, rows)


def _at_length(setting: Setting, length: int) -> list[Row]:
    config, dtype = setting.bench.config, getattr(torch, setting.bench.dtype)
    shape = HeadShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    heads = torch.randn(
        length, shape.query_heads + 2 * shape.key_heads, shape.width, device=setting.bench.device
    )
    queries, keys, values = heads.to(dtype).split([shape.query_heads, shape.key_heads, shape.key_heads], 1)
    device, by_head = (
        heads.device,
        [part.transpose(0, 1)[None].contiguous() for part in (queries, keys, values)],
    )
    stock = partial(scaled_dot_product_attention, *by_head, is_causal=True, enable_gqa=True)
    fastest, rows = math.inf, []
    for backend in _BACKENDS:
        with sdpa_kernel(backend):
            if seconds := _seconds(stock, device):
                fastest = min(fastest, seconds)
                rows.append([f"{length:,}", f"torch, {backend.name}", f"{1000 * seconds:.2f}", "", "", ""])

    kernels = choose_kernels(device, dtype, shape.width, notes := [])
    if not isinstance(kernels, TiledKernels):
        return [*rows, [f"{length:,}", "ours", "", "", "", f"not run: {notes[0]}"]]
    chosen = choose_long_runs(kernels, device, dtype, shape.group, shape.key_heads, shape.width)
    attention = TreeAttention(shape, [device], {device.type: kernels}, dtype, 0)
    placed = attention.place(build_pack([setting.bench.unrelated(length)], PrefixCache(0)))
    ours = partial(
        attention.attend, 0, queries, torch.stack([keys, values], 1), placed, AttentionSpec(shape.width**-0.5)
    )
    for rival in (None, *long_run_candidates(kernels, device)):
        kernels.long_runs = rival
        in_use = (rival and rival.name) == chosen
        name = f"ours, {rival.name if rival else kernels.name}{' *' * in_use}"
        seconds = _seconds(ours, device)
        if (
            not seconds
            or kernels.long_runs is not rival
            or not agrees(ours(), stock()[0].transpose(0, 1), 0.03)
        ):
            rows.append([f"{length:,}", name, "", "", "", "FAILED"])
        else:
            figures = setting.against(fastest / seconds, _TARGET if in_use else None)
            rows.append([f"{length:,}", name, f"{1000 * seconds:.2f}", *figures])
    return rows


def _seconds(attend: Callable[[], Tensor], device: torch.device) -> float | None:
    try:
        attend()
    except Exception:  # This device does not have the kernel, or not for this dtype.
        return None
    return min(seconds_of(attend, device, 2) for _ in range(3))

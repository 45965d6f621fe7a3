"""The engine's speed as a share of the matrix rate, and what determinism and quantization do to it."""

import numpy as np
import torch

from benchmarks.engine import matrix_rates, our_scores
from benchmarks.gpu.targets.setting import Setting
from benchmarks.serving import limit
from benchmarks.tables import table
from rewardserve.models.core.errors import LoadError

_WORKLOADS = ("best_of_n", "long_prompt", "short")
_SHARES = {
    ("qwen3-0.6b", "best_of_n"): 0.65,
    ("qwen3-0.6b", "short"): 0.55,
    ("llama-3.1-8b", "best_of_n"): 0.82,
}
_DETERMINISTIC_SHARE = 0.8
_SPEED_UPS = {("llama-3.1-8b", "w8a8"): 1.4}


def share_of_matrix_rate(setting: Setting) -> str:
    bench, rows = setting.bench, []
    rate = (
        matrix_rates()[0]
        if setting.on_gpu
        else limit.best_matrix_rate(bench.config, getattr(torch, bench.dtype))
    )
    with bench.backbone() as backbone:
        for workload in _WORKLOADS:
            spans = limit.tree_spans([each.token_ids.tolist() for each in setting.work(workload)])
            share = limit.flops(bench.config, spans) / setting.seconds(workload, backbone)[0] / rate
            rows.append([workload, *setting.against(share, _SHARES.get((setting.shape, workload)))])
    caption = f"Share of the burst matrix rate, {rate / 1e9:,.0f} GFLOP/s. Kernels: {backbone.info.kernels}."
    return table(caption, ["workload", "share", "target", ""], rows)


def deterministic(setting: Setting) -> str:
    rows = []
    with setting.bench.backbone() as usual, setting.bench.backbone(deterministic=True) as fixed:
        for workload in _WORKLOADS:
            full, own = setting.seconds(workload, usual, fixed)
            rows.append([workload, *setting.against(full / own, _DETERMINISTIC_SHARE)])
        probe, *others = setting.work("long_prompt")[: None if setting.on_gpu else 3]
        others += setting.work("short")[: None if setting.on_gpu else 2]
        alone, cached = (our_scores(fixed, [probe])[0] for _ in range(2))
        fixed.sleep()  # which empties the cache
        fixed.wake()
        together = our_scores(fixed, [probe, *others])[0][: len(alone)]
    same = "the same" if np.array_equal(alone, cached) and np.array_equal(alone, together) else "NOT the same"
    caption = f"Deterministic. Alone, from the cache and in a batch, a score's bits are {same}."
    return table(caption, ["workload", "share of full speed", "target", ""], rows)


def quantization(setting: Setting) -> str:
    rows = []
    with setting.bench.backbone() as usual:
        for name in ("w8a8", "fp8", "int8-weights"):
            try:
                with setting.bench.backbone(quantization=name) as quantized:
                    full, own = setting.seconds("best_of_n", usual, quantized)
            except LoadError as error:
                rows.append([name, "", "", f"not run: {error}", ""])
                continue
            warned = any("is slower than" in note for note in quantized.info.notes)
            figures = setting.against(full / own, _SPEED_UPS.get((setting.shape, name)))
            rows.append([name, *figures, "yes" if warned else "no"])
    header = ["quantization", "speed-up", "target", "", "the start said that it is slower"]
    return table("Quantization, on best_of_n.", header, rows)

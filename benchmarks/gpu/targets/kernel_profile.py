"""Where the time of a call goes, kernel by kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile, record_function

from benchmarks.engine import our_scores, timed
from benchmarks.gpu.targets.setting import Setting
from benchmarks.tables import Row, table
from rewardserve.models.engine.kernels.native import NativeKernels

_SHOWN = 10


def measure(setting: Setting) -> str:
    rows: list[Row] = []
    with setting.bench.backbone() as backbone:
        for workload in ("best_of_n", "short", "16k_prompt") if setting.on_gpu else ("long_prompt", "short"):
            # The profiler slows the host, so the whole call is timed without it.
            (whole,) = setting.seconds(workload, backbone)
            with _profiler(setting.on_gpu) as profiler:
                timed(partial(our_scores, backbone), setting.work(workload))
            spent = _seconds_by_kernel(profiler, setting.on_gpu)
            parts = [
                *spent[:_SHOWN],
                ("all kernels; in the rest, the device waits", sum(each for _, each in spent)),
            ]
            rows += [
                [workload, name[:70], f"{1000 * each:.1f}", f"{each / whole:.0%}"] for name, each in parts
            ]
    return table("Time by kernel.", ["workload", "kernel", "ms", "share of the call"], rows)


@contextmanager
def _profiler(on_gpu: bool) -> Iterator[profile]:
    if on_gpu:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            yield profiler
        return
    call = NativeKernels._call

    def named(kernels: NativeKernels, name: str, *arguments: Any) -> None:
        with record_function(f"native {name}"):
            call(kernels, name, *arguments)

    every_thread = _ExperimentalConfig(profile_all_threads=True)
    with patch.object(NativeKernels, "_call", named), profile(experimental_config=every_thread) as profiler:
        yield profiler


def _seconds_by_kernel(profiler: profile, on_gpu: bool) -> list[tuple[str, float]]:
    events = profiler.key_averages()
    if on_gpu:
        spent = {
            each.key: each.self_device_time_total for each in events if each.device_type == DeviceType.CUDA
        }
    else:
        spent = {each.key: each.self_cpu_time_total for each in events}
    return sorted(((name, each / 1e6) for name, each in spent.items()), key=lambda item: -item[1])

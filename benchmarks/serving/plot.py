"""The results as a picture: throughput for each workload, and latency against offered load."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.serving.cases import ARRIVALS, ONE_REQUEST
from benchmarks.serving.results import Results


def draw(results: Results, path: Path) -> None:
    measured = [each for system in results.systems.values() for each in system.measurements]
    workloads = [name for name in results.limits if name not in ("rl", "callers", "latency")]
    panels = [("throughput", 3)] * bool(workloads)
    panels += [("latency", 2)] * any(each.workload == "latency" for each in measured)
    if not panels:
        return
    names, widths = zip(*panels, strict=True)
    figure = Figure(figsize=(2.6 * sum(widths), 4.5), layout="constrained")
    axes = figure.subplot_mosaic([list(names)], width_ratios=widths)
    if "throughput" in axes:
        _throughput(axes["throughput"], results, workloads)
    if "latency" in axes:
        _latency(axes["latency"], results)
    figure.suptitle(", ".join(results.setting[name] for name in ("model", "dtype", "processor")))
    figure.savefig(path, dpi=120)


def _throughput(axes: Axes, results: Results, workloads: list[str]) -> None:
    width = 0.8 / len(results.systems)
    for slot, system in enumerate(results.systems):
        bars = [
            (place + (slot + 0.5) * width - 0.4, each.tokens_per_second)
            for place, workload in enumerate(workloads)
            for each in results.find(system, workload, ONE_REQUEST)
        ]
        if bars:
            places, rates = zip(*bars, strict=True)
            drawn = axes.bar(places, rates, width, label=system, color=f"C{slot}")
            axes.bar_label(drawn, fmt="{:,.0f}", fontsize=7)
    centres = np.arange(len(workloads))
    limits = [results.limits[workload].tokens_per_second for workload in workloads]
    axes.hlines(limits, centres - 0.4, centres + 0.4, colors="black", linestyles="dashed", label="limit")
    axes.set_xticks(centres, workloads)
    axes.set_ylabel("input tokens a second")
    axes.legend()


def _latency(axes: Axes, results: Results) -> None:
    for slot, system in enumerate(results.systems):
        if sweep := results.find(system, "latency", ARRIVALS):
            offered = [each.offered_requests_per_second or 0.0 for each in sweep]
            for percentile, style in ((50, "o-"), (99, "^:")):
                latencies = [np.percentile(each.latencies, percentile) * 1000 for each in sweep]
                axes.plot(offered, latencies, style, color=f"C{slot}", label=f"{system} p{percentile}")
    axes.set(xlabel="short pairs offered a second", ylabel="latency, ms", ylim=(0, None))
    axes.legend()

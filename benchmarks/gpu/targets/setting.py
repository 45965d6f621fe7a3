"""What every measure is given, and how a figure is set beside its target."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.engine import Bench, our_scores, timed
from benchmarks.tables import Row, verdict
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.local_backbone import LocalBackbone

_CPU_GROUPS = {"short": 24}


@dataclass(frozen=True)
class Setting:
    """One model shape on one device."""

    shape: str
    bench: Bench
    lengths: Sequence[int]
    rounds: int

    @property
    def on_gpu(self) -> bool:
        return self.bench.device == "cuda"

    def work(self, workload: str) -> list[EngineInput]:
        """Returns tokens that no cache has seen, and fewer of them on a CPU."""
        return self.bench.sequences(workload, None if self.on_gpu else _CPU_GROUPS.get(workload, 1))

    def seconds(self, workload: str, *backbones: LocalBackbone) -> list[float]:
        """Times the backbones in turns on the same work. On a GPU, a first round compiles and is left out."""
        rounds = []
        for _ in range(self.on_gpu + self.rounds):
            sequences = self.work(workload)
            rounds.append([timed(partial(our_scores, each), sequences)[0] for each in backbones])
        return [statistics.median(own) for own in zip(*rounds[self.on_gpu :], strict=True)]

    def against(self, measured: float, target: float | None) -> Row:
        if target is None or not self.on_gpu:
            return [f"{measured:.2f}", "", ""]
        return [f"{measured:.2f}", f"{target:.2f}", verdict(measured >= target)]

"""The engine on a GPU beside plain transformers, on random weights. Needs only torch and transformers."""

import argparse
import asyncio
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AutoModel, PretrainedConfig

from benchmarks.serving import limit, workloads
from benchmarks.shapes import SHAPES
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels.portable import SHAPE_FREE_ATTENTION
from rewardserve.models.engine.local_backbone import LocalBackbone

TEMPLATE_TOKENS = 30
HEADS = 64  # random ones; the error of any single head is largely luck
WORKLOADS = {  # name: (shape, groups)
    "best_of_n": (workloads.SHAPES["best_of_n"], 24),
    "long_prompt": (workloads.SHAPES["long_prompt"], 24),
    "multi_turn": (workloads.SHAPES["multi_turn"], 16),
    "short": (workloads.SHAPES["short"], 1024),
    "reasoning": (workloads.SHAPES["reasoning"], 4),
    "8k_rollouts": (workloads.Shape(None, (200,), 7800, 0.0, 4), 2),
    "32k_rollouts": (workloads.Shape(None, (200,), 31800, 0.0, 2), 1),
    "16k_prompt": (workloads.Shape(None, (16384 - TEMPLATE_TOKENS,), 100, 0.25, 64), 1),
}
TOO_SLOW_UNSHARED = ("16k_prompt", "32k_rollouts")
OURS = {
    "ours": {},
    "ours fp8": {"quantization": "fp8"},
    "ours w8a8": {"quantization": "w8a8"},
    "ours int8-weights": {"quantization": "int8-weights"},
    "ours deterministic": {"deterministic": True},
}
PLAIN = {"transformers padded": 16, "transformers singly": 1}

Scorer = Callable[[Sequence[EngineInput]], tuple[np.ndarray, int]]
"""Gives the scores, and how many tokens it computed."""


@dataclass
class Row:
    """One system's line in the table."""

    system: str
    start_seconds: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    computed: dict[str, int] = field(default_factory=dict)
    one_pair_ms: float = 0.0
    mean_error: float = 0.0
    peak_gib: float = 0.0


class Bench:
    """Measures systems on one model shape, against float32 scores from plain transformers."""

    def __init__(self, config: PretrainedConfig, device: str = "cuda", dtype: str = "bfloat16") -> None:
        self.config, self.device, self.dtype = config, device, dtype
        generator = torch.Generator().manual_seed(0)
        self._head = (torch.randn(self.config.hidden_size, HEADS, generator=generator) * 0.02).to(device)
        self._fresh_ids = np.random.default_rng(0)
        self.probes = self.sequences("best_of_n", groups=4)

    @cached_property
    def exact_scores(self) -> np.ndarray:
        return self._plain_scorer(self._model().float(), 1)(self.probes)[0]

    @contextmanager
    def backbone(self, **settings: Any) -> Iterator[LocalBackbone]:
        engine = EngineSettings(**{"device": self.device, "dtype": self.dtype} | settings)
        with closing(LocalBackbone(self._model, self.config, engine, max_length=32768)) as backbone:
            print(*backbone.info.notes, sep="\n", end="\n" if backbone.info.notes else "")
            yield backbone

    def unrelated(self, length: int) -> EngineInput:
        ids = self._fresh_ids.integers(self.config.vocab_size, size=length)
        return EngineInput(ids, [length - 1], self._score, reusable=0)

    def sequences(self, workload: str, groups: int | None = None) -> list[EngineInput]:
        """The same lengths on every call, but new tokens, so that no cache has seen them."""
        shape, usual_groups = WORKLOADS[workload]
        lengths = np.random.default_rng(0)
        tokens = partial(self._fresh_ids.integers, self.config.vocab_size)
        sequences = []
        for _ in range(groups or usual_groups):
            prompt = tokens(size=TEMPLATE_TOKENS + sum(shape.prompt_turns))
            for length in shape.response_tokens * lengths.lognormal(0, shape.spread, shape.responses):
                ids = np.append(prompt, tokens(size=round(length)))
                sequences.append(EngineInput(ids, [len(ids) - 1], self._score, reusable=len(prompt)))
        return sequences

    def measure(self, system: str, names: Sequence[str]) -> Row:
        _ = self.exact_scores  # before the peak is reset
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        row, start = Row(system), time.perf_counter()
        if system in PLAIN:
            return self._fill(row, self._plain_scorer(self._model(), PLAIN[system]), start, names)
        with self.backbone(**OURS[system]) as backbone:
            return self._fill(row, partial(our_scores, backbone), start, names)

    def _fill(self, row: Row, scorer: Scorer, start: float, names: Sequence[str]) -> Row:
        row.start_seconds = time.perf_counter() - start
        row.mean_error = float(np.abs(scorer(self.probes)[0] - self.exact_scores).mean())
        shares_prefixes = row.system not in PLAIN
        for name in names:
            if shares_prefixes:
                runs = sorted(timed(scorer, self.sequences(name)) for _ in range(3))
                row.seconds[name], row.computed[name] = runs[1]
            elif name not in TOO_SLOW_UNSHARED:
                row.seconds[name], row.computed[name] = timed(scorer, self.sequences(name))
        pairs = [self.sequences("best_of_n", groups=1)[:1] for _ in range(30)]
        row.one_pair_ms = 1000 * statistics.median(timed(scorer, pair)[0] for pair in pairs)
        row.peak_gib = torch.cuda.max_memory_allocated() / 2**30
        return row

    def _model(self, **_: Any) -> Any:
        torch.manual_seed(0)
        with torch.device(self.device):
            return AutoModel.from_config(self.config, dtype=getattr(torch, self.dtype)).eval()

    def _score(self, states: Tensor, next_ids: Tensor) -> Tensor:
        return states @ self._head

    def _plain_scorer(self, model: Any, batch_size: int) -> Scorer:
        # cuDNN, the default, plans anew for every shape, which would slow this baseline unfairly.
        @sdpa_kernel(SHAPE_FREE_ATTENTION)
        @torch.inference_mode()
        def scorer(sequences: Sequence[EngineInput]) -> tuple[np.ndarray, int]:
            scores, computed = [], 0
            for start in range(0, len(sequences), batch_size):
                rows = [
                    torch.from_numpy(sequence.token_ids).long()
                    for sequence in sequences[start : start + batch_size]
                ]
                ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).cuda()
                real = ids >= 0
                states = model(ids.clamp_min(0), attention_mask=real, use_cache=False).last_hidden_state
                scores.append(states[range(len(rows)), real.sum(1) - 1] @ self._head.to(states.dtype))
                computed += ids.numel()
            return torch.cat(scores).float().cpu().numpy().ravel(), computed

        return scorer


def our_scores(backbone: LocalBackbone, sequences: Sequence[EngineInput]) -> tuple[np.ndarray, int]:
    result = asyncio.run(backbone.run(sequences))
    return np.array(result.outputs, np.float32).ravel(), result.computed_tokens


def timed(scorer: Scorer, sequences: Sequence[EngineInput]) -> tuple[float, int]:
    start = time.perf_counter()
    computed = scorer(sequences)[1]
    return time.perf_counter() - start, computed


def matrix_rates() -> tuple[float, float]:
    """bfloat16 FLOP/s: in a burst, and held for two seconds, by when the GPU has met its power limit."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)

    def rate(matmuls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(matmuls):
            a @ b.T
        torch.cuda.synchronize()
        return matmuls * 2 * 8192**3 / (time.perf_counter() - start)

    burst = max(rate(5) for _ in range(3))
    return burst, rate(round(burst / 8192**3))


def report(bench: Bench, rows: Sequence[Row], names: Sequence[str], matrix_rate: float) -> None:
    print("\n| workload | system | input tokens/s | computed tokens/s | x padded | share of burst rate |")
    print("|---" * 6 + "|")
    padded = next((row.seconds for row in rows if row.system == "transformers padded"), {})
    for name in names:
        sequences = bench.sequences(name)
        flops = limit.flops(
            bench.config, limit.tree_spans([sequence.token_ids.tolist() for sequence in sequences])
        )
        for row in rows:
            if seconds := row.seconds.get(name):
                ratio = f"{padded[name] / seconds:.2f}" if name in padded else ""
                speeds = f"{sum(map(len, sequences)) / seconds:,.0f} | {row.computed[name] / seconds:,.0f}"
                print(f"| {name} | {row.system} | {speeds} | {ratio} | {flops / seconds / matrix_rate:.0%} |")
    spread = bench.exact_scores.std()
    print(f"\n| system | one pair, ms | mean error (spread {spread:.2f}) | peak GiB | start, s |")
    print("|---" * 5 + "|")
    for row in rows:
        figures = (
            f"{row.one_pair_ms:.1f} | {row.mean_error:.4f} | {row.peak_gib:.1f} | {row.start_seconds:.1f}"
        )
        print(f"| {row.system} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=[*OURS, *PLAIN], default=[*OURS, *PLAIN])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU; on a CPU, run `python -m benchmarks.serving`")
    if torch.cuda.get_device_capability() < (8, 9) and "ours fp8" in arguments.systems:
        arguments.systems.remove("ours fp8")
    burst, held = matrix_rates()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"bfloat16 matmuls: {burst / 1e12:.0f} TFLOP/s in a burst, {held / 1e12:.0f} held")
    for shape in arguments.shapes:
        print(f"\n## {shape}")
        bench = Bench(SHAPES[shape])
        rows = [bench.measure(system, arguments.workloads) for system in arguments.systems]
        report(bench, rows, arguments.workloads, burst)


if __name__ == "__main__":
    main()

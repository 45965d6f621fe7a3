"""Times a round on the backbone alone: token ids in, scores out, with no tokenizer, socket or server."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from benchmarks.gpu.plans import ONE_CALLER
from benchmarks.gpu.results import Timed
from benchmarks.gpu.work import Round, Siblings
from rewardserve.models import load
from rewardserve.models.engine.inputs import EngineInput, Head

GROUPS_A_CALL = 24
CALLS_AT_ONCE = 3
"""This many keep the device busy, and keep the queue short enough that building a batch costs little."""


def measure(
    model: Path, device: str, dtype: str, rounds: Sequence[Round], max_length: int | None = None
) -> list[Timed]:
    with load(model, device=device, dtype=dtype, max_length=max_length) as loaded:
        head = _saved_head(model, device)
        return [asyncio.run(_time(loaded.backbones[0], head, each)) for each in rounds]


async def _time(backbone: Any, head: Head, work: Round) -> Timed:
    size, at_once = (1, 1) if work.case == ONE_CALLER else (GROUPS_A_CALL, CALLS_AT_ONCE)
    calls = [_sequences(work.groups[at : at + size], head) for at in range(0, len(work.groups), size)]
    places = asyncio.Semaphore(at_once)

    async def call(sequences: list[EngineInput]) -> tuple[Any, float]:
        async with places:
            sent = time.perf_counter()
            return await backbone.run(sequences), time.perf_counter() - sent

    start = time.perf_counter()
    answers = await asyncio.gather(*map(call, calls))
    seconds = time.perf_counter() - start
    scores = [float(output[0, 0]) for result, _ in answers for output in result.outputs]
    return Timed(work.tokens, seconds, scores, [latency for _, latency in answers])


def _sequences(groups: Sequence[Siblings], head: Head) -> list[EngineInput]:
    return [
        EngineInput(item.token_ids, [len(item.token_ids) - 1], head, reusable=group.prompt_tokens)
        for group in groups
        for item in group.items
    ]


def _saved_head(model: Path, device: str) -> Head:
    for path in model.glob("*.safetensors"):
        with safe_open(path, "pt") as tensors:
            if "score.weight" in tensors.keys():  # noqa: SIM118
                return _linear(tensors.get_tensor("score.weight").float().to(device))
    raise ValueError(f"{model} has no score.weight")


def _linear(weight: Tensor) -> Head:
    return lambda states, next_ids: states @ weight.T

"""Measures the score error of 8-bit schemes on real weights under random heads, as a share of fp8's.

The simulated schemes round every projection's weights and inputs to 8 bits and back, in plain transformers.
The others run the engine itself. Neither says anything of speed.
"""

import argparse
import asyncio
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from benchmarks.arguments import positive
from benchmarks.tables import table
from rewardserve.models.config.engine import EngineSettings, Quantization
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.local_backbone import LocalBackbone
from rewardserve.models.offline.check.samples import built_in_examples


@dataclass(frozen=True)
class Scheme:
    """A way to round a projection, with scales by row."""

    fp8: bool = False
    block: int = 1
    pads: bool = False
    """True to pad a width to whole blocks, and False to take a smaller block that divides it."""
    spared: tuple[str, ...] = ()

    def rounded(self, rows: Tensor) -> Tensor:
        width = rows.shape[-1]
        block = self.block if self.pads else min(self.block, width & -width)
        rotation = torch.ones(1, 1)
        while len(rotation) < block:
            rotation = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, rotation)
        rows = functional.pad(rows, (0, -width % block))
        rows = (rows.reshape(-1, block) @ rotation).view(rows.shape) if block > 1 else rows
        scales = rows.abs().amax(-1, keepdim=True).clamp_min(1e-12) / (448 if self.fp8 else 127)
        steps = rows / scales
        return (steps.to(torch.float8_e4m3fn).float() if self.fp8 else steps.round()) * scales


SIMULATED = {
    "fp8": Scheme(fp8=True),
    "int8": Scheme(),
    "blocks of 64": Scheme(block=64),
    "blocks of up to 128": Scheme(block=128),
    "blocks of up to 512": Scheme(block=512),
    "padded to blocks of 512": Scheme(block=512, pads=True),
    "up to 512, but for q, k and v": Scheme(block=512, spared=("q_proj", "k_proj", "v_proj")),
    "up to 512, but for o": Scheme(block=512, spared=("o_proj",)),
    "up to 512, but for gate and up": Scheme(block=512, spared=("gate_proj", "up_proj")),
    "up to 512, but for down": Scheme(block=512, spared=("down_proj",)),
}
ENGINE: dict[str, Quantization] = {"engine, w8a8": "w8a8"}


@torch.inference_mode()
def plain_states(model: Any, inputs: Sequence[list[int]]) -> Tensor:
    """Returns each input's last state. transformers keeps the inputs apart by their positions."""
    positions = torch.cat([torch.arange(len(ids)) for ids in inputs])
    joined = torch.tensor([[token for ids in inputs for token in ids]])
    states: Tensor = model(joined, position_ids=positions[None], use_cache=False).last_hidden_state[0]
    return states[np.cumsum([len(ids) for ids in inputs]) - 1]


def simulated_states(model: Any, inputs: Sequence[list[int]], scheme: Scheme) -> Tensor:
    def multiply(layer: nn.Linear, rows: Tensor) -> Tensor:
        return functional.linear(scheme.rounded(rows), scheme.rounded(layer.weight), layer.bias)

    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not name.endswith(scheme.spared):
            layer.__dict__["forward"] = partial(multiply, layer)
    return plain_states(model, inputs)


def engine_states(model: Any, inputs: Sequence[list[int]], quantization: Quantization) -> Tensor:
    settings = EngineSettings("cpu", "float32", quantization, prefix_cache_mb=0)
    longest = max(map(len, inputs))
    backbone = LocalBackbone(lambda **_: copy.deepcopy(model), model.config, settings, max_length=longest)
    outputs = asyncio.run(backbone.run([EngineInput(ids, [len(ids) - 1]) for ids in inputs])).outputs
    backbone.close()
    return torch.from_numpy(np.concatenate(outputs))


def shortest_pairs(name: str, count: int) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    pairs = [each.pair for each in built_in_examples() if isinstance(each.pair["prompt"], str)]
    inputs = [tokenizer.encode(f"{pair['prompt']}\n{pair['response']}") for pair in pairs]
    return sorted(inputs, key=len)[:count]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eight_bits", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", type=positive, default=24)
    parser.add_argument("--heads", type=positive, default=1024)
    names = [*SIMULATED, *ENGINE]
    parser.add_argument("--schemes", nargs="+", choices=names, default=names, metavar="NAME")
    arguments = parser.parse_args(argv)

    model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32).eval().requires_grad_(False)
    inputs, width = shortest_pairs(arguments.model, arguments.pairs), model.config.hidden_size
    heads = torch.randn(width, arguments.heads, generator=torch.Generator().manual_seed(0)) / width**0.5
    exact = plain_states(model, inputs) @ heads
    errors, rows = {}, []
    for name in dict.fromkeys(["fp8", *arguments.schemes]):
        if name in ENGINE:
            scores = engine_states(model, inputs, ENGINE[name]) @ heads
        else:
            scores = simulated_states(model, inputs, SIMULATED[name]) @ heads
        errors[name] = float((scores - exact).abs().mean())
        swapped = ((scores[:, None] - scores) * (exact[:, None] - exact) < 0).sum((0, 1)).float().mean()
        share = swapped / (len(inputs) * (len(inputs) - 1))
        rows.append([name, f"{errors[name]:.4f}", f"{errors[name] / errors['fp8']:.2f}", f"{share:.1%}"])
    caption = (
        f"{len(inputs)} pairs of {sum(map(len, inputs))} tokens, under {arguments.heads} random heads. "
        f"The scores' standard deviation is {exact.std(0).mean():.2f}."
    )
    print(table(caption, ["Scheme", "Mean error", "x fp8", "Comparisons reversed"], rows))


if __name__ == "__main__":
    main()

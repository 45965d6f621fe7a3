"""Measures the engine alone against each of its targets, on random weights. Every ratio is from one run.

On a CPU, which has no targets: --device cpu --dtype float32 --shapes smollm2-135m --measures NAME
"""

import argparse

import torch
from transformers import AutoConfig

from benchmarks.arguments import positive
from benchmarks.engine import Bench
from benchmarks.gpu.targets import attention, kernel_profile, long_item, speeds
from benchmarks.gpu.targets.setting import Setting
from benchmarks.shapes import SHAPES, TINY

SMOLLM2 = AutoConfig.for_model(
    "llama",
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=32768,
)
CONFIGS = SHAPES | {"smollm2-135m": SMOLLM2, "tiny": TINY}
MEASURES = {
    "profile": kernel_profile.measure,
    "matrix-rate": speeds.share_of_matrix_rate,
    "attention": attention.measure,
    "deterministic": speeds.deterministic,
    "quantization": speeds.quantization,
    "long-item": long_item.measure,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.targets", description=__doc__)
    add = parser.add_argument
    add("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--shapes", nargs="+", choices=CONFIGS, default=list(SHAPES))
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    add("--lengths", nargs="+", type=positive, help="of long inputs; default: 8000 32000, or 4096 on a CPU")
    add("--rounds", type=positive, help="of which the median counts; default: 3, or 1 on a CPU")
    args = parser.parse_args(arguments)
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, or --device cpu")
    lengths, rounds = (
        args.lengths or ([8000, 32000] if on_gpu else [4096]),
        args.rounds or (3 if on_gpu else 1),
    )
    print(f"{torch.cuda.get_device_name() if on_gpu else 'The CPU'}, {args.dtype}, torch {torch.__version__}")
    for shape in args.shapes:
        print(f"\n## {shape}")
        setting = Setting(shape, Bench(CONFIGS[shape], args.device, args.dtype), lengths, rounds)
        for name in args.measures:
            print(f"\n{MEASURES[name](setting)}", flush=True)


if __name__ == "__main__":
    main()

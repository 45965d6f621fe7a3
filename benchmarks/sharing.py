"""The tokens that each architecture computes for eight responses to one prompt, on tiny random models.

Run `python -m benchmarks.sharing FILE`, where each line of the file has a `prompt` and its `responses`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks.arguments import positive
from benchmarks.tables import table
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.text import Encoded, make_encoder
from tests.support.models import decoders

FAMILIES = (
    *("qwen3", "qwen3-moe", "mixtral", "olmo2", "olmo3", "phi3", "smollm3", "glm4", "ministral", "gpt-oss"),
    *("gemma3-multimodal", "gemma4-multimodal", "qwen3.5", "qwen3.5-moe", "qwen3-next", "gpt2", "mamba2"),
)
RESPONSES = 8


def encode_rows(file: Path, rows: int, tokenizer: str) -> list[list[Encoded]]:
    encoder = make_encoder(
        AutoTokenizer.from_pretrained(tokenizer), max_length=decoders.MAX_LENGTH, text_pair=False
    )
    groups = []
    for row in map(json.loads, file.read_text(encoding="utf-8").split("\n")[:rows]):
        prompt = [{"role": "user", "content": row["prompt"]}]
        responses = [[{"role": "assistant", "content": each}] for each in row["responses"][:RESPONSES]]
        groups.append([encoder.encode(Pair(prompt=prompt, response=each), Options()) for each in responses])
    return groups


def measure(family: str, groups: list[list[Encoded]], budget: int) -> tuple[str, list[int], float]:
    """Returns the backend, the tokens computed for each group, and the largest error on two inputs."""
    vocabulary = np.unique([token for group in groups for each in group for token in each.token_ids])
    model_type, *_, config = (decoders.VARIANTS | decoders.FORKING)[family]
    sizes = {"vocab_size": len(vocabulary), "vocab_size_per_layer_input": len(vocabulary)}
    if "text_config" in config:
        sizes = {"text_config": config["text_config"] | sizes}
    model = decoders.tiny_decoder(model_type, **config | sizes)
    backbone = decoders.backbone_of(model, max_batch_tokens=budget, prefix_cache_mb=64)
    calls = [
        [
            EngineInput(
                vocabulary.searchsorted(each.token_ids),
                [len(each.token_ids) - 1],
                reusable=each.prompt_tokens,
            )
            for each in group
        ]
        for group in groups
    ]
    results = [decoders.run_on(backbone, call) for call in calls]
    backbone.close()
    error = np.abs(np.concatenate(results[0].outputs[:2]) - decoders.plain_states(model, calls[0][:2])).max()
    return backbone.info.path, [result.computed_tokens for result in results], float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=positive, default=1, help="how many rows to score, one in each call")
    parser.add_argument("--max-batch-tokens", type=positive, default=1024)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--families", nargs="+", default=FAMILIES, help="the first is the yardstick")
    arguments = parser.parse_args()
    groups = encode_rows(arguments.file, arguments.rows, arguments.tokenizer)
    measured = {name: measure(name, groups, arguments.max_batch_tokens) for name in arguments.families}
    yardstick = np.array(measured[arguments.families[0]][1])
    rows = [
        [name, backend, f"{sum(counts):,}", f"{(counts / yardstick).max():.3f}", f"{error:.0e}"]
        for name, (backend, counts, error) in measured.items()
    ]
    tokens = sum(len(each.token_ids) for group in groups for each in group)
    header = ["Family", "Backend", "Computed tokens", "Worst row's ratio", "Largest error of a state"]
    print(table(f"{tokens:,} input tokens", header, rows))


if __name__ == "__main__":
    main()

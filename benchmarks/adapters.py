"""Times loading a base model alone, and then with many LoRA adapters on it.

The base has two layers of random weights, so that the figure shows what an adapter costs and not the disk.
Each adapter has a head and a copy of the tokenizer, as TRL saves it.
"""

import argparse
import gc
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.arguments import positive
from rewardserve.models.kinds import parse_settings
from rewardserve.models.loading import build_all, prepare_all
from rewardserve.models.runtime.resources import Resources


def save_base(folder: Path, like: str, layers: int, mark: str) -> Path:
    """Saves a classifier. `mark` goes into its tokenizer, so that no run finds another's in memory."""
    tokenizer = AutoTokenizer.from_pretrained(like)
    tokenizer.add_tokens([mark])
    sizes = {"num_labels": 1, "num_hidden_layers": layers, "vocab_size": len(tokenizer)}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(like, **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapters(base: Path, count: int) -> list[Path]:
    lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules="all-linear")
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(base), lora)
    folders = [base.with_name(f"adapter-{index}") for index in range(count)]
    for folder in folders:
        for weight in model.parameters():
            if weight.requires_grad:
                torch.nn.init.normal_(weight, std=0.02)
        model.save_pretrained(folder)
        for file in (*base.glob("tokenizer*"), *base.glob("chat_template*")):
            shutil.copy(file, folder)
    return folders


def seconds_to_load(folders: Sequence[Path]) -> float:
    """Returns the CPU seconds from the settings to models that can score, as a server's start spends them."""
    gc.collect()
    start = time.process_time()
    settings = [parse_settings({"path": folder, "prefix_cache_mb": 0}) for folder in folders]
    models = build_all(prepare_all(settings), Resources())
    seconds = time.process_time() - start
    for model in models.values():
        model.close()
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument("--like", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="shape and tokenizer")
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--adapters", type=positive, default=32)
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        first, alone, shared = (
            save_base(Path(scratch, mark), arguments.like, arguments.layers, f"<{mark}>")
            for mark in ("first", "alone", "shared")
        )
        adapters = save_adapters(shared, arguments.adapters)
        seconds_to_load([first])  # pays for the imports and the kernels
        base, together = seconds_to_load([alone]), seconds_to_load([shared, *adapters])
    each = (together - base) / len(adapters)
    print(f"The base alone: {base:.2f} CPU seconds")
    print(f"With {len(adapters)} adapters: {together:.2f} ({each:.3f} for each adapter)")
    print(f"The adapters take {(together - base) / base:.2f} times as long as the base")


if __name__ == "__main__":
    main()

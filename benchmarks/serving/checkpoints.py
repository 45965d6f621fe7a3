"""The benchmark's models, saved once as stock classifiers that every system can load."""

import copy
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare(name: str, cache: Path) -> Path:
    folder = cache / f"{name}-v1"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _save(name, Path(scratch, name))
            Path(scratch, name).rename(folder)
    return folder


def _save(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = _smollm2() if name == "smollm2" else _random_weights(name)
    model.config.pad_token_id = tokenizer.pad_token_id
    torch.nn.init.normal_(model.get_parameter("score.weight"), std=0.02)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _smollm2() -> PreTrainedModel:
    config = AutoConfig.from_pretrained(SMOLLM2, num_labels=1)
    return AutoModelForSequenceClassification.from_pretrained(SMOLLM2, config=config)


def _random_weights(shape: str) -> PreTrainedModel:
    from benchmarks.shapes import SHAPES

    config = copy.deepcopy(SHAPES[shape])
    config.num_labels = 1
    return AutoModelForSequenceClassification.from_config(config)

"""Flags that can also be set from the environment, and those that every command with a model shares."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardserve.models.catalog import Catalog
from rewardserve.serve.errors import StartError

_SWITCH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f'must be a JSON object, such as {{"enable_thinking": false}}, not {text}')


# The key in a model's settings, its flag, the flag's type and its help.
_MODEL_FLAGS: list[tuple[str, str, Callable[[str], Any], str]] = [
    ("revision", "--revision", str, "a branch, tag or commit on the hub"),
    ("base_model", "--base-model", str, "where an adapter's base is, if it has moved"),
    ("device", "--device", str, "auto (the default), cpu, cuda or cuda:N"),
    ("dtype", "--dtype", str, "auto (the default), float32, bfloat16 or float16"),
    ("quantization", "--quantization", str, "none (the default), int8, int8-weights, nf4, fp8 or w8a8"),
    ("max_length", "--max-length", int, "the longest input in tokens (default: the model's limit)"),
    ("chat_template", "--chat-template", str, "a Jinja file, or none (default: the checkpoint's)"),
    ("chat_template_kwargs", "--chat-template-kwargs", _json_object, "the template's variables, as JSON"),
    ("system_prompt", "--system-prompt", str, "a system turn for conversations that have none"),
    ("add_special_tokens", "--add-special-tokens", bool, "add the tokenizer's BOS and EOS where missing"),
    ("pad_token", "--pad-token", str, "read the score at the last token that is not this one, or none"),
    ("novelty", "--novelty", str, "a file from calibrate or fit, which adds details.novelty to each score"),
    ("gpus", "--gpus-per-replica", int, "GPUs to spread the layers over (default: 1)"),
    ("max_batch_tokens", "--max-batch-tokens", int, "tokens in one batch (default: sized for the device)"),
    ("prefix_cache_mb", "--prefix-cache-mb", int, "memory for recent prompts; 0 turns the cache off"),
    ("gpu_memory_mb", "--gpu-memory-mb", int, "the memory that a model may take on each GPU"),
    ("deterministic", "--deterministic", bool, "bit-identical scores whatever else is being scored"),
    ("kernel_trials", "--kernel-trials", bool, "time further kernels at the start (default: on)"),
]


def add_flag(
    parser: ArgumentParser, flag: str, kind: Callable[[str], Any], meaning: str, **details: Any
) -> None:
    """Adds a flag whose default is its `REWARDSERVE_*` variable, unless that is unset or empty."""
    variable = "REWARDSERVE_" + flag.lstrip("-").replace("-", "_").upper()
    if value := os.environ.get(variable):
        details["default"] = value  # argparse converts it only if the flag is absent.
    details["help"] = f"{meaning} [{variable}]"
    if kind is bool:
        parser.add_argument(flag, action=BooleanOptionalAction, **details).type = _switch
    else:
        parser.add_argument(flag, type=kind, metavar="N" if kind is int else None, **details)


def add_model_flags(parser: ArgumentParser, without: Collection[str] = ()) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name, a folder or `demo` [REWARDSERVE_MODEL]"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of models, in place of MODEL [REWARDSERVE_CONFIG]"
    )
    for key, flag, kind, meaning in _MODEL_FLAGS:
        if key not in without:
            add_flag(parser, flag, kind, meaning, dest=key)


def catalog_from(arguments: Namespace) -> Catalog:
    """Gives the models that `add_model_flags` let the user name, with the flags filled in."""
    model, config = arguments.model, arguments.config
    if not model and not config:
        model, config = os.environ.get("REWARDSERVE_MODEL"), os.environ.get("REWARDSERVE_CONFIG")
    if model and config:
        raise StartError("give either MODEL or --config, not both")
    if not model and not config:
        raise StartError("name a MODEL (a hub name, a folder or `demo`), or give --config FILE")
    catalog = Catalog.read(Path(config)) if config else Catalog([{"path": model}])
    return catalog.filled_in(model_flags_given(arguments))


def model_flags_given(arguments: Namespace) -> dict[str, Any]:
    flags = {key: getattr(arguments, key, None) for key, *_ in _MODEL_FLAGS}
    return {key: value for key, value in flags.items() if value is not None}


def _switch(word: str) -> bool:
    if word.lower() not in _SWITCH_WORDS:
        raise ArgumentTypeError(f"its variable must be one of {', '.join(_SWITCH_WORDS)}, not {word!r}")
    return _SWITCH_WORDS[word.lower()]

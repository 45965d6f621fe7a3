"""The checkpoint families, one in each file. base.py explains how to add one."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.by_name import family_by_name
from rewardserve.models.checkpoints.families.classifier import explain_refusal
from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.checkpoints.lora import with_base
from rewardserve.models.checkpoints.tensors import name_some
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.registry import named_subclasses


@cache
def all_families() -> dict[str, type[Family]]:
    return named_subclasses(__name__, Family)


def open_family(
    path: str,
    revision: str | None = None,
    name: str | None = None,
    *,
    or_language_model: bool = False,
    add_special_tokens: bool | None = None,
    template_source: str | None = None,
    template_variables: Mapping[str, Any] | None = None,
    pad_token: str | None = None,
    base_model: str | None = None,
) -> Family:
    """Opens a checkpoint as the family that is named, else as its own name or its tensors suggest.

    A plain language model is refused, unless it is named or `or_language_model` allows it.
    """
    chosen = _named(name) if name else _by_hub_name(path)
    if chosen:
        family = chosen(with_base(chosen.locate(path, revision), base_model))
    else:
        checkpoint = with_base(Checkpoint(path, revision), base_model)
        copied = family_by_name(checkpoint, path, all_families().values())
        family = (copied or _by_tensors(checkpoint, or_language_model))(checkpoint)
    family.choose_template(template_source, template_variables)
    family.check()
    _check_side_files(family)
    family.choose_special_tokens(add_special_tokens)
    if pad_token is not None:
        family.choose_pad_token(pad_token)
    family.checkpoint.check_adapter()  # A faulty one should stop the start before its base is loaded.
    return family


def _check_side_files(family: Family) -> None:
    """Refuses anything but a head in a side file, which transformers never opens and would leave out."""
    if unknown := family.checkpoint.side_tensors - set(family.head_tensors):
        raise LoadError(
            f"{family.checkpoint} has tensors in a side file that are no part of its head: "
            f"{name_some(unknown)}"
        )


def _named(name: str) -> type[Family]:
    if name not in all_families():
        raise LoadError(f"layout must be one of {', '.join(all_families())}, not {name!r}")
    return all_families()[name]


def _by_hub_name(path: str) -> type[Family] | None:
    name = path.lower() if "/" in path else path  # The hub ignores case, but a folder Demo is not the demo.
    for family in all_families().values():
        if any(fnmatchcase(name, pattern.lower()) for pattern in family.hub_names):
            return family
    return None


def _by_tensors(checkpoint: Checkpoint, or_language_model: bool) -> type[Family]:
    for priority in sorted({family.priority for family in all_families().values()}, reverse=True):
        peers = [family for family in all_families().values() if family.priority == priority]
        matches = [family for family in peers if family.recognises(checkpoint)]
        if len(matches) > 1:
            names = " or ".join(family.name for family in matches)
            raise LoadError(f"{checkpoint} fits several families; set layout to {names}")
        if matches:
            return matches[0]
    if or_language_model and not LanguageModel(checkpoint).tensor_fault():
        return LanguageModel
    raise LoadError(explain_refusal(checkpoint))

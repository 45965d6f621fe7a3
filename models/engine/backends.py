"""Chooses a model's backend: `fused` or `packed` where a prefix tree is known to be right, else `padded`."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import PretrainedConfig

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine import hardware
from rewardserve.models.engine.architectures import TreeBackend, obstacle_to_sharing, tree_backend_of
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels import choose_kernels
from rewardserve.models.engine.kernels.portable import Kernels
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.runners.adapted import AdaptedRunner
from rewardserve.models.engine.runners.attention import CacheLayout, HeadShape, TreeAttention
from rewardserve.models.engine.runners.experts import unquantized_experts_note
from rewardserve.models.engine.runners.fused import FusedDecoder
from rewardserve.models.engine.runners.graphs import GraphedDecoder
from rewardserve.models.engine.runners.hf_decoder import HuggingFaceDecoder, text_model_of
from rewardserve.models.engine.runners.padded import PaddedRunner
from rewardserve.models.engine.runners.tree import TreeDecoder, TreeRunner
from rewardserve.models.engine.selfcheck import SelfCheck
from rewardserve.models.engine.weights.adapters import Adapters
from rewardserve.models.engine.weights.loading import ModelLoader, load_weights
from rewardserve.models.engine.weights.projections import Projector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """A loaded model with its runner, and its budget of computed tokens for each batch."""

    name: str
    runner: AdaptedRunner
    budget: int
    output_device: torch.device
    kernels: dict[str, str] = field(default_factory=dict)
    prepare: Callable[[Sequence[EngineInput]], Sequence[EngineInput]] = list
    """Marks a call's inputs with what the runner has to know of them whole. Any thread may call it."""


def open_backend(
    loader: ModelLoader,
    config: PretrainedConfig,
    settings: EngineSettings,
    max_length: int,
    whole_classifier: bool,
    notes: list[str],
) -> Backend:
    """Loads the model on the fastest backend that is right for it. Adds to `notes` why it is no faster."""
    model = load_weights(loader, config, settings)
    if note := unquantized_experts_note(model, settings.quantization):
        notes.append(note)
    obstacle = "it is not a causal decoder" if whole_classifier else obstacle_to_sharing(config)
    if not obstacle and (name := tree_backend_of(config)):
        if backend := _checked_tree_backend(name, model, settings, max_length, notes):
            return backend
        del model  # The tree has taken it apart, and two might not fit.
        gc.collect()
        model = load_weights(loader, config, settings)
    else:
        obstacle = (
            obstacle or f"the {config.model_type} family has not been shown to run right on a prefix tree"
        )
        notes.append(f"Inputs run in padded batches and share no prefix, as {obstacle}.")
    budget, device = hardware.batch_tokens(settings, config), hardware.devices_of(settings)[-1]
    adapters = Adapters(model)
    adapters.hook_into(model)
    runner = PaddedRunner(model, whole_classifier, budget, device)
    if not _pads_safely(runner):
        notes.append("Inputs run one at a time, as padding could change this model's scores.")
        runner = replace(runner, may_pad=False)
    return Backend("padded", AdaptedRunner(runner, adapters), budget, device)


def _pads_safely(runner: PaddedRunner) -> bool:
    try:
        return not runner.padding_leaks()
    except Exception:  # some classifiers refuse a batch, for want of a pad token
        logger.debug("a padded batch failed", exc_info=True)
        return False


def _checked_tree_backend(
    name: TreeBackend, model: Any, settings: EngineSettings, max_length: int, notes: list[str]
) -> Backend | None:
    check = SelfCheck(model, settings, max_length)
    try:
        backend = _tree_backend(name, model, settings, notes)
        error = check.error_of(backend.runner)
        if error <= check.tolerance:
            return backend
        problem = f"it differs from plain transformers by {error:.2g}, where {check.tolerance} is allowed"
    except Exception as failure:
        logger.debug("the prefix tree failed its start-up check", exc_info=True)
        problem = f"it raised {type(failure).__name__}: {failure}"
    notes.append(f"The prefix tree failed its start-up check, so inputs run in padded batches: {problem}.")
    logger.warning(notes[-1])
    return None


@torch.inference_mode()
def _tree_backend(name: TreeBackend, model: Any, settings: EngineSettings, notes: list[str]) -> Backend:
    dtype, text_model = getattr(torch, settings.dtype), text_model_of(model)
    layout = CacheLayout(text_model)
    budget = hardware.batch_tokens(settings, model.config)
    slots = hardware.cached_tokens(settings, layout.values_per_token * dtype.itemsize)
    attentions = {
        shape: TreeAttention(shape, devices, _kernels_for(layout.devices, dtype, shape, notes), dtype, slots)
        for shape, devices in layout.caches.items()
    }
    attention, device = attentions[layout.layers[0].shape], layout.devices[0]
    adapters = Adapters(model)
    projector = Projector(settings, attention.kernels, adapters)
    described = {"layers": attention.kernels[device.type].name, "products": projector.name}

    decoder: TreeDecoder
    if name == "fused":
        decoder = FusedDecoder(model, attention, projector)
    else:
        decoder = HuggingFaceDecoder(model, layout, attentions, projector)
    projector.warm_up()
    if isinstance(decoder, FusedDecoder) and GraphedDecoder.suits(decoder, layout.devices, settings):
        decoder = GraphedDecoder(decoder, device, adapters)
        described["small passes"] = "CUDA graphs"
    runner = AdaptedRunner(TreeRunner(decoder, PrefixCache(slots), budget, projector.round_rows), adapters)
    return Backend(name, runner, budget, text_model.norm.weight.device, described)


def _kernels_for(
    devices: Sequence[torch.device], dtype: torch.dtype, shape: HeadShape, notes: list[str]
) -> dict[str, Kernels]:
    one_of_each = {device.type: device for device in devices}
    return {name: choose_kernels(device, dtype, shape.width, notes) for name, device in one_of_each.items()}

"""Chooses a model's backend: a prefix tree where one is known to be right, else `forked`, else `padded`."""

import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PretrainedConfig

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine import hardware
from rewardserve.models.engine.architectures import (
    TreeBackend,
    longrope_threshold,
    obstacle_to_sharing,
    tree_backend_of,
)
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels import choose_kernels
from rewardserve.models.engine.kernels.portable import Kernels
from rewardserve.models.engine.kernels.tiles import LONG_RUN_PAIRS
from rewardserve.models.engine.kernels.trials import choose_long_runs
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.stems import Snapshots, with_stems
from rewardserve.models.engine.runners.adapted import AdaptedRunner
from rewardserve.models.engine.runners.attention import CacheLayout, HeadShape, TreeAttention
from rewardserve.models.engine.runners.experts import unquantized_experts_note
from rewardserve.models.engine.runners.forked import ForkedRunner, ForkSplitter
from rewardserve.models.engine.runners.fused import FusedDecoder
from rewardserve.models.engine.runners.graphs import GraphedDecoder
from rewardserve.models.engine.runners.hf_decoder import HuggingFaceDecoder, text_model_of
from rewardserve.models.engine.runners.invariance import adapted_alone, is_batch_invariant
from rewardserve.models.engine.runners.long_rope import LongRope
from rewardserve.models.engine.runners.padded import PaddedRunner
from rewardserve.models.engine.runners.resumable import ResumableModel
from rewardserve.models.engine.runners.tree import TreeDecoder, TreeRunner, TreeSplitter
from rewardserve.models.engine.saved_format import saved_format
from rewardserve.models.engine.selfcheck import Prepare, SelfCheck
from rewardserve.models.engine.weights.adapters import Adapters
from rewardserve.models.engine.weights.loading import ModelLoader, load_weights
from rewardserve.models.engine.weights.projections import Projector
from rewardserve.models.engine.weights.trial import SpeedTrial

logger = logging.getLogger(__name__)

_TREE_TOLERANCE, _FORK_TOLERANCE = 0.1, 0.01  # in 16 bits; a fork rounds as transformers does
_TOKENS_WORTH_A_PASS = {"cpu": 32, "cuda": 1024}  # about what one more forward pass costs
_MOST_STATE_BYTES = {"cpu": 2 * 2**30, "cuda": 16 * 2**30}


@dataclass(frozen=True)
class Backend:
    """A loaded model with its runner, and its budget of computed tokens for each batch."""

    name: str
    runner: AdaptedRunner
    budget: int
    output_device: torch.device
    kernels: dict[str, str] = field(default_factory=dict)
    prepare: Prepare = list
    batch_invariant: bool = False
    """True if no bit of an output depends on the batch, so that `deterministic` can keep batching."""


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
    saved = saved_format(config)
    quantization = saved.name if saved and settings.quantization == "none" else settings.quantization
    if note := unquantized_experts_note(model, quantization):
        notes.append(note)
    obstacle = "it is not a causal decoder" if whole_classifier else obstacle_to_sharing(config)
    if not obstacle and (name := tree_backend_of(config)):
        build = partial(_tree_backend, name, model, settings, max_length, notes)
        check = partial(SelfCheck, model, settings, max_length, _TREE_TOLERANCE)
        if backend := _checked("The prefix tree", build, check, notes):
            return backend
        del model, build, check  # The tree has taken it apart, and two might not fit.
        gc.collect()
        model = load_weights(loader, config, settings)

    notes += SpeedTrial.of_layers(model, settings).notes()
    padded = _padded_runner(model, settings, whole_classifier, notes)
    adapters = Adapters(model)
    adapters.hook_into(model)
    if not obstacle and settings.deterministic:
        obstacle = "a forked state would make a score's last bits depend on other inputs"
    if not obstacle:
        build = partial(_forked_backend, padded, adapters, settings)
        check = partial(SelfCheck, model, settings, max_length, _FORK_TOLERANCE)
        if backend := _checked("Forking the model's state", build, check, notes):
            return backend
        obstacle = "no faster backend passed its check"
    notes.append(f"Inputs run in padded batches and share no prefix, as {obstacle}.")
    return Backend("padded", AdaptedRunner(padded, adapters), padded.budget, padded.output_device)


def _padded_runner(
    model: Any, settings: EngineSettings, whole_classifier: bool, notes: list[str]
) -> PaddedRunner:
    budget, device = hardware.batch_tokens(settings, model.config), hardware.devices_of(settings)[-1]
    runner = PaddedRunner(model, whole_classifier, budget, device)
    if _pads_safely(runner):
        return runner
    notes.append("Inputs run one at a time, as padding could change this model's scores.")
    return replace(runner, may_pad=False)


def _pads_safely(runner: PaddedRunner) -> bool:
    try:
        return not runner.padding_leaks()
    except Exception:  # some classifiers refuse a batch, for want of a pad token
        logger.debug("a padded batch failed", exc_info=True)
        return False


def _checked(
    subject: str, build: Callable[[], Backend], new_check: Callable[[], SelfCheck], notes: list[str]
) -> Backend | None:
    """Builds a backend, and returns it if it agrees with the model as it was before."""
    try:
        check = new_check()
        backend = build()
        error = check.error_of(backend.runner, backend.prepare)
        if error <= check.tolerance:
            return backend
        problem = f"it differs from plain transformers by {error:.2g}, where {check.tolerance:.2g} is allowed"
    except Exception as failure:
        logger.debug("a backend failed its start-up check", exc_info=True)
        problem = f"it raised {type(failure).__name__}: {failure}"
    notes.append(f"{subject} failed its start-up check, and is not used: {problem}.")
    logger.warning(notes[-1])
    return None


def _forked_backend(padded: PaddedRunner, adapters: Adapters, settings: EngineSettings) -> Backend:
    device = padded.output_device
    cache_bytes, copy_bytes = _state_bytes(settings)
    model, snapshots = ResumableModel(padded.model), Snapshots(cache_bytes)
    splitter = ForkSplitter(snapshots, padded.budget, model.bytes_after, room=copy_bytes)
    runner = ForkedRunner(model, padded, snapshots, splitter, copy_bytes)
    mark = _length_marker(padded.model, adapters)

    def prepare(sequences: Sequence[EngineInput]) -> Sequence[EngineInput]:
        return with_stems(mark(sequences), _TOKENS_WORTH_A_PASS[device.type])

    return Backend("forked", AdaptedRunner(runner, adapters), padded.budget, device, prepare=prepare)


def _state_bytes(settings: EngineSettings) -> tuple[int, int]:
    """Returns the memory for recent prompts' states, and for the copies of one state in a forward pass."""
    devices = hardware.devices_of(settings)
    spare = min(_MOST_STATE_BYTES[devices[0].type], *map(hardware.spare_bytes, devices))
    cache = spare if settings.prefix_cache_mb is None else settings.prefix_cache_mb * 2**20
    return (cache // 2, cache // 2) if settings.gpu_memory_mb else (cache, spare // 2)


def _length_marker(model: Any, adapters: Adapters) -> Prepare:
    threshold = longrope_threshold(model.config)
    return LongRope(model, adapters, threshold).mark if threshold else list


@torch.inference_mode()
def _tree_backend(
    name: TreeBackend, model: Any, settings: EngineSettings, max_length: int, notes: list[str]
) -> Backend:
    dtype, text_model = getattr(torch, settings.dtype), text_model_of(model)
    layout = CacheLayout(text_model)
    budget = hardware.batch_tokens(settings, model.config)
    unquantized = settings.quantization == "none" and not saved_format(model.config)
    fixed_order = settings.deterministic and name == "fused" and unquantized
    kernels = {
        shape: _kernels_for(layout.devices, dtype, shape, notes, fixed_order) for shape in layout.caches
    }
    fixed_order = fixed_order and all(each.fixed_order for own in kernels.values() for each in own.values())
    bytes_per_token = layout.values_per_token * dtype.itemsize
    slots = (
        hardware.cached_tokens(settings, bytes_per_token) if fixed_order or not settings.deterministic else 0
    )
    attentions = {
        shape: TreeAttention(shape, devices, kernels[shape], dtype, slots)
        for shape, devices in layout.caches.items()
    }
    attention, device = attentions[layout.layers[0].shape], layout.devices[0]
    adapters = Adapters(model)
    projector = Projector(settings, attention.kernels, adapters, fixed_order)

    decoder: TreeDecoder
    if name == "fused":
        decoder = FusedDecoder(model, attention, projector)
    else:
        decoder = HuggingFaceDecoder(model, layout, attentions, projector)
    described = {"layers": attention.kernels[device.type].name, "products": projector.name}
    notes += projector.speed_notes()
    projector.warm_up()
    # A choice made by the clock could differ between two starts.
    may_try = settings.kernel_trials and not settings.deterministic
    if may_try:
        described |= _run_trials(decoder, attentions.values(), device, budget, max_length)
    if isinstance(decoder, FusedDecoder) and GraphedDecoder.suits(decoder, layout.devices, settings):
        most_rows = hardware.graph_tokens(settings, model.config, budget) if may_try else 0
        decoder = GraphedDecoder(decoder, device, adapters, most_rows)
        described["small passes"] = f"CUDA graphs of up to {decoder.most_rows} tokens"
    cache = PrefixCache(slots, hardware.held_tokens(settings, bytes_per_token))
    splitter = TreeSplitter(cache, budget, [each.pool for each in attentions.values()])
    runner = TreeRunner(decoder, cache, budget, projector.round_rows, splitter, projector.fixed_order)
    mark, output_device = _length_marker(model, adapters), text_model.norm.weight.device
    backend = Backend(name, AdaptedRunner(runner, adapters), budget, output_device, described, mark)
    if not settings.deterministic:
        return backend
    return _batching_if_invariant(
        backend, projector.fixed_order, text_model.config.vocab_size, max_length, notes
    )


def _run_trials(
    decoder: TreeDecoder,
    attentions: Iterable[TreeAttention],
    device: torch.device,
    budget: int,
    max_length: int,
) -> dict[str, str]:
    """Tries the kernels that are faster only on some machines, and describes those that are kept."""
    kept = {}
    for attention in attentions if max_length**2 > LONG_RUN_PAIRS else ():
        kernels, shape = attention.kernels[device.type], attention.shape
        if name := choose_long_runs(
            kernels, device, attention.dtype, shape.group, shape.key_heads, shape.width
        ):
            kept["long runs"] = name
    if isinstance(decoder, FusedDecoder) and (steps := decoder.try_fused_matmuls(budget)):
        kept["inside the matmuls"] = " and ".join(steps)
    return kept


def _batching_if_invariant(
    backend: Backend, fixed_order: bool, vocabulary: int, max_length: int, notes: list[str]
) -> Backend:
    """Lets a deterministic backend keep batching, if its kernels promise the same bits and a check agrees."""
    if fixed_order and is_batch_invariant(backend.runner, vocabulary, max_length):
        return replace(
            backend, prepare=lambda inputs: adapted_alone(backend.prepare(inputs)), batch_invariant=True
        )
    reason = "gave other bits in another batch" if fixed_order else "do not sum in a fixed order"
    notes.append(
        f"Deterministic inputs run one to a batch and share no prefix, as this model's kernels {reason}."
    )
    return backend


def _kernels_for(
    devices: Sequence[torch.device], dtype: torch.dtype, shape: HeadShape, notes: list[str], fixed_order: bool
) -> dict[str, Kernels]:
    one_of_each = {device.type: device for device in devices}
    return {
        name: choose_kernels(device, dtype, shape.width, notes, fixed_order=fixed_order)
        for name, device in one_of_each.items()
    }

"""The backbone of a model whose weights this process holds."""

import asyncio
import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from transformers import PretrainedConfig

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.backbone import Backbone, HeadLoader
from rewardserve.models.engine.backends import open_backend
from rewardserve.models.engine.hardware import resolve_settings
from rewardserve.models.engine.inputs import Adapter, BatchReport, EngineInfo, EngineInput, EngineOutput, Head
from rewardserve.models.engine.offload import Offloaded
from rewardserve.models.engine.runners.adapted import AdaptedRunner
from rewardserve.models.engine.saved_format import saved_format
from rewardserve.models.engine.scheduler import Scheduler
from rewardserve.models.engine.weights.loading import ModelLoader


class LocalBackbone:
    """Loads a model onto its device, and runs callers' sequences through it in batches.

    `load_model` returns a causal base model, or a whole classifier whose logits count as position 0.
    """

    def __init__(
        self,
        load_model: ModelLoader,
        config: PretrainedConfig,
        settings: EngineSettings,
        *,
        max_length: int,
        whole_classifier: bool = False,
    ) -> None:
        settings = resolve_settings(settings, config)
        notes: list[str] = []
        try:
            backend = open_backend(load_model, config, settings, max_length, whole_classifier, notes)
        except torch.OutOfMemoryError:
            advice = "use more GPUs, or int8 or nf4, which quantize while they load"
            raise LoadError(f"the model does not fit in the GPU's memory: {advice}") from None
        self.output_device = backend.output_device
        self.info = EngineInfo(
            device=settings.device,
            dtype=settings.dtype,
            quantization=settings.quantization,
            path=backend.name,
            max_batch_tokens=backend.budget,
            deterministic=settings.deterministic,
            kernels=backend.kernels,
            notes=tuple(notes),
            saved_quantization=saved.name if (saved := saved_format(config)) else None,
        )
        self.check_adapter = backend.runner.adapters.check
        """Raises LoadError for an adapter that was made for another model."""
        self._prepare = backend.prepare
        self._batches_deterministically = backend.batch_invariant
        one_per_batch = settings.deterministic and not backend.batch_invariant
        self._loaded = _LoadedModel(backend.runner, one_per_batch=one_per_batch)
        self.observers = self._loaded.observers
        """Functions that are called after each batch, on the device's thread."""
        self._adapter: Adapter | None = None

    def under(self, adapter: Adapter) -> "LocalBackbone":
        """Returns a backbone with the same weights and queue, which runs everything under this adapter."""
        self.check_adapter(adapter)
        adapted = copy.copy(self)
        adapted._adapter = adapter
        if self._batches_deterministically:
            note = "Deterministic inputs under an adapter run one to a batch and share no prefix."
            adapted.info = replace(self.info, notes=(*self.info.notes, note))
        self._loaded.adapters.add(adapter)
        return adapted

    def shares_weights(self, other: Backbone) -> bool:
        return isinstance(other, LocalBackbone) and self._loaded is other._loaded

    def load_head(self, load: HeadLoader) -> Head:
        return load(self.output_device)

    @property
    def broken(self) -> bool:
        """True once the device has failed for good, so that only a new process can score again."""
        return self._scheduler.broken

    @property
    def queued_tokens(self) -> int:
        return self._scheduler.queued_tokens

    async def run(self, sequences: Sequence[EngineInput]) -> EngineOutput:
        if self._adapter:
            sequences = [sequence.under(self._adapter) for sequence in sequences]
        return await asyncio.wrap_future(self._scheduler.submit(self._prepare(sequences)))

    def sleep(self) -> None:
        """Finishes the accepted work, and then frees the caches and takes the weights off the device."""
        self._loaded.sleep()

    def wake(self) -> None:
        self._loaded.wake()

    def close(self) -> None:
        self._loaded.close()

    @property
    def _scheduler(self) -> Scheduler:
        return self._loaded.scheduler


class _LoadedModel:
    """What a backbone shares with its adapted copies. It has a running scheduler unless it sleeps."""

    def __init__(self, runner: AdaptedRunner, *, one_per_batch: bool) -> None:
        self.observers: list[Callable[[BatchReport], None]] = []
        self.adapters: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._runner: AdaptedRunner | None = runner
        self._one_per_batch = one_per_batch
        self._offloaded: Offloaded | None = None
        self._start(runner)

    def sleep(self) -> None:
        if self._offloaded or self._runner is None or self.scheduler.broken:
            return
        self.scheduler.close()  # Even a batch whose caller has left must end before its weights go.
        try:
            self._runner.adapters.active = None  # Or the CUDA graphs would record it on waking.
            self._runner.recover()
            self._offloaded = Offloaded([self._runner, *self.adapters])
        except BaseException:
            self._start(self._runner)
            raise

    def wake(self) -> None:
        if self._offloaded and self._runner:
            self._offloaded.restore()
            self._offloaded = None
            self._start(self._runner)

    def close(self) -> None:
        self.scheduler.close()
        if self._offloaded:
            self._offloaded.close()
        self._runner = self._offloaded = None

    def _start(self, runner: AdaptedRunner) -> None:
        self.scheduler = Scheduler(runner, one_per_batch=self._one_per_batch)
        self.scheduler.observers = self.observers
        weakref.finalize(self, self.scheduler.stop)  # its thread would keep the weights alive

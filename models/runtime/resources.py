"""The weights and models that are shared within one process."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError, UnavailableError
from rewardserve.models.core.validation import error_context
from rewardserve.models.engine import footprint
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.hardware import resolve_settings
from rewardserve.models.engine.inputs import Adapter
from rewardserve.models.engine.local_backbone import LocalBackbone
from rewardserve.models.engine.offload import Offloaded, release_unused_memory


class Weights(Protocol):
    """Weights that can leave their device. Each method does nothing if they are in that state already."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


W = TypeVar("W", bound=Weights)


class Resources:
    """Models built with the same `Resources` load a backbone that they have in common only once.

    They also sleep and wake together.
    """

    def __init__(self, processes: int = 1, replacing: "Resources | None" = None) -> None:
        """`replacing` holds an earlier version of the models. Weights that have not changed are shared."""
        self.processes = processes
        """How many processes hold the same models for one replica, and so divide its rule workers."""
        self.built: dict[str, Any] = {}
        """The `Scorer` of each model built so far, by name, for kinds that are made of others."""
        self.generating: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        """The weights that generate text. They last as long as a generator holds them."""
        self.calls = 0
        """The calls that are using the models now."""
        self._is_replacement = replacing is not None
        self._replaces_awake = replacing is not None and not replacing._asleep
        self._earlier_generating = WeakValueDictionary(replacing.generating if replacing else {})
        self._backbones: dict[Hashable, LocalBackbone] = replacing._backbones if replacing else {}
        self._users: Counter[Hashable] = replacing._users if replacing else Counter()
        self._adapters: WeakValueDictionary[Hashable, Adapter] = (
            replacing._adapters if replacing else WeakValueDictionary()
        )
        self._unchecked: list[Checkpoint] = []
        self._asleep: bool = False
        self._offloaded_heads: Offloaded | None = None
        self._calls_changed = threading.Condition()
        self._moving = threading.Lock()

    @property
    def broken(self) -> bool:
        """True if a device has failed for good, so that only a new process can score again."""
        return any(each.broken for each in (*self._backbones.values(), *self.generating.values()))

    def acquire(self, family: Family, engine: EngineSettings, max_length: int) -> Backbone:
        """Loads a backbone, or shares a loaded one. `max_length` bounds a new one's start-up check."""
        self._unchecked.append(family.checkpoint)
        whole = family.whole_classifier
        key = (family.backbone_digest, whole, engine)
        if key not in self._backbones:
            fitted = self._fitted(family, engine)
            self._backbones[key] = LocalBackbone(
                family.load_model, family.config, fitted, max_length=max_length, whole_classifier=whole
            )
        self._users[key] += 1
        backbone = self._backbones[key]
        try:
            backbone.wake()
            adapter = self._adapter(family, backbone)
            return backbone.under(adapter) if adapter else backbone
        except BaseException:
            self.release(backbone)
            raise

    def acquire_generating(self, family: Family, engine: EngineSettings, load: Callable[[], W]) -> W:
        """Loads weights that generate text, or shares loaded ones."""
        self._unchecked.append(family.checkpoint)
        key = (family.name, family.checkpoint.digest, engine)
        weights: W | None = self.generating.get(key) or self._earlier_generating.get(key)
        if weights is None:
            self._fitted(family, engine)
            weights = load()
        weights.wake()
        self.generating[key] = weights
        return weights

    def require_unchanged_files(self) -> None:
        """Raises LoadError if weights acquired since the last such check may not be those of their digest."""
        unchecked, self._unchecked = self._unchecked, []
        for checkpoint in unchecked:
            if checkpoint.has_changed():
                raise LoadError(f"the files of {checkpoint} changed while they were being loaded")

    def release(self, backbone: Backbone) -> None:
        key = next(key for key, held in self._backbones.items() if held.shares_weights(backbone))
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self._backbones.pop(key).close()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the models awake during a call, or raises UnavailableError if they are asleep."""
        with self._calls_changed:
            if self._asleep:
                raise UnavailableError("asleep", "the model is asleep; wake it, and try again")
            self.calls += 1
        try:
            yield
        finally:
            with self._calls_changed:
                self.calls -= 1
                self._calls_changed.notify_all()

    def sleep(self) -> None:
        """Waits for the calls in progress, and takes everything off the device. A failure leaves it awake."""
        with self._moving, error_context("the weights cannot be moved off the device"):
            try:
                with self._calls_changed:
                    self._asleep = True
                    self._calls_changed.wait_for(lambda: not self.calls)
                self._offload()
            except BaseException:
                self._restore()
                raise

    def wake(self) -> None:
        """Brings everything back to the device. A failure leaves it asleep."""
        with self._moving, error_context("the weights cannot be moved back to the device"):
            try:
                self._restore()
            except BaseException:
                self._offload()
                raise

    def _offload(self) -> None:
        for weights in self._weights():
            weights.sleep()
        if self._offloaded_heads is None:
            heads = [head for scorer in self.built.values() for _, head in scorer.kind.heads]
            self._offloaded_heads = Offloaded(heads, apart=(Resources, LocalBackbone))
        release_unused_memory()

    def _restore(self) -> None:
        for weights in self._weights():
            weights.wake()
        if self._offloaded_heads:
            self._offloaded_heads.restore()
        self._offloaded_heads, self._asleep = None, False

    def _weights(self) -> list[Weights]:
        backbones = [each for scorer in self.built.values() for each in scorer.kind.backbones]
        return [*(each for each in backbones if isinstance(each, LocalBackbone)), *self.generating.values()]

    def _adapter(self, family: Family, backbone: LocalBackbone) -> Adapter | None:
        """An adapter sleeps with its backbone, so no other may have it, even with the same weights."""
        key = (backbone, family.checkpoint.digest)
        if adapter := self._adapters.get(key) or family.checkpoint.load_adapter():
            self._adapters[key] = adapter
        return adapter

    def _fitted(self, family: Family, engine: EngineSettings) -> EngineSettings:
        """Returns the settings with which new weights keep to their bound, or raises LoadError."""
        if not self._is_replacement and engine.gpu_memory_mb is None:
            return engine
        engine = resolve_settings(engine, family.config)
        shapes = {name: each.shape for name, each in family.checkpoint.tensors.items()}
        weights = footprint.weight_bytes(shapes, family.config, engine)
        fitted = footprint.within_bound(engine, family.config, weights)
        if self._is_replacement:
            # A cache that cannot be allocated would leave the model on a slower backend, with only a note.
            cache = 0 if fitted.device == "cpu" else (fitted.prefix_cache_mb or 0) * 2**20
            most = max(footprint.loading_bytes(shapes, family.config, engine), weights + cache)
            footprint.require_room(most, engine, while_serving=self._replaces_awake)
        return fitted

"""The description of what the replicas will load, and where."""

import asyncio
import hashlib
import math
import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rewardserve.models.catalog import Catalog
from rewardserve.models.config.placement import Placement
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.validation import error_context
from rewardserve.serve.config.scaling import MOST_FRONT_ENDS, ReplicaShape

if TYPE_CHECKING:
    from rewardserve.models.kinds.base.kind import Kind
    from rewardserve.models.model import RewardModel
    from rewardserve.models.runtime.resources import Resources
    from rewardserve.serve.engines.pool import EnginePool

_FRONT_ENDS_A_GPU = 4
_CORES_FOR_A_FRONT_END = 8
_ONE_PROCESS = ReplicaShape()


@dataclass(frozen=True)
class DeploymentSpec:
    """The models to serve and the GPUs that they need, in a form that travels to every replica."""

    pickled_models: bytes
    """The models' settings. They stay pickled so that the processes that pass them on never import torch."""
    default: str | None
    gpus: float
    """The GPUs of each replica."""
    holds_weights: bool
    """True if any model that has no placement has weights."""
    placed: Mapping[str, Placement]
    """The models that have a deployment of their own, each with its GPUs resolved."""
    resolved: bool = True
    """True once revisions, files and dtypes are fixed. Otherwise the first replica to start fixes them."""
    version: str = ""
    """A digest of the settings that an outline was made from, or the id of a reload's version."""

    @classmethod
    def resolve(cls, catalog: Catalog) -> "DeploymentSpec":
        """Checks and downloads every model, without loading any weights."""
        from rewardserve.models.loading import prepare_all

        return cls._of(prepare_all([*map(_with_placement, catalog.settings())]), catalog.default)

    @classmethod
    def outline(cls, catalog: Catalog, gpus: float | None, has_gpus: bool) -> "DeploymentSpec":
        """Makes an unresolved spec, with no checkpoint or GPU at hand. `gpus` is for each replica."""
        models = [
            _with_device(_with_placement(model), has_gpus if model.placement or gpus is None else gpus > 0)
            for model in catalog.settings()
        ]
        spec = cls._of(models, catalog.default)
        if gpus is not None and spec.gpus > math.ceil(gpus):
            raise LoadError(f"gpus is {gpus:g}, but the models' device and gpus settings use {spec.gpus}")
        version = hashlib.sha256(repr((catalog.models, spec.gpus, spec.placed)).encode()).hexdigest()
        return replace(spec, gpus=spec.gpus if gpus is None else gpus, resolved=False, version=version)

    @classmethod
    def _of(cls, models: list[ModelSettings], default: str | None) -> "DeploymentSpec":
        models = [*map(_with_gpus_resolved, models)]
        placed = {model.name: model.placement for model in models if model.placement}
        with_weights = [model for model in models if model.path and not model.placement]
        gpus = max(map(_gpus, with_weights), default=0)
        return cls(pickle.dumps(models), default, gpus, bool(with_weights), placed)

    def revised(self, catalog: Catalog, version: str) -> "DeploymentSpec":
        """Outlines other models for the processes and GPUs of this spec, or raises LoadError."""
        models = []
        for model in catalog.settings():
            running = self.placed.get(model.name) if model.placement else None
            on_a_gpu = bool(running.gpus if running else self.gpus)
            models.append(_with_device(_with_placement(model), on_a_gpu))
        spec = self._of(models, catalog.default)
        for name, placement in spec.placed.items():
            if placement != self.placed.get(name):
                raise LoadError(f"model {name} has a new placement, which takes a restart")
        if spec.gpus > math.ceil(self.gpus):
            raise LoadError(f"the models need {spec.gpus} GPU(s) in each replica, and more take a restart")
        if spec.holds_weights and not self.holds_weights:
            raise LoadError("the replicas were started without weights, so giving them some takes a restart")
        return replace(spec, gpus=self.gpus, resolved=False, version=version)

    def in_engine(self, placed: str | None) -> list[str]:
        """Lists the models of the engine that was deployed for the `placed` one, or else of a replica's."""
        return [name for name in self.placed if name == placed] if placed else self.unplaced_with_weights()

    def unplaced_with_weights(self) -> list[str]:
        return [name for name, model in self._models().items() if model.path and not model.placement]

    def in_front_ends(self, shape: ReplicaShape) -> list[str]:
        """Lists the models that no engine holds."""
        hosted = {*self.placed, *(self.unplaced_with_weights() if shape.has_engine else ())}
        return [name for name in self._models() if name not in hosted]

    def resolved_for(self, names: Sequence[str]) -> "DeploymentSpec":
        """Prepares the named models, unless that has been done."""
        from rewardserve.models.loading import prepare

        if self.resolved:
            return self
        models = self._models()
        for name in names:
            with error_context(f"model {name}"):
                models[name] = prepare(models[name])
        return replace(self, pickled_models=pickle.dumps(list(models.values())), resolved=True)

    def default_front_ends(self, replicas: int, cores: int) -> int:
        """Chooses the number of front ends for each replica, where all the processes share these cores."""
        engines = self.model_processes(replicas)
        if self.gpus_needed(replicas):
            most = min(_FRONT_ENDS_A_GPU * math.ceil(engines / replicas), MOST_FRONT_ENDS)
            return max(1, min((cores - engines) // replicas, most))
        # On the CPU the model is the limit. Replicas need front ends to keep a prompt's calls together.
        return int(self.holds_weights and (replicas > 1 or cores >= _CORES_FOR_A_FRONT_END))

    def gpus_needed(self, replicas: int) -> int:
        """Counts the GPUs for all replicas. A fraction must fit on one, so three of 0.6 need three."""
        shares = [self.gpus or 0.0] * replicas
        shares += [where.gpus or 0.0 for where in self.placed.values() for _ in range(where.replicas)]
        loads: list[float] = []
        for fraction in sorted((share for share in shares if 0 < share < 1), reverse=True):
            fitting = [gpu for gpu, load in enumerate(loads) if round(load + fraction, 4) <= 1]
            loads.append(fraction + (loads.pop(fitting[0]) if fitting else 0))
        return len(loads) + sum(map(int, shares))

    def model_processes(self, replicas: int) -> int:
        """Counts the processes that run a model, and so divide the cores."""
        return max(1, replicas * self.holds_weights + sum(where.replicas for where in self.placed.values()))

    async def load(
        self,
        engines: Sequence["EnginePool"] = (),
        shape: ReplicaShape = _ONE_PROCESS,
        resources: "Resources | None" = None,
    ) -> list["RewardModel"]:
        """Builds all the models for a front end. Its `engines` load theirs at the same time."""
        from rewardserve.models.dependencies import member_names
        from rewardserve.models.loading import adopt, build_all
        from rewardserve.models.runtime.resources import Resources
        from rewardserve.serve.admin.changed_files import build_unchanged, close_all, kinds_on_engines

        models, resources = self._models(), resources or Resources(shape.processes)
        plain = [models[name] for name in self.in_front_ends(shape) if not member_names(models[name])]
        with ExitStack() as undo:
            built = await asyncio.to_thread(build_unchanged, plain, resources)
            undo.callback(close_all, built)
            for pool in engines:
                inventory = await pool.inventory()
                kinds = await asyncio.to_thread(kinds_on_engines, inventory, pool, resources, shape)
                built |= {kind.settings.name: adopt(kind) for kind in kinds}
            built |= build_all([model for name, model in models.items() if name not in built], resources)
            undo.pop_all()
        return [built[name] for name in models]

    async def load_kinds(
        self, names: Sequence[str], resources: "Resources | None" = None
    ) -> list["Kind[Any, Any]"]:
        """Builds the named models for an engine, and returns once each has given a real score."""
        from rewardserve.models.runtime.resources import Resources
        from rewardserve.serve.admin.changed_files import build_unchanged, close_all
        from rewardserve.serve.service.health import first_probe

        models, resources = self._models(), resources or Resources()
        with ExitStack() as undo:
            built = await asyncio.to_thread(build_unchanged, [models[name] for name in names], resources)
            undo.callback(close_all, built)
            for name in names:
                await first_probe(built[name])  # The front ends wait for an endpoint that is not up yet.
            undo.pop_all()
        return [resources.built[name].kind for name in names]

    def _models(self) -> dict[str, ModelSettings]:
        return {model.name: model for model in pickle.loads(self.pickled_models)}


def _with_placement(model: ModelSettings) -> ModelSettings:
    """Fills in a model's device and GPUs from its placement, where its own settings leave them open."""
    gpus = model.placement.gpus if model.placement else None
    if gpus is None or model.path is None:
        return model
    engine = model.engine
    if engine.device == "auto":
        engine = replace(engine, device="cuda" if gpus else "cpu")
    if engine.device == "cuda" and engine.gpus == 1 and gpus > 1:
        engine = replace(engine, gpus=int(gpus))
    model = replace(model, engine=engine)
    if _gpus(model) != math.ceil(gpus):
        raise LoadError(
            f"model {model.name}: its placement has {gpus} GPU(s), but its device and gpus settings use "
            f"{_gpus(model)}; leave those out, or make them agree"
        )
    return model


def _with_device(model: ModelSettings, on_a_gpu: bool) -> ModelSettings:
    if model.path is None or model.engine.device != "auto":
        return model
    device = "cuda" if on_a_gpu or model.engine.gpus > 1 else "cpu"
    return replace(model, engine=replace(model.engine, device=device))


def _with_gpus_resolved(model: ModelSettings) -> ModelSettings:
    if model.placement is None or model.placement.gpus is not None:
        return model
    return replace(model, placement=replace(model.placement, gpus=_gpus(model)))


def _gpus(model: ModelSettings) -> int:
    """Counts a model's GPUs. Ray numbers a replica's from 0, so `cuda:N` must hold those below N too."""
    device, _, index = model.engine.device.partition(":")
    return int(index or 0) + model.engine.gpus if device == "cuda" else 0

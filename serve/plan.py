"""Exactly what the replicas will load, and where."""

import asyncio
import hashlib
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rewardserve.models.catalog import Catalog
from rewardserve.models.errors import LoadError
from rewardserve.models.keys import blaming
from rewardserve.models.placement import Placement
from rewardserve.models.settings import ModelSettings

if TYPE_CHECKING:
    from rewardserve.models.kinds.base import Kind
    from rewardserve.models.model import RewardModel
    from rewardserve.models.remote import Send


@dataclass(frozen=True)
class Plan:
    pickled_models: bytes
    """Kept opaque, like the late imports here, so that the processes that pass it on never import torch."""
    default: str | None
    gpus: float
    """For each replica that answers HTTP."""
    holds_weights: bool
    """Whether those replicas do."""
    placed: Mapping[str, Placement]
    """The models that have a deployment of their own, each with its GPUs settled."""
    settled: bool = True
    """Whether the models have been prepared. If not, the first replica to start does it for all."""
    origin: str = ""
    """A digest of the settings that an outline was made from."""

    @classmethod
    def settle(cls, catalog: Catalog) -> "Plan":
        """Checks and downloads every model, without loading any weights."""
        from rewardserve.models.loading import prepare_all

        return cls._of(prepare_all([*map(_on_its_cards, catalog.settings())]), catalog.default)

    @classmethod
    def outline(cls, catalog: Catalog, gpus: float | None, has_cards: bool) -> "Plan":
        """Needs neither the checkpoints nor the replicas' hardware. `gpus` is for those that answer HTTP."""
        models = [
            _with_device(_on_its_cards(model), has_cards if model.placement or gpus is None else gpus > 0)
            for model in catalog.settings()
        ]
        plan = cls._of(models, catalog.default)
        if gpus is not None and plan.gpus > math.ceil(gpus):
            raise LoadError(f"gpus is {gpus}, but the models' device and gpus settings use {plan.gpus}")
        origin = hashlib.sha256(repr((catalog.models, plan.gpus, plan.placed)).encode()).hexdigest()
        return replace(plan, gpus=plan.gpus if gpus is None else gpus, settled=False, origin=origin)

    @classmethod
    def _of(cls, models: list[ModelSettings], default: str | None) -> "Plan":
        models = [*map(_with_gpus_settled, models)]
        placed = {model.name: model.placement for model in models if model.placement}
        weighty = [model for model in models if model.path and not model.placement]
        gpus = max(map(_gpus, weighty), default=0)
        return cls(pickle.dumps(models), default, gpus, bool(weighty), placed)

    def settled_for(self, placed: str | None) -> "Plan":
        """Prepares the one placed model, or else those of the replicas that answer HTTP."""
        from rewardserve.models.loading import prepare

        if self.settled:
            return self
        models = self._models()
        own = [placed] if placed else [name for name in models if name not in self.placed]
        for name in own:
            with blaming(f"model {name}"):
                models[name] = prepare(models[name])
        return replace(self, pickled_models=pickle.dumps(list(models.values())), settled=True)

    def cards_needed(self, replicas: int) -> int:
        """A fraction must fit on one card, so three replicas of 0.6 need three."""
        shares = [self.gpus or 0.0] * replicas
        shares += [where.gpus or 0.0 for where in self.placed.values() for _ in range(where.replicas)]
        loads: list[float] = []
        for fraction in sorted((share for share in shares if 0 < share < 1), reverse=True):
            roomy = [card for card, load in enumerate(loads) if round(load + fraction, 4) <= 1]
            loads.append(fraction + (loads.pop(roomy[0]) if roomy else 0))
        return len(loads) + sum(map(int, shares))

    def computing_processes(self, replicas: int) -> int:
        """Those that divide the cores."""
        return max(1, replicas * self.holds_weights + sum(where.replicas for where in self.placed.values()))

    async def load(self, senders: Mapping[str, "Send"]) -> list["RewardModel"]:
        """All the models. `senders` reach the placed ones, which load at the same time."""
        from rewardserve.models.dependencies import member_names
        from rewardserve.models.loading import adopt, build_all
        from rewardserve.models.remote import RemoteKind
        from rewardserve.models.resources import Resources

        models, resources = self._models(), Resources()
        plain = [model for model in models.values() if not (model.placement or member_names(model))]
        built = await asyncio.to_thread(build_all, plain, resources)
        for name in self.placed:
            built[name] = adopt(await RemoteKind.connect(models[name], resources, senders[name]))
        built |= build_all([model for name, model in models.items() if name not in built], resources)
        return [built[name] for name in models]

    async def load_placed(self, name: str) -> "Kind[Any, Any]":
        """Returns once it has given a real score."""
        from rewardserve.models.call import Call
        from rewardserve.models.loading import build_kind
        from rewardserve.models.resources import Resources

        settings = self._models()[name]
        with blaming(f"cannot load {name}"):
            kind = await asyncio.to_thread(build_kind, settings, Resources())
            kind.admit(settings.defaults)
            await kind.probe(Call(settings.defaults))
        return kind

    def _models(self) -> dict[str, ModelSettings]:
        return {model.name: model for model in pickle.loads(self.pickled_models)}


def _on_its_cards(model: ModelSettings) -> ModelSettings:
    """A placement's `gpus` decides what the model's own settings leave open."""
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


def _with_device(model: ModelSettings, on_a_card: bool) -> ModelSettings:
    if model.path is None or model.engine.device != "auto":
        return model
    device = "cuda" if on_a_card or model.engine.gpus > 1 else "cpu"
    return replace(model, engine=replace(model.engine, device=device))


def _with_gpus_settled(model: ModelSettings) -> ModelSettings:
    if model.placement is None or model.placement.gpus is not None:
        return model
    return replace(model, placement=replace(model.placement, gpus=_gpus(model)))


def _gpus(model: ModelSettings) -> int:
    """Ray numbers a replica's cards from 0, so one that uses `cuda:N` must hold those below N too."""
    device, _, index = model.engine.device.partition(":")
    return int(index or 0) + model.engine.gpus if device == "cuda" else 0

"""A front end's side of the models whose weights an engine holds. `hosting` has the engine's side."""

from collections.abc import Iterator, Sequence
from typing import Any

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.pooling import Pooled, PoolingInput
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.core.validation import error_context
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.remote_backbone import RemoteBackbone, Send
from rewardserve.models.hosting import HostedModel, Inventory, PairRequest, PoolingRequest
from rewardserve.models.kinds import kind_named
from rewardserve.models.kinds.base.kind import Kind, Preference, Reward
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources


def remote_kinds(
    inventory: Inventory, send: Send, resources: Resources, *, tokenize_here: bool
) -> list[Kind[Any, Any]]:
    """Builds a kind with no weights for each of an engine's models.

    With `tokenize_here`, this process opens their checkpoints and sends token ids, wherever a kind only
    runs backbones. Otherwise it sends pairs.
    """
    kinds: list[Kind[Any, Any]] = []
    tokenized = [model for model in inventory.models if tokenize_here and _only_runs_backbones(model)]
    backbones = [
        RemoteBackbone(number, info, send, _head_numbers(tokenized, number))
        for number, info in enumerate(inventory.backbones)
    ]
    for model in tokenized:
        with error_context(f"cannot load {model.settings.name}"):
            kinds.append(_tokenizing_kind(model, [backbones[at] for at in model.backbones], resources))
    return kinds + [
        RemoteKind(model, resources, send) for model in inventory.models if model not in tokenized
    ]


def _only_runs_backbones(model: HostedModel) -> bool:
    return bool(model.backbones) and not kind_named(str(model.settings.kind)).generates


def _head_numbers(models: Sequence[HostedModel], backbone: int) -> Iterator[int]:
    return (head for model in models for owner, head in model.heads if owner == backbone)


def _tokenizing_kind(
    model: HostedModel, backbones: list[RemoteBackbone], shared: Resources
) -> Kind[Any, Any]:
    kind = kind_named(str(model.settings.kind))(model.settings, _RemoteResources(shared, backbones))
    if digest_of(kind.identity()) != digest_of(model.identity) or len(kind.heads) != len(model.heads):
        raise LoadError("this front end and the engine differ in their files or their libraries' versions")
    return kind


class _RemoteResources(Resources):
    """Gives one kind the backbones that its twin in the engine acquired, in the same order."""

    def __init__(self, shared: Resources, backbones: Sequence[RemoteBackbone]) -> None:
        super().__init__()
        self.built = shared.built
        self._unacquired = iter(backbones)

    def acquire(self, family: Family, engine: EngineSettings, max_length: int) -> Backbone:
        return next(self._unacquired)

    def release(self, backbone: Backbone) -> None:
        """Does nothing, as the weights belong to the engine."""


class RemoteKind(Kind[None, Pair]):
    """A model that does all its work in the engine's process, tokenizing included."""

    def __init__(self, model: HostedModel, resources: Resources, send: Send) -> None:
        super().__init__(model.settings, resources)
        self._send, self._model = send, model
        self.can, self.takes_options, self.reads_fields = model.can, model.takes_options, model.reads_fields
        self.max_candidates, self.scores_groups = model.max_candidates, model.scores_groups

    @classmethod
    def parse_config(cls, settings: ModelSettings) -> None:
        """Does nothing, as the engine has validated the kind's settings."""

    def preprocess(self, pair: Pair, options: Options) -> Pair:
        return pair

    async def score(self, items: Sequence[Pair], call: Call) -> list[Reward | ItemError]:
        return list(await self._request("score", items, call))

    async def rank(self, items: Sequence[Pair], call: Call) -> list[Reward | ItemError]:
        return list(await self._request("rank", items, call))

    async def compare(self, a: Pair, b: Pair, call: Call) -> Preference:
        preference: Preference = await self._request("compare", [a, b], call)
        return preference

    async def render_all(self, items: Sequence[Pair], call: Call) -> list[RenderedInput | ItemError]:
        return list(await self._request("render", items, call))

    async def pool(self, inputs: Sequence[PoolingInput], call: Call) -> list[Pooled]:
        outputs, usage, timing = await self._send(PoolingRequest(self.settings.name, inputs))
        call.add_costs([(usage, timing)])
        return list(outputs)

    async def probe(self, call: Call) -> None:
        await self._request("probe", [], call)

    def identity(self) -> dict[str, Any]:
        return self._model.identity

    def describe(self) -> dict[str, Any]:
        return self._model.description

    def __str__(self) -> str:
        return self._model.label

    async def _request(self, action: str, pairs: Sequence[Pair], call: Call) -> Any:
        result, usage, timing = await self._send(PairRequest(self.settings.name, action, pairs, call.options))
        call.add_costs([(usage, timing)])
        return result

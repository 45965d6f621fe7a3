"""The engine's side of a model that front ends use from other processes. `remote` has their side.

The messages are pickled, so both ends must belong to one service. The server's RPC carries them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.pooling import PoolingInput
from rewardserve.models.engine.inputs import EngineInfo
from rewardserve.models.engine.remote_backbone import EngineRequest
from rewardserve.models.kinds.base.kind import Kind, all_or_raise, run_valid
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources

_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class HostedModel:
    """All that a front end needs to know of one of an engine's models."""

    settings: ModelSettings
    label: str
    can: tuple[str, ...]
    takes_options: tuple[str, ...]
    reads_fields: tuple[str, ...]
    max_candidates: int | None
    scores_groups: bool
    identity: dict[str, Any]
    description: dict[str, Any]
    backbones: tuple[int, ...]
    """The engine's numbers for the backbones, in the order that the kind acquires them."""
    heads: tuple[tuple[int, int], ...]
    """Each head's backbone number and its own number, in the order that the kind loads the heads."""

    @property
    def digest(self) -> str:
        return digest_of(self.identity)[:16]


@dataclass(frozen=True)
class Inventory:
    """The models and backbones that an engine holds."""

    models: Sequence[HostedModel]
    backbones: Sequence[EngineInfo]

    @property
    def signature(self) -> str:
        """A digest of the inventory. Engines with the same one give the same result for any request."""
        return digest_of([[one.settings.name, one.digest, one.backbones, one.heads] for one in self.models])

    @property
    def batch_tokens(self) -> int:
        return max((info.max_batch_tokens for info in self.backbones), default=0)


class PairRequest(NamedTuple):
    """A request to run pairs through a model that does all its work in the engine's process."""

    model: str
    action: str
    pairs: Sequence[Pair]
    options: Options

    @property
    def prompt_tokens(self) -> int:
        return 0

    @property
    def response_tokens(self) -> int:
        texts = [message["content"] for pair in self.pairs for message in (*pair.prompt, *pair.response)]
        texts += [pair.text for pair in self.pairs if pair.text]
        ids = sum(len(pair.token_ids or ()) for pair in self.pairs)
        return ids + sum(map(len, texts)) // _CHARACTERS_A_TOKEN


class PoolingRequest(NamedTuple):
    """A request to pool inputs that the front end does not tokenize."""

    model: str
    inputs: Sequence[PoolingInput]

    @property
    def prompt_tokens(self) -> int:
        return 0

    @property
    def response_tokens(self) -> int:
        return sum(len(str(each.content)) for each in self.inputs) // _CHARACTERS_A_TOKEN


class ModelHost:
    """Runs front ends' requests with the kinds that this process has built, all from one `Resources`."""

    def __init__(self, kinds: Sequence[Kind[Any, Any]]) -> None:
        self.kinds = {kind.settings.name: kind for kind in kinds}
        self._resources = kinds[0].resources if kinds else Resources()
        self._backbones = list(dict.fromkeys(backbone for kind in kinds for backbone in kind.backbones))
        self._heads = [head for kind in kinds for _, head in kind.heads]
        models: list[HostedModel] = []
        for kind in kinds:
            models.append(self._hosted(kind, first_head=sum(len(model.heads) for model in models)))
        self.inventory = Inventory(models, [backbone.info for backbone in self._backbones])

    async def handle(self, request: EngineRequest | PairRequest | PoolingRequest) -> object:
        with self._resources.in_use():
            return await self._run(request)

    async def _run(self, request: EngineRequest | PairRequest | PoolingRequest) -> object:
        if isinstance(request, EngineRequest):
            return await self._backbones[request.backbone].run(request.unpacked(self._heads))
        if isinstance(request, PoolingRequest):
            call = Call(Options())
            return await self.kinds[request.model].pool(request.inputs, call), call.usage, call.timing
        kind, call = self.kinds[request.model], Call(request.options)
        kind.validate_options(request.options)
        return await _act(kind, request.action, request.pairs, call), call.usage, call.timing

    def _hosted(self, kind: Kind[Any, Any], first_head: int) -> HostedModel:
        number_of = self._backbones.index
        return HostedModel(
            settings=kind.settings,
            label=str(kind),
            can=kind.can,
            takes_options=kind.takes_options,
            reads_fields=kind.reads_fields,
            max_candidates=kind.max_candidates,
            scores_groups=kind.scores_groups,
            identity=kind.identity(),
            description=kind.describe(),
            backbones=tuple(map(number_of, kind.backbones)),
            heads=tuple((number_of(each), at) for at, (each, _) in enumerate(kind.heads, first_head)),
        )


async def _act(kind: Kind[Any, Any], action: str, pairs: Sequence[Pair], call: Call) -> object:
    if action == "probe":
        await kind.probe(call)
        return None
    items = await call.tokenize(lambda pair: kind.preprocess(pair, call.options), pairs)
    if action == "compare":
        a, b = all_or_raise(items)
        return await kind.compare(a, b, call)
    runs: dict[str, Any] = {"score": kind.score, "rank": kind.rank, "render": kind.render_all}
    return await run_valid(runs[action], items, call)

"""A model in another process, behind the interface of a local one.

Pairs travel, not tokens, since only the far side has the tokenizer. The messages are pickles, so both
ends must belong to one service. What carries them is the server's affair.
"""

import pickle
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rewardserve.models.call import Call
from rewardserve.models.errors import ItemError, RewardError
from rewardserve.models.kinds.base import Kind, Preference, Reward, all_or_raise, run_valid
from rewardserve.models.options import Options
from rewardserve.models.pairs import Pair
from rewardserve.models.resources import Resources
from rewardserve.models.results import RenderedInput
from rewardserve.models.settings import ModelSettings

Send = Callable[[bytes], Awaitable[bytes]]
"""Carries a question to `answer`, and brings back its result."""


@dataclass(frozen=True)
class _Card:
    label: str
    can: tuple[str, ...]
    takes_options: tuple[str, ...]
    reads_fields: tuple[str, ...]
    identity: dict[str, Any]
    description: dict[str, Any]
    max_candidates: int | None


class RemoteKind(Kind[None, Pair]):
    def __init__(self, settings: ModelSettings, resources: Resources, send: Send, card: _Card) -> None:
        super().__init__(settings, resources)
        self._send, self._card = send, card
        self.can, self.takes_options, self.reads_fields = card.can, card.takes_options, card.reads_fields
        self.max_candidates = card.max_candidates

    @classmethod
    async def connect(cls, settings: ModelSettings, resources: Resources, send: Send) -> "RemoteKind":
        return cls(settings, resources, send, await _ask(send, "card", [], Call(Options())))

    @classmethod
    def own_settings(cls, settings: ModelSettings) -> None:
        """They are the far side's."""

    def plan(self, pair: Pair, options: Options) -> Pair:
        return pair

    async def score(self, plans: Sequence[Pair], call: Call) -> list[Reward | ItemError]:
        return list(await _ask(self._send, "score", plans, call))

    async def rank(self, plans: Sequence[Pair], call: Call) -> list[Reward | ItemError]:
        return list(await _ask(self._send, "rank", plans, call))

    async def compare(self, a: Pair, b: Pair, call: Call) -> Preference:
        preference: Preference = await _ask(self._send, "compare", [a, b], call)
        return preference

    async def render_all(self, plans: Sequence[Pair], call: Call) -> list[RenderedInput | ItemError]:
        return list(await _ask(self._send, "render", plans, call))

    async def probe(self, call: Call) -> None:
        await _ask(self._send, "probe", [], call)

    def identity(self) -> dict[str, Any]:
        return self._card.identity

    def describe(self) -> dict[str, Any]:
        return self._card.description

    def __str__(self) -> str:
        return self._card.label


async def answer(kind: Kind[Any, Any], question: bytes) -> bytes:
    action, pairs, options = pickle.loads(question)
    call = Call(options)
    try:
        kind.admit(options)
        result = await _act(kind, action, pairs, call)
    except RewardError as error:
        result = error
    return pickle.dumps((result, call.usage, call.timing))


async def _act(kind: Kind[Any, Any], action: str, pairs: Sequence[Pair], call: Call) -> object:
    if action == "card":
        abilities = (kind.can, kind.takes_options, kind.reads_fields)
        return _Card(str(kind), *abilities, kind.identity(), kind.describe(), kind.max_candidates)
    if action == "probe":
        await kind.probe(call)
        return None
    plans = await call.tokenize(lambda pair: kind.plan(pair, call.options), pairs)
    if action == "compare":
        a, b = all_or_raise(plans)
        return await kind.compare(a, b, call)
    runs: dict[str, Any] = {"score": kind.score, "rank": kind.rank, "render": kind.render_all}
    return await run_valid(runs[action], plans, call)


async def _ask(send: Send, action: str, pairs: Sequence[Pair], call: Call) -> Any:
    result, usage, timing = pickle.loads(await send(pickle.dumps((action, pairs, call.options))))
    call.add_costs([(usage, timing)])
    if isinstance(result, RewardError):
        raise result
    return result

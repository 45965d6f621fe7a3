"""The option `per_turn`: a score for the conversation up to each of the assistant's turns.

Each prefix is encoded and scored as a pair of its own, as templates write a turn differently once another
follows it. The engine then computes what the prefixes share only once.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import cast

from rewardserve.models.core.errors import ItemError, RequestError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.kinds.base.kind import Reward
from rewardserve.models.kinds.base.scorer import Preprocessed, Scorer
from rewardserve.models.runtime.call import Call
from rewardserve.models.text.batching import ALONE, Batchable

MOST_TURNS = 512
MOST_CHARACTERS = 2**26
"""The most characters in all of one pair's prefixes together, as each is written out by itself."""

_Step = Callable[[Sequence[Preprocessed], Call], Awaitable[list[Reward | ItemError]]]


@dataclass(frozen=True)
class _WithPrefixes(Preprocessed):
    prefixes: Sequence[Preprocessed]
    """One for each of the assistant's turns, but for a turn that ends the pair."""
    prefix_bytes: int


class TurnScorer(Scorer):
    """A view of a scorer that adds `turn_scores`. Only a call's own model needs one, and not its members."""

    def __init__(self, scorer: Scorer) -> None:
        if scorer.kind.scores_groups:
            raise refuse_per_turn(scorer.kind, "it grades a group's responses against each other")
        vars(self).update(vars(scorer))

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[Preprocessed]:
        ends = _prefix_ends(pair)
        whole = yield from super().preprocess_in_batch(pair, options)
        if "per_token" in self.kind.takes_options:
            options = options.choose(per_token=False)
        prefixes, size = [], 0
        for turn, end in enumerate(ends):
            yield ALONE
            try:
                prefixes.append((yield from super().preprocess_in_batch(_prefix(pair, end), options)))
            except ItemError as error:
                raise _at_turn(turn, error) from None
            size += super().compact(prefixes[-1])
        return _WithPrefixes(whole.pair, whole.item, prefixes, size)

    def compact(self, preprocessed: Preprocessed) -> int:
        return super().compact(preprocessed) + cast(_WithPrefixes, preprocessed).prefix_bytes

    async def score(self, batch: Sequence[Preprocessed], call: Call) -> list[Reward | ItemError]:
        return await _with_turn_scores(super().score, batch, call)

    async def rank(self, batch: Sequence[Preprocessed], call: Call) -> list[Reward | ItemError]:
        return await _with_turn_scores(super().rank, batch, call)


def refuse_per_turn(who: object, reason: str) -> RequestError:
    return RequestError("invalid_option", f"{who} does not take the option per_turn, as {reason}")


async def _with_turn_scores(
    step: _Step, batch: Sequence[Preprocessed], call: Call
) -> list[Reward | ItemError]:
    items = cast("Sequence[_WithPrefixes]", batch)
    results = iter(await step([one for item in items for one in (item, *item.prefixes)], call))
    return [_joined(item.pair, *islice(results, 1 + len(item.prefixes))) for item in items]


def _joined(pair: Pair, whole: Reward | ItemError, *prefixes: Reward | ItemError) -> Reward | ItemError:
    if isinstance(whole, ItemError):
        return whole
    scores, warnings = [], list(whole.details["warnings"])
    told = set(warnings)
    for turn, reward in enumerate(prefixes):
        if isinstance(reward, ItemError):
            return _at_turn(turn, reward)
        scores.append(reward.score)
        warnings += [f"turn_scores[{turn}]: {one}" for one in reward.details["warnings"] if one not in told]
        told.update(reward.details["warnings"])
    if pair.response[-1]["role"] == "assistant":
        scores.append(whole.score)
    return replace(whole, details={**whole.details, "warnings": warnings, "turn_scores": scores})


def _prefix_ends(pair: Pair) -> list[int]:
    """Counts the messages up to each assistant's turn that others follow. Raises ItemError past a limit."""
    if not pair.response:
        raise ItemError("invalid_pair", "per_turn needs messages, as text and token_ids show no turns")
    messages = (*pair.prompt, *pair.response)
    ends = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"]
    if ends[0] == 1:
        raise ItemError("invalid_pair", "per_turn cannot score the first turn, which has no prompt before it")
    if len(ends) > MOST_TURNS:
        raise ItemError("too_long", f"per_turn takes at most {MOST_TURNS} assistant turns, not {len(ends)}")
    sizes = list(accumulate(map(_characters, messages), initial=len(str(pair.tools))))
    if (total := sum(sizes[end] for end in ends)) > MOST_CHARACTERS:
        problem = f"the {len(ends)} prefixes have {total} characters together"
        raise ItemError("too_long", f"{problem}, and per_turn takes at most {MOST_CHARACTERS}")
    return [end for end in ends if end < len(messages)]


def _characters(message: Message) -> int:
    texts = message["content"], message.get("reasoning_content", ""), str(message.get("tool_calls", ""))
    return sum(map(len, texts))


def _prefix(pair: Pair, end: int) -> Pair:
    """Ends the pair after so many messages. Its last one is finished, as another followed it."""
    messages, start = (*pair.prompt, *pair.response), min(end - 1, len(pair.prompt))
    return replace(pair, prompt=messages[:start], response=messages[start:end], steps=None, finished=True)


def _at_turn(turn: int, error: ItemError) -> ItemError:
    return type(error)(error.code, f"turn_scores[{turn}]: {error}")

"""Grades the responses of a group against each other, with one question for the whole group."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, takewhile

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.groups import group_key, places_by_key
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.generation.base import SampleResult, all_or_first_error
from rewardserve.models.generation.group_verdicts import GroupReader, GroupReply
from rewardserve.models.generation.respondents import Asked, Respondent
from rewardserve.models.kinds.base.kind import Reward
from rewardserve.models.runtime.call import Call
from rewardserve.models.text.question import Question, about

logger = logging.getLogger(__name__)

SAMPLE_CODE = "KQZT"
"""A code of the usual form, for a question that is only measured."""
_CODE_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"
_ALONE = "it was graded alone, as no other response of its group reached the judge in this call"


@dataclass(frozen=True)
class _Lineup:
    """A group as the judge is shown it. Identical responses are shown once."""

    code: str
    shown_as: list[int]
    """For each of the group's pairs, the distinct response that stands for it."""
    orders: list[list[int]]
    """For each sample, the distinct responses in the order of its question."""
    questions: list[Asked]


@dataclass
class GroupJudge:
    """Finds the groups among a call's pairs, and has each one graded whole or not at all."""

    question: Question
    respondent: Respondent
    reader: GroupReader
    combine: Callable[[Sequence[float]], float]
    """Makes a score of the samples' grades."""
    quorum: int
    max_candidates: int
    _has_warned_of_lone_response: bool = False

    async def score(self, pairs: Sequence[Pair], call: Call) -> list[Reward | ItemError]:
        groups = await _groups_in(pairs, call)
        rewards = await self._grade(pairs, groups, call)
        if refused := [group for group in groups if len(group) > 1 and _was_refused(rewards[group[0]])]:
            rewards |= await self._grade_without_culprits(pairs, refused, call)
        return [rewards[at] for at in range(len(pairs))]

    async def render(self, pairs: Sequence[Pair], call: Call) -> list[RenderedInput | ItemError]:
        """Shows, for each pair, the first sample's question about its group."""
        groups = await _groups_in(pairs, call)
        shown = {
            at: lineup if isinstance(lineup, ItemError) else _rendered(lineup)
            for group, lineup in zip(groups, await self._lineups(pairs, groups, call), strict=True)
            for at in group
        }
        return [shown[at] for at in range(len(pairs))]

    async def _grade(
        self, pairs: Sequence[Pair], groups: Sequence[list[int]], call: Call
    ) -> dict[int, Reward | ItemError]:
        generator, lineups = self.respondent.generator, await self._lineups(pairs, groups, call)
        requests = [
            request
            for lineup in lineups
            if isinstance(lineup, _Lineup)
            for sample, asked in enumerate(lineup.questions)
            for request in generator.requests(asked.prompt, [sample])
        ]
        outcomes = iter(await generator.sample(requests, call))
        rewards: dict[int, Reward | ItemError] = {}
        for group, lineup in zip(groups, lineups, strict=True):
            if isinstance(lineup, ItemError):
                rewards |= dict.fromkeys(group, lineup)
            else:
                samples = [*islice(outcomes, len(lineup.questions))]
                rewards |= zip(group, self._rewards(lineup, samples), strict=True)
        return rewards

    async def _grade_without_culprits(
        self, pairs: Sequence[Pair], refused: Sequence[list[int]], call: Call
    ) -> dict[int, Reward | ItemError]:
        """Asks about each response of a refused group alone, and grades together those that are accepted."""
        alone = await self._grade(pairs, [[at] for group in refused for at in group], call)
        culprits = {at: reward for at, reward in alone.items() if _was_refused(reward)}
        rests = [[at for at in group if at not in culprits] for group in refused]
        smaller = [rest for rest, group in zip(rests, refused, strict=True) if 0 < len(rest) < len(group)]
        return culprits | await self._grade(pairs, smaller, call)

    async def _lineups(
        self, pairs: Sequence[Pair], groups: Sequence[list[int]], call: Call
    ) -> list[_Lineup | ItemError]:
        return await call.tokenize(
            lambda group: self._lineup([pairs[at] for at in group], call.options), groups
        )

    def _lineup(self, group: Sequence[Pair], options: Options) -> _Lineup:
        """Shuffles by the seed and the texts alone, so the order in which the pairs came changes nothing."""
        if error := self.question.disagreement(group):
            raise error
        group = _from_where_they_part(group)
        texts = [self.question.gathered([pair], options)[0].response[0]["content"] for pair in group]
        pair_of = dict(zip(texts, group, strict=True))
        if len(distinct := sorted(pair_of)) > self.max_candidates:
            limit = f"the limit of {self.max_candidates} (max_candidates)"
            raise ItemError("too_large", f"its group has {len(distinct)} different responses, over {limit}")
        settings = self.respondent.generator.settings
        opening = [message["content"] for message in group[0].prompt]
        chance = random.Random(digest_of([settings.seed, opening, distinct]))
        code = _unused_code([*opening, *distinct], chance)
        orders = _rotations(chance.sample(range(len(distinct)), len(distinct)), settings.samples)
        try:
            questions = [
                self.respondent.word([about(pair_of[distinct[at]], code=code) for at in order], options)
                for order in orders
            ]
        except ItemError as error:
            raise ItemError(error.code, f"with all {len(group)} responses of its group, {error}") from None
        number_of = {text: number for number, text in enumerate(distinct)}
        return _Lineup(code, [number_of[text] for text in texts], orders, questions)

    def _rewards(self, lineup: _Lineup, outcomes: Sequence[SampleResult]) -> Sequence[Reward | ItemError]:
        size = len(lineup.shown_as)
        if isinstance(samples := all_or_first_error(outcomes), ItemError):
            return [samples] * size
        replies = [GroupReply(one, lineup.code, lineup.orders[at]) for at, one in enumerate(samples)]
        begun = lineup.questions[0].begun(self.question.settings.prefill)
        ballot = self.reader.count(replies, self.quorum, begun)
        if isinstance(ballot, ItemError):
            return [ballot] * size
        shown = lineup.questions[0].shown.details
        warnings = [*shown["warnings"], *ballot.warnings, *([self._lone_response()] if size == 1 else [])]
        rewards = []
        for response in lineup.shown_as:
            votes = [grades[response] for grades in ballot.votes]
            details = {
                **shown,
                "tokens": samples[0].prompt_tokens,
                "warnings": list(warnings),
                "group_size": size,
                "votes": votes,
                "labels": [_label(lineup, sample, response) for sample in ballot.voters],
                "rationales": list(ballot.rationales),
            }
            rewards.append(Reward(self.combine(votes), self.combine(votes), details))
        return rewards

    def _lone_response(self) -> str:
        """Also logs the warning once, as a trainer that sends rollouts one by one reads no details."""
        if not self._has_warned_of_lone_response:
            self._has_warned_of_lone_response = True
            logger.warning("a group judge got a response alone; send all of a group's rollouts in one call")
        return _ALONE


async def _groups_in(pairs: Sequence[Pair], call: Call) -> list[list[int]]:
    return places_by_key(await call.tokenize(group_key, pairs))


def _from_where_they_part(group: Sequence[Pair]) -> list[Pair]:
    """Keeps as the prompt only the turns that all pairs share, since an agent's rollouts part early."""
    turns = zip(*(pair.prompt for pair in group), strict=False)
    shared = len([*takewhile(lambda same: same.count(same[0]) == len(same), turns)])
    if not shared:
        message = "the pairs of a group are judged together, so must begin with the same message"
        raise ItemError("invalid_pair", message)
    return [
        replace(pair, prompt=pair.prompt[:shared], response=(*pair.prompt[shared:], *pair.response))
        for pair in group
    ]


def _unused_code(texts: Sequence[str], chance: random.Random) -> str:
    """Draws the start of the labels. As no text has it, none can close its own section or open another."""
    everything = "\n".join(texts).upper()
    codes = ("".join(chance.choices(_CODE_LETTERS, k=length)) for length in count(len(SAMPLE_CODE)))
    return next(code for code in codes if code not in everything)


def _rotations(order: list[int], samples: int) -> list[list[int]]:
    """Gives each sample another rotation, so that their mean evens out what is left of position bias."""
    shifts = (sample * len(order) // min(samples, len(order)) % len(order) for sample in range(samples))
    return [order[shift:] + order[:shift] for shift in shifts]


def _label(lineup: _Lineup, sample: int, response: int) -> str:
    return f"{lineup.code}{lineup.orders[sample].index(response) + 1}"


def _rendered(lineup: _Lineup) -> RenderedInput:
    shown = lineup.questions[0].shown
    return replace(shown, details={**shown.details, "group_size": len(lineup.shown_as)})


def _was_refused(reward: Reward | ItemError) -> bool:
    return isinstance(reward, ItemError) and reward.code == "endpoint_refused"

"""The rounds that every system is given. No two rounds, of any cases, share a prompt or a response."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.plans import CASES, ONE_CALLER, ONE_CALLER_PAIRS, ROLLOUT_TOKENS, Plan
from benchmarks.serving import workloads
from benchmarks.serving.cases import Item, items_of


@dataclass(frozen=True)
class Siblings:
    """The responses to one prompt."""

    items: list[Item]
    prompt_tokens: int


@dataclass(frozen=True)
class Round:
    """The work that is timed as one measurement."""

    case: str
    groups: list[Siblings]
    timed: bool

    @property
    def tokens(self) -> int:
        return sum(len(item.token_ids) for group in self.groups for item in group.items)

    def calls(self) -> list[list[list[Item]]]:
        """Lists, for each group, the items of each of its calls."""
        if CASES[self.case].one_pair_calls:
            return [[[item] for item in group.items] for group in self.groups]
        return [[group.items] for group in self.groups]


class RoundMaker:
    """Makes rounds from text that no earlier round had."""

    def __init__(self, tokenizer: Any, data: Path | None) -> None:
        self._tokenizer = tokenizer
        names = {case.workload for case in CASES.values()}
        self._groups: Mapping[str, Iterator[workloads.Group]] = {
            name: _rollouts(name) if name in ROLLOUT_TOKENS else workloads.unseen(name, data)
            for name in names
        }

    def rounds(self, cases: Sequence[str], plan: Plan, count: int) -> list[Round]:
        """Each case opens with a shorter round that is not timed, for kernels to be compiled and tuned."""
        made = []
        for case in cases:
            size = ONE_CALLER_PAIRS if case == ONE_CALLER else plan.groups[CASES[case].workload]
            made.append(self._round(case, max(1, size // 4), timed=False))
            made += [self._round(case, size, timed=True) for _ in range(count)]
        return made

    def _round(self, case: str, size: int, timed: bool) -> Round:
        groups = list(itertools.islice(self._groups[CASES[case].workload], size))
        if case == ONE_CALLER:
            groups = [replace(group, responses=group.responses[:1]) for group in groups]
        return Round(case, [self._siblings(group) for group in groups], timed)

    def _siblings(self, group: workloads.Group) -> Siblings:
        opening = self._tokenizer.apply_chat_template(
            group.prompt, add_generation_prompt=True, return_dict=False
        )
        # As lists, a run's hundred million ids would take gigabytes.
        items = [
            replace(item, token_ids=np.array(item.token_ids, np.int32))
            for item in items_of(group, self._tokenizer)
        ]
        return Siblings(items, len(opening))


def _rollouts(name: str) -> Iterator[workloads.Group]:
    shape = workloads.Shape(None, (200,), ROLLOUT_TOKENS[name], 0.0, 1)
    for number in itertools.count():
        yield from workloads.generate(shape, 1, seed=f"{name} {number}")

"""Runs a large call a chunk at a time, so that it never fills the device's queue."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rewardserve.models.core.errors import ItemError, ScoringError
from rewardserve.models.runtime.call import Call

T = TypeVar("T")

AT_ONCE = 2
"""How many of a call's chunks are in progress. While the device runs one, the next is tokenized."""
_BYTES_A_TOKEN = 4
_ALWAYS_KEPT_BYTES = 32 * 2**20
_KEPT_BYTES_A_BODY_BYTE = 4
"""Ids take about as much as their text, and an ensemble has a set for each member."""


@dataclass(frozen=True)
class Chunk:
    """Some of a call's items, with an estimate of their tokens."""

    indices: Sequence[int]
    tokens: int


@dataclass(frozen=True)
class Chunks:
    """A call divided into chunks, which together hold each of its items once."""

    each: Sequence[Chunk]
    on_done: Callable[[Chunk], None]

    def keeping_whole(self, groups: Iterable[Sequence[int]]) -> "Chunks":
        """Moves each group to the chunk of its first item. An item takes its share of the tokens with it."""
        home = {index: at for at, chunk in enumerate(self.each) for index in chunk.indices}
        moved: list[list[int]] = [[] for _ in self.each]
        for group in groups:
            moved[home[group[0]]] += group
        shares = [chunk.tokens / max(1, len(chunk.indices)) for chunk in self.each]
        each = [Chunk(indices, int(sum(shares[home[at]] for at in indices))) for indices in moved if indices]
        return Chunks(each, self.on_done)

    async def encode_ahead(
        self,
        encode: Callable[[Sequence[int]], Awaitable[Sequence[tuple[T, int] | ItemError]]],
        *,
        shares_prompt: bool,
    ) -> dict[int, T]:
        """Encodes every item, and raises ScoringError for all bad ones. `encode` also gives each one's bytes.

        Returns encoded items by index, as many as fit in a bound that grows only with the body. They can far
        outgrow it when each repeats a long rubric or, with `shares_prompt`, a prompt that was sent once.
        """
        body_bytes = 0 if shares_prompt else _BYTES_A_TOKEN * sum(chunk.tokens for chunk in self.each)
        free_bytes = _ALWAYS_KEPT_BYTES + _KEPT_BYTES_A_BODY_BYTE * body_bytes
        kept, errors = dict[int, T](), dict[int, ItemError]()
        for chunk in self.each:
            encoded, size = dict[int, T](), 0
            for index, result in zip(chunk.indices, await encode(chunk.indices), strict=True):
                if isinstance(result, ItemError):
                    errors[index] = result
                else:
                    encoded[index], size = result[0], size + result[1]
            free_bytes -= max(size, _BYTES_A_TOKEN * chunk.tokens)
            if free_bytes >= 0 and not errors:
                kept |= encoded
        if errors:
            kept.clear()  # The error's traceback holds this frame.
            raise ScoringError(dict(sorted(errors.items())))
        return kept

    async def run(self, work: Callable[[Sequence[int], Call], Awaitable[Sequence[T]]], call: Call) -> list[T]:
        """Gives the results in the items' order, and adds their cost to `call`."""
        waiting, results = iter(self.each), dict[int, T]()

        async def work_through(its_call: Call) -> None:
            for chunk in waiting:
                results.update(zip(chunk.indices, await work(chunk.indices, its_call), strict=True))
                self.on_done(chunk)

        calls = [Call(call.options) for _ in range(AT_ONCE)]
        tasks = [asyncio.create_task(work_through(its_call)) for its_call in calls]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        call.add_costs([(its_call.usage, its_call.timing) for its_call in calls])
        return [results[index] for index in range(len(results))]

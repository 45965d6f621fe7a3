"""The way of a call's inputs through a model: parse, admit, encode, run and reduce."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.groups import group_key, places_by_key
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.kinds.base.kind import Preference, Reward, all_or_raise, run_valid
from rewardserve.models.kinds.base.scorer import Preprocessed, Scorer
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.chunks import Chunks
from rewardserve.models.text.batching import Batchable

T = TypeVar("T")
Output = TypeVar("Output", Reward, RenderedInput)
Step = Callable[[Sequence[Preprocessed], Call], Awaitable[Sequence[T | ItemError]]]
"""A scorer's `score`, `rank` or `render`, which runs the model and reduces its outputs."""


@dataclass(frozen=True)
class Pipeline:
    """Takes one call's inputs to their results. An input that fails becomes an ItemError in its place."""

    scorer: Scorer
    inputs: Sequence[Any]
    parse: Callable[[Any], Pair]
    call: Call

    async def run(self, step: Step[Output], chunks: Chunks | None) -> list[Output | ItemError]:
        """Runs all the inputs. A call that is to fail for bad inputs lists them all, and runs nothing."""
        pipeline = self._as_one_group() if step == self.scorer.rank else self
        if chunks is not None:
            return self._checked(await pipeline._run_in_chunks(step, await pipeline._whole_groups(chunks)))
        batch = self._checked(await pipeline._encode(range(len(self.inputs)), self.call))
        return self._checked(await self._run(step, batch, self.call))

    async def compare(self) -> Preference:
        """Compares the two inputs. A bad one always fails, as a fallback would make up a probability."""
        sides = a, b = all_or_raise(await self._as_one_group()._encode(range(2), self.call))
        preference = await self.scorer.kind.compare(a.item, b.item, self.call)
        details = map(self._with_warnings, preference.details, (side.pair for side in sides))
        return Preference(preference.prob_a, list(details))

    def _as_one_group(self) -> "Pipeline":
        """Makes candidates one group, whatever `group` each came with, so that they get one scale."""
        if not self.scorer.kind.scores_groups:
            return self
        return replace(self, parse=lambda candidate: replace(self.parse(candidate), group="candidates"))

    async def _whole_groups(self, chunks: Chunks) -> Chunks:
        if not self.scorer.kind.scores_groups:
            return chunks
        keys = await self.call.tokenize(lambda each: group_key(self.parse(each)), self.inputs)
        return chunks.keeping_whole(places_by_key(keys))  # Each input that fails has an error of its own.

    async def _encode(self, indices: Sequence[int], call: Call) -> list[Preprocessed | ItemError]:
        return await call.tokenize_in_batches(self._preprocess, indices)

    def _preprocess(self, index: int) -> Batchable[Preprocessed]:
        """Parses, admits and encodes one input, on a tokenizer thread."""
        return self.scorer.preprocess_in_batch(self.parse(self.inputs[index]), self.call.options)

    async def _run(
        self, step: Step[Output], batch: Sequence[Preprocessed | ItemError], call: Call
    ) -> list[Output | ItemError]:
        results = await run_valid(step, batch, call)
        for at, (each, result) in enumerate(zip(batch, results, strict=True)):
            if isinstance(each, Preprocessed) and not isinstance(result, ItemError):
                details = self._with_warnings(result.details, each.pair)
                results[at] = result if details is result.details else replace(result, details=details)
        return results

    async def _run_in_chunks(self, step: Step[Output], chunks: Chunks) -> list[Output | ItemError]:
        renders = step == self.scorer.render

        def preprocess_to_keep(index: int) -> Batchable[tuple[Preprocessed, int]]:
            each = yield from self._preprocess(index)
            image_bytes = sum(len(image.file) for image in each.pair.images)  # Each pair decodes its own.
            return each, image_bytes + (0 if renders else self.scorer.compact(each))

        async def run_chunk(indices: Sequence[int], call: Call) -> list[Output | ItemError]:
            if all(at in kept for at in indices):
                return await self._run(step, [kept.pop(at) for at in indices], call)
            return await self._run(step, await self._encode(indices, call), call)

        kept: dict[int, Preprocessed] = {}
        if self.call.options.on_error == "fail":
            encode = partial(self.call.tokenize_in_batches, preprocess_to_keep)
            kept = await chunks.encode_ahead(encode, shares_prompt=step == self.scorer.rank)
        return await chunks.run(run_chunk, self.call)

    def _with_warnings(self, details: dict[str, Any], pair: Pair) -> dict[str, Any]:
        kind = self.scorer.kind
        unread = [
            f"{kind} does not read {name}, so it had no effect"
            for name in pair.instructions()
            if name not in kind.reads_fields
        ]
        return {**details, "warnings": [*details.get("warnings", ()), *unread]} if unread else details

    def _checked(self, results: list[T | ItemError]) -> list[T | ItemError]:
        if self.call.options.on_error == "fail":
            all_or_raise(results)
        return results

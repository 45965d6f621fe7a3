"""Encodes a question about one response, or about several candidates, for a language model to answer."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text.batching import Batchable, finish
from rewardserve.models.text.encoder import Encoded, TextEncoder
from rewardserve.models.text.formats.base import Written
from rewardserve.models.text.formats.question import QuestionFormat
from rewardserve.models.text.marked_text import MarkedText, Span
from rewardserve.models.text.middle_truncation import MiddleTruncator
from rewardserve.models.text.question import Question, Quoted, probe_pairs
from rewardserve.models.text.tokenizer import SafeTokenizer
from rewardserve.models.text.truncation import Side, Truncator


class QuestionEncoder(TextEncoder):
    """An encoder for questions, which leaves `answer_tokens` of `max_length` for the model to write in."""

    def __init__(
        self,
        tokenizer: Any,
        sources: Mapping[str, str],
        question: Question,
        max_length: int,
        *,
        answer_tokens: int = 0,
        continue_turn: bool = False,
    ) -> None:
        safe_tokenizer = SafeTokenizer(tokenizer, sources)
        self.prompt_format = QuestionFormat(safe_tokenizer, question, continue_turn)
        self.question = question
        if answer_tokens >= max_length:
            raise LoadError(f"max_new_tokens leaves no tokens for an input within max_length {max_length}")
        super().__init__(safe_tokenizer, self.prompt_format, max_length - answer_tokens)
        try:
            self.encode(probe_pairs()[0], Options())
        except ItemError as error:
            raise LoadError(f"even the shortest question cannot be put to this model: {error}") from None

    def encode_in_batch(self, pair: Pair, options: Options) -> Batchable[Encoded]:
        return self._encode_question([pair], options)

    def encode_candidates(self, pairs: Sequence[Pair], options: Options) -> Encoded:
        return finish(self._encode_question(pairs, options))

    def encode_series(self, pairs: Sequence[Pair], options: Options) -> Batchable[list[Encoded]]:
        """Encodes questions about one conversation that differ only in their subjects.

        If the longest has to be truncated, the others show the conversation just as that one does.
        """
        series: list[Encoded] = []
        if options.truncation != "error":
            outlines = [self._outline(pair, options) for pair in pairs]
            lengths = [len(self.ids_of(outline)) for outline in outlines]
            longest = lengths.index(max(lengths))
            first = yield from self.encode_in_batch(pairs[longest], options)
            if first.truncated_tokens:
                series = [*filter(None, (self._reworded(first, outlines[longest], one) for one in outlines))]
        if len(series) < len(pairs):
            series.clear()
            for pair in pairs:
                series.append((yield from self.encode_in_batch(pair, options)))
        return series

    def ids_of(self, marked: MarkedText) -> list[int]:
        return self._safe_tokenizer.encode(marked)

    def _outline(self, pair: Pair, options: Options) -> MarkedText:
        """Writes a pair's question about a conversation of two words."""
        brief = probe_pairs()[0]
        pair = replace(pair, prompt=brief.prompt, response=brief.response, tools=())
        return self._write(self.question.gathered([pair], options)[0], options).marked

    def _reworded(self, encoded: Encoded, outline: MarkedText, wanted: MarkedText) -> Encoded | None:
        """Gives a question the ending of another outline, or None if they differ in more than that."""
        differences = (at for at, (a, b) in enumerate(zip(outline.text, wanted.text, strict=False)) if a != b)
        shared, marked = next(differences, min(len(outline.text), len(wanted.text))), encoded.written.marked
        if not marked.text.endswith(ending := outline.text[shared:]):
            return None
        marked = MarkedText.join([marked.between(0, len(marked.text) - len(ending)), wanted.between(shared)])
        if len(ids := self.ids_of(marked)) > self.max_length:
            return None
        return replace(encoded, packed_ids=array("i", ids), written=replace(encoded.written, marked=marked))

    def _encode_question(self, pairs: Sequence[Pair], options: Options) -> Batchable[Encoded]:
        pair, warnings = self.question.gathered(pairs, options)
        if options.reasoning == "strip":  # Done already, and a second time could take more.
            options = replace(options, reasoning="keep")
        encoded = yield from super().encode_in_batch(pair, options)
        return replace(encoded, warnings=[*warnings, *encoded.warnings])

    def _middle_truncator(self, pair: Pair, write: Callable[[Pair], Written]) -> MiddleTruncator:
        if not isinstance(pair, Quoted):
            return super()._middle_truncator(pair, write)
        return MiddleTruncator(
            pair.candidates, lambda cut: write(Quoted.of(cut)), self._safe_tokenizer, self._limit, quoted=True
        )

    def _truncator(self, pair: Pair, side: Side, write: Callable[[Pair], Written]) -> Truncator:
        if side == "prompt_start" or not self.question.quotes_responses:
            return super()._truncator(pair, side, write)
        return _EvenTruncator(pair, side, write, self._safe_tokenizer, self._limit)


class _EvenTruncator(Truncator):
    """Gives every quoted response the same allowance of tokens, so that no place in the order is favoured."""

    def cut(self) -> Written | None:
        if not self.would_do():
            return None
        allowances = range(self.limit.tokens + 1)
        too_many = bisect_left(allowances, True, lo=2, key=lambda most: not self._fits(most))
        return self._within(too_many - 1)

    def would_do(self) -> bool:
        return self._fits(1)

    @cached_property
    def _spans(self) -> list[list[Span]]:
        texts = [MarkedText(message["content"]) for message in self.pair.response]
        return [self._edge_spans(text, self.limit.tokens, from_end=False) for text in texts]

    def _fits(self, most: int) -> bool:
        return self._count(self._within(most).marked) <= self.limit.tokens

    def _within(self, most: int) -> Written:
        response = tuple(
            {**message, "content": message["content"][: spans[most - 1][1]]} if len(spans) > most else message
            for message, spans in zip(self.pair.response, self._spans, strict=True)
        )
        return self.write(replace(self.pair, response=response))

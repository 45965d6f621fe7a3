"""Shortens one part of a pair until the whole fits, leaving the other part and the template as they are.

Whole messages go first. The one at the edge is then cut in the rendered text, so that the template never
sees half a think block or tool call.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text.formats.base import Written
from rewardserve.models.text.limit import Limit
from rewardserve.models.text.marked_text import MarkedText, Span
from rewardserve.models.text.reasoning import with_content
from rewardserve.models.text.templates.chat_template import nonce
from rewardserve.models.text.tokenizer import SafeTokenizer

Side = Literal["prompt_start", "response_end"]


class _Edge(NamedTuple):
    """The message that is cut part-way: the span of its body, and how many tokens are left for that."""

    written: Written
    body: Span
    body_tokens: int


@dataclass(frozen=True)
class Truncator:
    """Cuts one side of a pair that is too long."""

    pair: Pair
    side: Side
    write: Callable[[Pair], Written]
    safe_tokenizer: SafeTokenizer
    limit: Limit

    def cut(self) -> Written | None:
        """Returns the pair written to fit, or None if nothing of that side would be left."""
        kept = 1  # From the end that stays, so that a vast conversation is not written again and again.
        while kept < self._messages and self._fits_without(self._messages - kept):
            kept *= 2
        fewest = max(1, self._messages - kept + 1)
        removed = bisect_left(range(self._messages), True, lo=fewest, key=self._fits_without)
        if (edge := self._edge(removed - 1)) and (written := self._cut_edge(edge)):
            return written
        return self.write(self._without(removed)) if removed < self._messages else None

    def would_do(self) -> bool:
        """Tests whether cutting this side can make the pair fit."""
        last = self._messages - 1
        return (last > 0 and self._fits_without(last)) or self._edge(last) is not None

    def shortfall(self) -> str:
        """Says why `cut` found no way."""
        return "cannot cut enough"

    @property
    def _messages(self) -> int:
        return len(self.pair.prompt if self.side == "prompt_start" else self.pair.response)

    def _without(self, removed: int) -> Pair:
        if self.side == "response_end":
            return replace(self.pair, response=self.pair.response[: self._messages - removed])
        gone, kept = self.pair.prompt[:removed], self.pair.prompt[removed:]
        return replace(self.pair, prompt=(*_scaffolding(gone, kept[0]), *kept))

    def _fits_without(self, removed: int) -> bool:
        return self._count(self.write(self._without(removed)).marked) <= self.limit.tokens

    def _edge(self, removed: int) -> _Edge | None:
        """Finds the edge message in the text by writing the pair again with a marker in its place."""
        pair, marker = self._without(removed), nonce()
        written = self.write(pair)
        text = written.marked.text
        before, found, after = self.write(self._with_marker(pair, removed, marker)).marked.text.partition(
            marker
        )
        if not found or (self.side == "prompt_start" and not text.endswith(after)):
            return None
        start, closing = _shared_length(text, before), _shared_length(text[::-1], after[::-1])
        body = written.marked.narrowed(start, len(text) - closing)
        allowance = self.limit.tokens - self._count(written.marked.without(*body))
        return _Edge(written, body, allowance) if allowance > 0 else None

    def _with_marker(self, pair: Pair, removed: int, marker: str) -> Pair:
        if self.side == "response_end":
            last = with_content(pair.response[-1], marker)
            last.pop("tool_calls", None)
            return replace(pair, response=(*pair.response[:-1], last))
        prompt = list(pair.prompt)
        edge = removed - self._messages
        prompt[edge] = with_content(prompt[edge], marker)
        return replace(pair, prompt=tuple(prompt))

    def _cut_edge(self, edge: _Edge) -> Written | None:
        written, (start, end), allowance = edge
        cuts = self._cuts(edge)
        allowance = min(allowance, len(cuts))
        # Tokens can merge or split where the kept text meets the template, so each attempt is counted.
        while allowance > 0:
            span = (cuts[allowance - 1], end) if self.side == "response_end" else (start, cuts[allowance - 1])
            marked = written.marked.without(*span)
            if (excess := self._count(marked) - self.limit.tokens) <= 0:
                gone_before = max(0, min(span[1], written.response_start) - span[0])
                return replace(written, marked=marked, response_start=written.response_start - gone_before)
            allowance -= excess
        return None

    def _cuts(self, edge: _Edge) -> list[int]:
        """Finds the offsets at which to cut to keep 1, 2, 3 ... tokens of the body, up to its allowance."""
        body, from_end = edge.written.marked.between(*edge.body), self.side == "prompt_start"
        spans = self._edge_spans(body, edge.body_tokens, from_end=from_end)
        return [edge.body[0] + (start if from_end else end) for start, end in spans]

    def _edge_spans(self, marked: MarkedText, tokens: int, *, from_end: bool) -> list[Span]:
        """Returns the spans of more than `tokens` tokens, or else of all, from one end of a text inwards."""
        length, size = len(marked.text), min(8 * tokens + 256, self.limit.characters)
        while True:
            first = max(0, length - size) if from_end else 0
            spans = self.safe_tokenizer.token_spans(marked.between(first, min(length, first + size)))
            # The margin keeps the cut away from where the window splits a word or a special token.
            if len(spans) > tokens + 64 or size >= length:
                return [(first + start, first + end) for start, end in spans[:: -1 if from_end else 1]]
            size = self.limit.widened(size, marked.text)

    def _count(self, marked: MarkedText) -> int:
        return self.limit.count(marked, self.safe_tokenizer)


def _scaffolding(gone: tuple[Message, ...], first_kept: Message) -> list[Message]:
    """Returns the removed messages that must stay, emptied, for a template to accept the rest.

    Without a system message many templates write their own; many want a user to speak first, and a tool's
    result to follow its call.
    """
    needed = [message for message in gone[:1] if message["role"] in ("system", "developer")]
    if first_kept["role"] in ("assistant", "tool"):
        needed += [message for message in gone if message["role"] == "user"][:1]
    if first_kept["role"] == "tool":
        speakers = [index for index, message in enumerate(gone) if message["role"] != "tool"]
        if speakers and gone[speakers[-1]]["role"] == "assistant":
            needed += gone[speakers[-1] :]
    return [with_content(message, "") for message in needed]


def _shared_length(text: str, beginning: str) -> int:
    return bisect_left(range(len(beginning)), True, key=lambda at: not text.startswith(beginning[: at + 1]))

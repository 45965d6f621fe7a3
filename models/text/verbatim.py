"""Tokenizes a pooling input as the checkpoint's tokenizer would by itself, with no recipe and no guard."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeVar

from tokenizers import Tokenizer

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.pooling import Chat, Cut, PoolingContent, PoolingInput, QueryAndDocument
from rewardserve.models.text.limit import Limit
from rewardserve.models.text.verbatim_chat import VerbatimChat

T = TypeVar("T")
Joining = Literal["pair", "nothing", "template"]
"""What joins a query and a document: the tokenizer's frame for two texts, nothing, or the chat template."""


@dataclass(frozen=True)
class VerbatimIds:
    """An input's token ids, with the number of the text that each belongs to."""

    token_ids: Sequence[int]
    token_type_ids: Sequence[int]
    truncated_tokens: int


@dataclass(frozen=True)
class _Slot:
    """A place in the tokenizer's frame, which holds either a special token or the text of that number."""

    token_id: int | None
    text: int
    type_id: int


class _Tokens(NamedTuple):
    """A text's ids and their number. A vast text has only the ids of one end, and an estimate."""

    ids: Sequence[int]
    length: int


class VerbatimEncoder:
    """Turns pooling inputs into ids. It is thread-safe."""

    def __init__(
        self, tokenizer: Any, post_processor: Any, limit: Limit, chat: VerbatimChat, joining: Joining
    ) -> None:
        """`post_processor` adds the special tokens."""
        self._limit, self._chat, self._joining = limit, chat, joining
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        if post_processor is not None:
            self._backend.post_processor = post_processor
        self._frames = {1: self._frame("a", None), 2: self._frame("a", "b")}

    def encode(self, given: PoolingInput) -> VerbatimIds:
        side = given.cut.side if given.cut else "right"
        texts = self._tokenize(given.content, side)
        framed = given.add_special_tokens and not isinstance(given.content, list)
        frame = [slot for slot in self._frames[len(texts)] if framed or slot.token_id is None]
        special_tokens = len(frame) - len(texts)
        length = special_tokens + sum(text.length for text in texts)
        cut = given.cut or Cut(length)
        if (kept := min(length, self._limit.tokens if cut.tokens is None else cut.tokens)) == 0:
            raise ItemError("invalid_pair", "the input has no tokens")
        if kept > self._limit.tokens:
            about = "about " if any(len(text.ids) < text.length for text in texts) else ""
            raise ItemError(
                "too_long", f"the input has {about}{kept} tokens, over the limit of {self._limit.tokens}"
            )
        spares_frame = cut.keeps_special_tokens and kept > special_tokens
        parts = (
            _shortened(texts, kept - special_tokens, side) if spares_frame else [text.ids for text in texts]
        )
        ids, types = (_kept(each, kept, side) for each in _filled(frame, parts))
        return VerbatimIds(array("i", ids), types, length - kept)

    def _frame(self, first: str, second: str | None) -> list[_Slot]:
        """Learns where the special tokens go. The library's own truncation is quadratic for a long pair."""
        sample = self._backend.encode(first, second)
        slots = [
            _Slot(token_id if text is None else None, place if text is None else text, type_id)
            for place, (token_id, text, type_id) in enumerate(
                zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True)
            )
        ]
        return [slot for slot, _ in groupby(slots)]

    def _tokenize(self, content: PoolingContent, side: str) -> list[_Tokens]:
        if isinstance(content, list):
            return [_Tokens(Pair.parse({"token_ids": content}).token_ids or (), len(content))]
        return [self._tokens_of(text, side) for text in self._texts(content)]

    def _texts(self, content: str | tuple[str, str] | Chat) -> Sequence[str]:
        if isinstance(content, Chat):
            if (count := len(content.messages)) > self._limit.tokens:
                raise ItemError("too_long", f"{count} messages cannot fit in {self._limit.tokens} tokens")
            return [self._chat.write(content)]
        if isinstance(content, QueryAndDocument):
            if self._joining == "template":
                return [self._chat.write_pair(content)]
            if self._joining == "nothing" or not content.document:  # transformers takes "" for no text.
                return ["".join(content)]
        return [content] if isinstance(content, str) else content

    def _tokens_of(self, text: str, side: str) -> _Tokens:
        """Tokenizes a text, or just the end that a cut would keep if that is far over the limit."""
        Pair.parse({"text": text})  # Refuses invalid Unicode.
        size = self._limit.first_window
        while True:
            (encoding,) = self._backend.encode_batch_fast([_kept(text, size, side)], add_special_tokens=False)
            if size >= len(text):
                return _Tokens(encoding.ids, len(encoding))
            if len(encoding) > 2 * self._limit.tokens:
                return _Tokens(encoding.ids, len(encoding) * len(text) // size)
            size = self._limit.widened(size, text)


def _shortened(texts: Sequence[_Tokens], most: int, side: str) -> list[Sequence[int]]:
    """Cuts one text, or the longer of two first, to `most` tokens in all."""
    if len(texts) == 1:
        return [_kept(texts[0].ids, most, side)]
    first, second = (text.length for text in texts)
    shorter = min(first, second, most // 2)
    lengths = (shorter, most - shorter) if first <= second else (most - shorter, shorter)
    return [_kept(text.ids, length, side) for text, length in zip(texts, lengths, strict=True)]


def _kept(items: Sequence[T], most: int, side: str) -> Sequence[T]:
    return items[:most] if side == "right" else items[max(len(items) - most, 0) :]


def _filled(frame: Sequence[_Slot], texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    ids: list[int] = []
    types: list[int] = []
    for slot in frame:
        part = texts[slot.text] if slot.token_id is None else [slot.token_id]
        ids += part
        types += [slot.type_id] * len(part)
    return ids, types

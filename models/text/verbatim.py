"""Tokenizes a pooling input as the checkpoint's tokenizer would by itself, with no recipe and no guard."""

import inspect
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pairs import Pair, parse_messages
from rewardserve.models.core.pooling import Chat, Cut, PoolingContent, PoolingInput
from rewardserve.models.text.limit import Limit, check_characters

_TEMPLATE_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "tools", "documents")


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


class VerbatimEncoder:
    """Turns pooling inputs into ids. It is thread-safe."""

    def __init__(self, tokenizer: Any, post_processor: Any, limit: Limit, *, joins_pairs: bool) -> None:
        """`post_processor` adds the special tokens. With `joins_pairs`, two texts are read as one."""
        self._tokenizer, self._limit, self._joins_pairs = tokenizer, limit, joins_pairs
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        if post_processor is not None:
            self._backend.post_processor = post_processor
        self._frames = {1: self._frame("a"), 2: self._frame("a", "b")}

    def encode(self, given: PoolingInput) -> VerbatimIds:
        texts = self._tokenize(given.content)
        framed = given.add_special_tokens and not isinstance(given.content, list)
        frame = [slot for slot in self._frames[len(texts)] if framed or slot.token_id is None]
        special_tokens = len(frame) - len(texts)
        length = special_tokens + sum(map(len, texts))
        cut = given.cut or Cut(length)
        most = self._limit.tokens if cut.tokens is None else cut.tokens
        if cut.keeps_special_tokens and most > special_tokens:
            texts = _shortened(texts, most - special_tokens, cut.side)
        ids, types = (_kept(each, most, cut.side) for each in _filled(frame, texts))
        if not ids:
            raise ItemError("invalid_pair", "the input has no tokens")
        if len(ids) > self._limit.tokens:
            raise ItemError(
                "too_long", f"the input has {len(ids)} tokens, over the limit of {self._limit.tokens}"
            )
        return VerbatimIds(array("i", ids), types, length - len(ids))

    def _frame(self, *samples: str) -> list[_Slot]:
        """Learns where the special tokens go. The library's own truncation is quadratic for a long pair."""
        sample = self._backend.encode(*samples)
        slots = [
            _Slot(token_id if text is None else None, place if text is None else text, type_id)
            for place, (token_id, text, type_id) in enumerate(
                zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True)
            )
        ]
        return [slot for slot, _ in groupby(slots)]

    def _tokenize(self, content: PoolingContent) -> list[Sequence[int]]:
        if isinstance(content, list):
            return [Pair.parse({"token_ids": content}).token_ids or ()]
        if isinstance(content, Chat):
            content = self._write(content)
        texts = (
            [content] if isinstance(content, str) else ["".join(content)] if self._joins_pairs else content
        )
        check_characters("the input", sum(map(len, texts)), self._limit.characters)
        checked = [Pair.parse({"text": text}).text for text in texts]
        return [each.ids for each in self._backend.encode_batch_fast(checked, add_special_tokens=False)]

    def _write(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise ItemError(
                "no_chat_template", "this model has no chat template; send text instead of messages"
            )
        if len(chat.messages) > self._limit.tokens:
            raise ItemError(
                "too_long", f"{len(chat.messages)} messages cannot fit in {self._limit.tokens} tokens"
            )
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        for name in chat.variables:
            if name in arguments and name not in _TEMPLATE_ARGUMENTS:
                raise ItemError("unsupported", f"{name} cannot be given to the chat template")
        messages = parse_messages(chat.messages, "messages")
        for index, (message, given) in enumerate(zip(messages, chat.messages, strict=True)):
            if "images" in message or _has_several_parts(given):  # Servers join parts in different ways.
                raise ItemError("unsupported", f"messages[{index}].content must be one text")
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **chat.variables))
        except Exception as error:  # A template is a program, and can raise anything.
            raise ItemError("template_error", f"the chat template failed: {error!s:.200}") from None


def _has_several_parts(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), list) and len(message["content"]) > 1


def _shortened(texts: list[Sequence[int]], most: int, side: str) -> list[Sequence[int]]:
    """Cuts one text, or the longer of two first, to `most` tokens in all."""
    if len(texts) == 1:
        return [_kept(texts[0], most, side)]
    first, second = map(len, texts)
    shorter = min(first, second, most // 2)
    lengths = (shorter, most - shorter) if first <= second else (most - shorter, shorter)
    return [_kept(text, length, side) for text, length in zip(texts, lengths, strict=True)]


def _kept(ids: Sequence[int], most: int, side: str) -> Sequence[int]:
    return ids[:most] if side == "right" else ids[max(len(ids) - most, 0) :]


def _filled(frame: Sequence[_Slot], texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    ids: list[int] = []
    types: list[int] = []
    for slot in frame:
        part = texts[slot.text] if slot.token_id is None else [slot.token_id]
        ids += part
        types += [slot.type_id] * len(part)
    return ids, types

"""Tokenizes marked text, on private copies of a tokenizer that nothing changes once they are built."""

import hashlib
import json
import struct
import sys
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from tokenizers import Encoding, Tokenizer

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.text.batching import Batchable, PackedIds, Tokenized, TokenizedTexts, TokenizeRequest
from rewardserve.models.text.cache import TextCache
from rewardserve.models.text.marked_text import MarkedText, Span
from rewardserve.models.text.shared_backend import derived, unchanging_copy
from rewardserve.models.text.special_tokens import RenamedTokenizer, any_of, boundaries, is_special

_PROMPT_CACHE_BYTES = 64 * 2**20
"""The size of the prompt cache, which holds 1,024 prompts of about 7,000 tokens."""
_GUARDED_CACHE_BYTES = 16 * 2**20
_MARKUP_CHARACTERS = 32
"""A segment this short is cached wherever it stands, since it is most likely the template's own."""
_UNPRINTABLE = [chr(code) for code in (*range(32), 127) if not chr(code).isspace()]


class SafeTokenizer:
    """A tokenizer that gives special ids only to the tokens that a `MarkedText` marks as real.

    Added tokens count as special if the chat `templates`, or any further `markup`, spell them.
    """

    def __init__(self, tokenizer: Any, templates: Mapping[str, str], markup: str = "") -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError(f"{type(tokenizer).__name__} is not supported: the model needs a tokenizer.json")
        self.original, self.templates = tokenizer, dict(templates)
        self._backend, self.digest, self.highest_id = unchanging_copy(tokenizer.backend_tokenizer)

        declared, markup = set(tokenizer.all_special_tokens), "".join(templates.values()) + markup
        added = self._backend.get_added_tokens_decoder()
        specials = {index: token for index, token in added.items() if is_special(token, declared, markup)}
        self.special_tokens = sorted(token.content for token in specials.values())
        self.special_pattern = any_of(self.special_tokens)
        # Ordinary text may well contain unknown words.
        self._special_ids = frozenset(specials) - {tokenizer.unk_token_id}
        self._unknown = tokenizer.unk_token
        self._boundaries = boundaries(specials.values(), added.values())
        self._ignored = [one for one in _UNPRINTABLE if not _ids(self._backend, one)]

        self._renamed: RenamedTokenizer | None = None
        self._renaming = threading.Lock()
        self._prompts = TextCache[PackedIds](_PROMPT_CACHE_BYTES)
        self._guarded_prompts = TextCache[PackedIds](_GUARDED_CACHE_BYTES)

    @property
    def vocabulary_digest(self) -> str:
        """A digest that is equal for tokenizers in which every id stands for the same token."""
        return derived(self._backend, _vocabulary_digest)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=False)
        return text

    def trusted(self, text: str) -> MarkedText:
        """Marks every special token that the text spells as real."""
        return MarkedText(text, tuple([match.span() for match in self.special_pattern.finditer(text)]))

    def typed_special(self, marked: MarkedText) -> str | None:
        """Finds the first special token that is spelt out but is to stay text."""
        search, position = self.special_pattern.search, 0
        for start, end in marked.specials:
            if position < start and (match := search(marked.text, position, start)):
                return match.group()
            position = end
        return match.group() if (match := search(marked.text, position)) else None

    def ignored_character(self, text: str) -> str | None:
        """Finds the first ASCII control character for which the tokenizer gives no token at all."""
        # A search for each character is several times faster than one pattern for them all.
        return min(filter(text.__contains__, self._ignored), key=text.index, default=None)

    def encode(self, marked: MarkedText) -> list[int]:
        ids: list[int] = []
        for part in marked.parts():
            ids += self._encode_part(part)
        return ids

    def encode_after(
        self, marked: MarkedText, prompt_end: int, keep_all: bool = False
    ) -> Batchable[tuple[PackedIds, int]]:
        """Returns the ids, and about how many lie before `prompt_end`, for text with no typed special token.

        The text is cut into segments that tokenize independently, and a recent prompt's are not tokenized
        again. As every special token that a segment spells is real, its text alone decides its ids.
        `keep_all` remembers the response's segments too.
        """
        cuts = self._cuts(marked)
        split = bisect_right(cuts, prompt_end) - 1
        # The last span is no segment. It is the prompt's share of the one in which the response begins.
        spans = [*pairwise(cuts), (cuts[split], prompt_end)]
        texts = [marked.text[start:end] for start, end in spans]
        known = self._prompts.get_all(texts)
        known[""] = array("i")
        new = {text: span for text, span in zip(texts, spans, strict=True) if text not in known}
        tokenized = yield TokenizeRequest(self._tokenize, list(new))
        shared_end = len(marked.text) if keep_all else prompt_end or self._last_message(marked, cuts)
        for text, (start, end) in new.items():
            known[text], special_count = tokenized[text]
            if special_count > self._real_specials(marked, start, end):
                return self.encode_guarded(marked, prompt_end)
            if len(text) <= _MARKUP_CHARACTERS or end <= shared_end:
                self._prompts.put(text, known[text], sys.getsizeof(known[text]))
        *segments, begun = [known[text] for text in texts]
        ids = array("i", b"".join(segments))
        return ids, min(len(ids), sum(map(len, segments[:split])) + len(begun))

    def encode_guarded(self, marked: MarkedText, prompt_end: int) -> tuple[PackedIds, int]:
        """Does what `encode_after` does for any text, but calls the tokenizer by itself."""
        split = max(at for at in (0, *self._fresh_starts(marked)) if at <= prompt_end)
        head = self._guarded_prompt(marked.between(0, split))
        ids = head + _packed(self.encode(marked.between(split)))
        return ids, min(len(ids), len(head) + len(self._guarded_prompt(marked.between(split, prompt_end))))

    def token_spans(self, marked: MarkedText) -> list[Span]:
        """Returns the span of characters that each token covers, in a text with no breaks."""
        if not self.typed_special(marked):
            return list(_encoding(self._backend, marked.text).offsets)
        renamed = self._renamed_tokenizer()
        disguised = marked.rewritten(str, renamed.names.__getitem__)
        ends = [end for _, end in disguised.specials]
        growth = [
            (d - c) - (b - a) for (a, b), (c, d) in zip(marked.specials, disguised.specials, strict=True)
        ]
        shifts = [0, *accumulate(growth)]
        return [
            (start - shifts[bisect_right(ends, start)], end - shifts[bisect_right(ends, end)])
            for start, end in _encoding(renamed.tokenizer, disguised.text).offsets
        ]

    def token_ends(self, marked: MarkedText) -> list[int]:
        """Returns the offset at which each token ends."""
        ends: list[int] = []
        offset = 0
        for part in marked.parts():
            # Some tokenizers give no width to a space that they put first, or to spaces that come last.
            if spans := self.token_spans(part):
                ends += [*(offset + max(end, 1) for _, end in spans[:-1]), offset + len(part.text)]
            offset += len(part.text)
        return ends

    def sample(self, text: str, second: str | None = None) -> Encoding:
        """Encodes one text or a pair, with the tokens that the tokenizer puts around them."""
        return self._backend.encode(text, second)

    def spell(self, ids: list[int]) -> MarkedText:
        """Returns the text of these ids. Raises LoadError unless it tokenizes back to them."""
        marked = self.trusted("".join(self._backend.id_to_token(index) or "" for index in ids))
        if self.encode(marked) != ids:
            raise LoadError(f"the tokenizer wraps its input in {marked.text!r}, but cannot read that back")
        return marked

    def _guarded_prompt(self, marked: MarkedText) -> PackedIds:
        key = f"{marked.specials}{marked.breaks}{marked.text}"
        if (ids := self._guarded_prompts.get(key)) is None:
            ids = _packed(self.encode(marked))
            self._guarded_prompts.put(key, ids, sys.getsizeof(ids))
        return ids

    def _encode_part(self, marked: MarkedText) -> list[int]:
        real = self._real_specials(marked, 0, len(marked.text))
        if not self.typed_special(marked):
            ids = _ids(self._backend, marked.text)
            # A normalizer can turn another case or width of a special token into the real one.
            if self._count_specials(ids) <= real:
                return ids
        renamed = self._renamed_tokenizer()
        ids = _ids(renamed.tokenizer, marked.rewritten(str, renamed.names.__getitem__).text)
        if self._count_specials(ids) != real:
            raise ItemError(
                "control_token", "this tokenizer cannot keep the content's special tokens as ordinary text"
            )
        return ids

    def _tokenize(self, texts: list[str]) -> TokenizedTexts:
        distinct = list(dict.fromkeys(texts))
        return {
            text: Tokenized(_packed(ids), self._count_specials(ids))
            for text, ids in zip(distinct, _batch_ids(self._backend, distinct), strict=True)
        }

    def _real_specials(self, marked: MarkedText, start: int, end: int) -> int:
        """Counts the special tokens that the ids of this span may hold."""
        spans = marked.specials
        inside = spans[bisect_left(spans, (start,)) : bisect_left(spans, (end,))]
        return len([a for a, b in inside if b <= end and marked.text[a:b] != self._unknown])

    def _count_specials(self, ids: list[int]) -> int:
        # Most segments have one only at their start, and a set finds that out faster than a count.
        counted = ids[:1] if self._special_ids.isdisjoint(ids[1:]) else ids
        return sum(map(self._special_ids.__contains__, counted))

    def _fresh_starts(self, marked: MarkedText) -> list[int]:
        """Lists the offsets at which the tokenizer starts afresh, whatever came before."""
        starts = [start for start, end in marked.specials if marked.text[start:end] in self._boundaries]
        return [*starts, *marked.breaks]

    def _cuts(self, marked: MarkedText) -> list[int]:
        return sorted({0, *self._fresh_starts(marked), len(marked.text)})

    def _last_message(self, marked: MarkedText, cuts: list[int]) -> int:
        """Finds the start of the last segment with words in it, which in templated text is the response."""
        for at in reversed(range(len(cuts) - 1)):
            if self.special_pattern.sub("", marked.text[cuts[at] : cuts[at + 1]]).strip():
                return cuts[at]
        return 0

    def _renamed_tokenizer(self) -> RenamedTokenizer:
        """Builds the copy on first use, as it doubles the tokenizer's memory and is seldom needed."""
        with self._renaming:
            if self._renamed is None:
                self._renamed = RenamedTokenizer(self._backend, self.special_tokens)
            return self._renamed


def _vocabulary_digest(backend: Tokenizer) -> str:
    tokens = [backend.id_to_token(index) for index in range(max(backend.get_vocab().values()) + 1)]
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]


def _packed(ids: list[int]) -> PackedIds:
    return array("i", struct.pack(f"{len(ids)}i", *ids))  # Twice as fast as from the list.


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return _batch_ids(tokenizer, [text])[0]


# The batch methods release the GIL, and the fast one also skips the offsets.
def _batch_ids(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _encoding(tokenizer: Tokenizer, text: str) -> Encoding:
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]

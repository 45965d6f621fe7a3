"""Drafts to token ids, on private copies of a tokenizer that nothing changes once they are built."""

import hashlib
import threading
from array import array
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import Any

from tokenizers import Encoding, Tokenizer

from rewardserve.models.errors import ItemError, LoadError
from rewardserve.models.text.controls import RenamedTokenizer, any_of, is_control
from rewardserve.models.text.draft import Draft, Span

_RECENT_PROMPTS = 512
_UNPRINTABLE = [chr(code) for code in (*range(32), 127) if not chr(code).isspace()]


class Vocabulary:
    def __init__(self, tokenizer: Any, template: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError(f"{type(tokenizer).__name__} is not supported: the model needs a tokenizer.json")
        self._stock = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._stock.no_padding()
        self._stock.no_truncation()
        self.digest = hashlib.sha256(self._stock.to_str().encode()).hexdigest()

        special = set(tokenizer.all_special_tokens)
        added = self._stock.get_added_tokens_decoder()
        controls = {index: token for index, token in added.items() if is_control(token, special, template)}
        self.controls = sorted(token.content for token in controls.values())
        self.control_pattern = any_of(self.controls)
        # Ordinary text may well contain unknown words.
        self._control_ids = frozenset(controls) - {tokenizer.unk_token_id}
        self._unknown = tokenizer.unk_token
        self._boundaries = {
            token.content
            for token in controls.values()
            if not (token.normalized or token.lstrip or token.single_word)
        }
        self._ignored = any_of(one for one in _UNPRINTABLE if not _ids(self._stock, one))

        self._renamed: RenamedTokenizer | None = None
        self._renaming = threading.Lock()
        self._recent = lru_cache(_RECENT_PROMPTS)(lambda draft: array("i", self.encode(draft)))

    def trusted(self, text: str) -> Draft:
        """A draft in which every control token that the text spells is real."""
        return Draft(text, tuple(match.span() for match in self.control_pattern.finditer(text)))

    def typed_control(self, draft: Draft) -> str | None:
        """The first control token that is spelt out but is to stay text."""
        for stretch in draft.untrusted():
            if match := self.control_pattern.search(stretch):
                return match.group()
        return None

    def ignored_character(self, text: str) -> str | None:
        """The first ASCII control character for which the tokenizer gives no token at all."""
        return match.group() if (match := self._ignored.search(text)) else None

    def encode(self, draft: Draft) -> list[int]:
        ids: list[int] = []
        for part in draft.parts():
            ids += self._encode_part(part)
        return ids

    def encode_after(self, draft: Draft, prompt_end: int) -> tuple[list[int], int]:
        """The ids, and about how many lie before `prompt_end`. A recent prompt is not tokenized again."""
        split = self._last_boundary(draft, prompt_end)
        head = self._recent(draft.between(0, split))
        ids = [*head, *self.encode(draft.between(split))]
        return ids, min(len(ids), len(head) + len(self._recent(draft.between(split, prompt_end))))

    def token_spans(self, draft: Draft) -> list[Span]:
        """The characters that each token covers, in a draft with no breaks."""
        if not self.typed_control(draft):
            return list(_encoding(self._stock, draft.text).offsets)
        renamed = self._renamed_tokenizer()
        disguised = _with_secret_names(draft, renamed)
        ends = [end for _, end in disguised.controls]
        growth = [
            (d - c) - (b - a) for (a, b), (c, d) in zip(draft.controls, disguised.controls, strict=True)
        ]
        shifts = [0, *accumulate(growth)]
        return [
            (start - shifts[bisect_right(ends, start)], end - shifts[bisect_right(ends, end)])
            for start, end in _encoding(renamed.tokenizer, disguised.text).offsets
        ]

    def token_ends(self, draft: Draft) -> list[int]:
        """The offset at which each token ends."""
        ends: list[int] = []
        offset = 0
        for part in draft.parts():
            # Some tokenizers give no width to a space that they put first, or to spaces that come last.
            if spans := self.token_spans(part):
                ends += [*(offset + max(end, 1) for _, end in spans[:-1]), offset + len(part.text)]
            offset += len(part.text)
        return ends

    def sample(self, text: str, second: str | None = None) -> Encoding:
        """One text or a pair, with the tokens that the tokenizer puts around them."""
        return self._stock.encode(text, second)

    def spell(self, ids: list[int]) -> Draft:
        draft = self.trusted("".join(self._stock.id_to_token(index) or "" for index in ids))
        if self.encode(draft) != ids:
            raise LoadError(f"the tokenizer wraps its input in {draft.text!r}, but cannot read that back")
        return draft

    def _encode_part(self, draft: Draft) -> list[int]:
        real = sum(draft.text[start:end] != self._unknown for start, end in draft.controls)
        if not self.typed_control(draft):
            ids = _ids(self._stock, draft.text)
            # A normalizer can turn another case or width of a control token into the real one.
            if self._count_controls(ids) <= real:
                return ids
        renamed = self._renamed_tokenizer()
        ids = _ids(renamed.tokenizer, _with_secret_names(draft, renamed).text)
        if self._count_controls(ids) != real:
            raise ItemError(
                "control_token", "this tokenizer cannot keep the content's control tokens as ordinary text"
            )
        return ids

    def _count_controls(self, ids: list[int]) -> int:
        return sum(map(self._control_ids.__contains__, ids))

    def _last_boundary(self, draft: Draft, limit: int) -> int:
        """The last offset up to `limit` at which the tokenizer starts afresh whatever came before."""
        starts = [start for start, end in draft.controls if draft.text[start:end] in self._boundaries]
        return max((at for at in (*starts, *draft.breaks) if at <= limit), default=0)

    def _renamed_tokenizer(self) -> RenamedTokenizer:
        """Built on first use: it doubles the tokenizer's memory, and most servers never need it."""
        with self._renaming:
            if self._renamed is None:
                self._renamed = RenamedTokenizer(self._stock, self.controls)
            return self._renamed


def _with_secret_names(draft: Draft, renamed: RenamedTokenizer) -> Draft:
    stretches = draft.untrusted()
    pieces = [Draft(next(stretches))]
    for (start, end), stretch in zip(draft.controls, stretches, strict=True):
        name = renamed.names[draft.text[start:end]]
        pieces.append(Draft(name + stretch, ((0, len(name)),)))
    return Draft.join(pieces)


# The batch methods release the GIL, and the fast one also skips the offsets.
def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _encoding(tokenizer: Tokenizer, text: str) -> Encoding:
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]

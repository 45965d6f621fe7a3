"""Turns a pair into the token ids that are scored, truncating it if the caller allows."""

import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, final, get_args

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text import reasoning
from rewardserve.models.text.batching import ALONE, Batchable, PackedIds, finish
from rewardserve.models.text.formats.base import PromptFormat, Written
from rewardserve.models.text.formats.chat import ChatFormat
from rewardserve.models.text.formats.default_system import with_default_system
from rewardserve.models.text.formats.plain import PlainFormat
from rewardserve.models.text.formats.text_pair import TextPairFormat
from rewardserve.models.text.limit import Limit
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.middle_truncation import MiddleTruncator
from rewardserve.models.text.templates.chat_template import template_sources
from rewardserve.models.text.tokenizer import SafeTokenizer
from rewardserve.models.text.truncation import Side, Truncator

_RULES_VERSION = 2
"""A version for the fingerprint. Raise it with any change here that gives some input other ids."""
_ALWAYS_WRITTEN_MESSAGES = 4096
_MOST_BATCHED_CHARACTERS = 32_768
_NO_CURE = "neither truncation=middle nor prompt_start nor response_end is enough alone"


@dataclass(slots=True)
class Encoded:
    """One pair's token ids, with the text and the warnings that came with them."""

    packed_ids: PackedIds
    prompt_tokens: int
    """The approximate number of tokens before the response, as a hint for caches."""
    truncated_tokens: int
    warnings: list[str]
    token_type_ids: list[int] | None
    written: Written = field(repr=False)

    @property
    def token_ids(self) -> list[int]:
        """The ids as a new list, which takes up to ten times the memory of `packed_ids`."""
        return self.packed_ids.tolist()

    @property
    def text(self) -> str:
        """The text, exactly as it is scored. It is empty for a pair that came as `token_ids`."""
        return self.written.marked.text

    def compact(self) -> int:
        """Frees the text, which cannot be read after this. Returns about how many bytes are left."""
        del self.written
        return sys.getsizeof(self.packed_ids) + sys.getsizeof(self.token_type_ids)


class TextEncoder:
    """Writes pairs in one prompt format and tokenizes them. It is thread-safe."""

    def __init__(self, safe_tokenizer: SafeTokenizer, prompt_format: PromptFormat, max_length: int) -> None:
        self._safe_tokenizer = safe_tokenizer
        self._prompt_format = prompt_format
        self.max_length = max_length
        self.highest_id = safe_tokenizer.highest_id
        self.templates = safe_tokenizer.templates
        self._limit = Limit.of(max_length)
        self._system_prompt: str | None = None

    def use_system_prompt(self, text: str) -> None:
        """Gives this system turn to every conversation that has none. Call it before the first use."""
        if not self.templates:
            raise LoadError("system_prompt needs a chat template, and this model is given none")
        self._system_prompt = text

    def limit_characters(self, most: int | None) -> None:
        """Sets `max_characters`, before the first use. None is the default for `max_length`."""
        self._limit = Limit.of(self.max_length, most)

    @final
    def encode(self, pair: Pair, options: Options) -> Encoded:
        return finish(self.encode_in_batch(pair, options))

    def encode_in_batch(self, pair: Pair, options: Options) -> Batchable[Encoded]:
        if pair.token_ids is not None:
            return self._from_ids(pair.token_ids, options)
        self._check_messages(pair)
        pair, warnings = reasoning.stripped(pair) if options.reasoning == "strip" else (pair, [])
        prompt_format, text = self._prompt_format, pair.text
        written = self._write(pair, options) if text is None else prompt_format.write_text(text)
        warnings += written.warnings

        if len(written.marked.text) > _MOST_BATCHED_CHARACTERS:
            yield ALONE
        if not (estimate := self._limit.estimate_if_vast(written.marked, self._safe_tokenizer)):
            ids, prompt_tokens, token_warnings = yield from self._tokenize(written, options)
        length = estimate or len(ids)
        if not length:
            raise ItemError("invalid_pair", "the input has no tokens")
        if length > self.max_length:
            size = f"{'about ' if estimate else ''}{length} tokens"
            written = self._truncated(pair, options, size)
            ids, prompt_tokens, token_warnings = yield from self._tokenize(written, options)
            cut = f"truncation={options.truncation} cut the input from {size} to {len(ids)}"
            warnings.append(f"{cut}; truncated_tokens is an estimate" if estimate else cut)

        return Encoded(
            packed_ids=ids,
            prompt_tokens=prompt_tokens if text is None else len(ids),
            truncated_tokens=length - len(ids),
            warnings=warnings + token_warnings,
            token_type_ids=prompt_format.token_types(len(ids), prompt_tokens),
            written=written,
        )

    def token_ends(self, encoded: Encoded) -> list[int]:
        """Returns the offset in the text at which each token ends."""
        ends = self._safe_tokenizer.token_ends(encoded.written.marked)
        if len(ends) != len(encoded.packed_ids):
            raise ItemError("unaligned", "the tokenizer cannot say where this input's tokens lie")
        return ends

    def decode(self, ids: Sequence[int]) -> str:
        return self._safe_tokenizer.decode(ids)

    @property
    def vocabulary_digest(self) -> str:
        return self._safe_tokenizer.vocabulary_digest

    def added_tokens(self) -> list[str]:
        return self._prompt_format.added_tokens()

    def identity(self) -> dict[str, Any]:
        """Returns all that decides the ids, besides the pair and the options, as JSON values."""
        return {
            "version": _RULES_VERSION,
            "tokenizer": self._safe_tokenizer.digest,
            "controls": self._safe_tokenizer.special_tokens,
            "max_length": self.max_length,
            **self._prompt_format.identity(),
            **({} if self._system_prompt is None else {"system": self._system_prompt}),
        }

    def _from_ids(self, token_ids: Sequence[int], options: Options) -> Encoded:
        """Takes ids as they are. Nothing is added or cut, so that each position stays the caller's."""
        if len(token_ids) > self.max_length:
            problem = f"the input has {len(token_ids)} tokens, over the limit of {self.max_length}"
            raise ItemError("too_long", f"{problem}; truncation needs a prompt and a response, not token_ids")
        ids, prompt_format = array("i", token_ids), self._prompt_format
        return Encoded(
            packed_ids=ids,
            prompt_tokens=len(ids),
            truncated_tokens=0,
            warnings=["reasoning=strip does not apply to token_ids"] if options.reasoning == "strip" else [],
            token_type_ids=prompt_format.token_types(len(ids), prompt_format.first_segment(token_ids)),
            written=Written(MarkedText(), 0),
        )

    def _write(self, pair: Pair, options: Options) -> Written:
        if self._system_prompt is not None:
            pair = with_default_system(pair, self._system_prompt)
        return self._prompt_format.write(pair, options)

    def _check_messages(self, pair: Pair) -> None:
        """Refuses a vast conversation, as some templates take time quadratic in its messages."""
        messages, most = len(pair.prompt) + len(pair.response), max(self.max_length, _ALWAYS_WRITTEN_MESSAGES)
        if messages > most:
            problem = f"the input has {messages} messages, and the limit is {self.max_length} tokens"
            raise ItemError("too_long", f"{problem}; truncation takes at most {most} messages")

    def _tokenize(self, written: Written, options: Options) -> Batchable[tuple[PackedIds, int, list[str]]]:
        """Tokenizes the text, and returns its ids, about how many are the prompt's, and any warnings."""
        safe_tokenizer, marked, warnings = self._safe_tokenizer, written.marked, []
        if typed := safe_tokenizer.typed_special(marked):
            warnings.append(
                f"the content spells the special token {typed}, which was scored as ordinary text"
            )
            yield ALONE
            ids, prompt_tokens = safe_tokenizer.encode_guarded(marked, written.response_start)
        else:
            ids, prompt_tokens = yield from safe_tokenizer.encode_after(
                marked, written.response_start, keep_all=options.per_turn
            )
        if character := safe_tokenizer.ignored_character(marked.text):
            warnings.append(f"the tokenizer ignores the character U+{ord(character):04X}")
        return ids, prompt_tokens, warnings

    def _truncated(self, pair: Pair, options: Options, size: str) -> Written:
        problem = f"the input has {size}, over the limit of {self.max_length}"
        if pair.text is not None:
            raise ItemError("too_long", f"{problem}; truncation needs a prompt and a response, not text")
        # The whole pair has passed `on_dropped`, and these attempts hold markers in place of content.
        write = partial(self._write, options=replace(options, on_dropped="warn"))
        truncators: dict[str, Truncator | MiddleTruncator] = {
            "middle": self._middle_truncator(pair, write),
            **{side: self._truncator(pair, side, write) for side in get_args(Side)},
        }
        if not self._prompt_format.may_cut_response(pair):
            del truncators["response_end"]
            problem += ", and steps are never cut off"
        if asked := truncators.pop(options.truncation, None):
            if written := asked.cut():
                return written
            problem += f", and truncation={options.truncation} {asked.shortfall()}"
        cures = " or ".join(f"truncation={side}" for side in truncators if truncators[side].would_do())
        advice = f"{cures} would cut it to fit" if cures else _NO_CURE
        raise ItemError("too_long", f"{problem}; {advice}")

    def _middle_truncator(self, pair: Pair, write: Callable[[Pair], Written]) -> MiddleTruncator:
        return MiddleTruncator([pair], lambda cut: write(cut[0]), self._safe_tokenizer, self._limit)

    def _truncator(self, pair: Pair, side: Side, write: Callable[[Pair], Written]) -> Truncator:
        return Truncator(pair, side, write, self._safe_tokenizer, self._limit)


def make_encoder(tokenizer: Any, *, max_length: int, text_pair: bool) -> TextEncoder:
    """Picks the usual prompt format for a transformers tokenizer. `text_pair` is for encoder models."""
    if max_length < 1:
        raise LoadError(f"max_length must be at least 1, not {max_length}")
    sources = {} if text_pair else template_sources(tokenizer)
    safe_tokenizer = SafeTokenizer(tokenizer, sources)
    prompt_format: PromptFormat
    if text_pair:
        prompt_format = TextPairFormat(safe_tokenizer, typed="token_type_ids" in tokenizer.model_input_names)
    elif sources:
        prompt_format = ChatFormat(safe_tokenizer)
    else:
        prompt_format = PlainFormat(safe_tokenizer, tokenizer.eos_token)
    return TextEncoder(safe_tokenizer, prompt_format, max_length)

"""The prompt format of an encoder model."""

from collections.abc import Sequence
from typing import Any

from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text.formats.base import PromptFormat, Written, bare_content, left_out
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.tokenizer import SafeTokenizer


class TextPairFormat(PromptFormat):
    """Writes two segments, as in `[CLS] prompt [SEP] response [SEP]`."""

    def __init__(self, safe_tokenizer: SafeTokenizer, typed: bool) -> None:
        super().__init__(safe_tokenizer)
        self._typed = typed
        sample = safe_tokenizer.sample("a", "b")
        first, second = ([at for at, of in enumerate(sample.sequence_ids) if of == n] for n in (0, 1))
        if not first or not second or second[0] < first[-1]:
            raise LoadError("the tokenizer does not write a text pair as one text followed by the other")
        frame = slice(first[0]), slice(first[-1] + 1, second[0]), slice(second[-1] + 1, None)
        self._before, self._between, self._after = (safe_tokenizer.spell(sample.ids[part]) for part in frame)
        self._between_ids: list[int] = sample.ids[frame[1]]
        self._frame_types: list[list[int]] = [sample.type_ids[part] for part in frame]
        self._text_types: list[int] = [sample.type_ids[first[0]], sample.type_ids[second[0]]]

    def write(self, pair: Pair, options: Options) -> Written:
        warnings = list(left_out(pair, options))
        if len(pair.prompt) > 1 or len(pair.response) > 1:
            warnings.append("this model reads two texts, so messages were joined without their roles")
        prompt, response = (self._joined(part, options) for part in (pair.prompt, pair.response))
        return self._framed(prompt, response, tuple(warnings))

    def write_text(self, text: str) -> Written:
        """Takes text that has a separator as a pair, so that rendered text scores as its pair did."""
        single = super().write_text(text)
        inner = single.marked.text.removeprefix(self._before.text).removesuffix(self._after.text)
        if not self._between.text or self._between.text not in inner:
            return single
        prompt, response = map(self.safe_tokenizer.trusted, inner.split(self._between.text, 1))
        return self._framed(prompt, response)

    def token_types(self, tokens: int, prompt_tokens: int) -> list[int] | None:
        if not self._typed:
            return None
        before, between, after = self._frame_types
        first, second = self._text_types
        if not prompt_tokens:
            return [first] * tokens
        prompt = [first] * (prompt_tokens - len(before) - len(between))
        return [*before, *prompt, *between, *[second] * (tokens - prompt_tokens - len(after)), *after]

    def first_segment(self, token_ids: Sequence[int]) -> int:
        before, between, after = map(len, self._frame_types)
        ends = range(before + between, len(token_ids) - after + 1) if between else ()
        return next((end for end in ends if list(token_ids[end - between : end]) == self._between_ids), 0)

    def identity(self) -> dict[str, Any]:
        return {"layout": "text_pair", "token_types": self._typed}

    def _joined(self, messages: Sequence[Message], options: Options) -> MarkedText:
        texts = (bare_content(message, options) for message in messages)
        return self._content("\n\n".join(filter(None, texts)), options)

    def _framed(self, prompt: MarkedText, response: MarkedText, warnings: tuple[str, ...] = ()) -> Written:
        head = MarkedText.join([self._before, prompt, self._between], apart=True)
        return Written(MarkedText.join([head, response, self._after], apart=True), len(head.text), warnings)

"""The base class of prompt formats, which write a pair as the text that a model was trained on.

To add one, subclass `PromptFormat`, or `ChatFormat` to adjust a chat template's text, in a new file in this
folder, and return it from a checkpoint family's `make_encoder` (or `steps_format`). reward_token.py is a
short example. Pass a caller's text through `_content`, so that it cannot forge special tokens, and put all
that decides the text in `identity`, which goes into the fingerprint.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text import reasoning
from rewardserve.models.text.dropped import dropped
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.tokenizer import SafeTokenizer

_NOTHING = MarkedText()


@dataclass(frozen=True)
class Written:
    """A pair as a prompt format wrote it."""

    marked: MarkedText
    response_start: int
    """The offset in the text at which the response starts, or 0 if that is not known."""
    warnings: tuple[str, ...] = ()
    step_ends: tuple[int, ...] = ()
    """The end of each token at which a step is judged, as an offset from `response_start`."""
    response_skipped: int = 0
    """The number of the response's first characters that the prompt had written already."""


class PromptFormat(ABC):
    """Writes pairs as marked text for one tokenizer."""

    def __init__(self, safe_tokenizer: SafeTokenizer) -> None:
        self.safe_tokenizer = safe_tokenizer
        sample = safe_tokenizer.sample("a")
        inner = [position for position, added in enumerate(sample.special_tokens_mask) if not added]
        self._opening = safe_tokenizer.spell(sample.ids[: inner[0]])
        self._closing = safe_tokenizer.spell(sample.ids[inner[-1] + 1 :])

    @abstractmethod
    def write(self, pair: Pair, options: Options) -> Written:
        """Writes a pair that has a prompt and a response."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Returns all that decides the text, besides the pair and the tokenizer."""

    def write_text(self, text: str) -> Written:
        """Takes text that is already templated, in which every special token is real."""
        return Written(self._wrapped(Written(self.safe_tokenizer.trusted(text), 0)).marked, 0)

    def added_tokens(self) -> list[str]:
        """Lists the tokenizer's BOS and EOS, where the chat template omits them and this format adds them."""
        return []

    def may_cut_response(self, pair: Pair) -> bool:
        return True

    def token_types(self, tokens: int, prompt_tokens: int) -> list[int] | None:
        return None

    def first_segment(self, token_ids: Sequence[int]) -> int:
        """Finds the `prompt_tokens` for `token_types` in ids that a caller gave, or else returns 0."""
        return 0

    def _content(self, text: str, options: Options) -> MarkedText:
        return self.safe_tokenizer.trusted(text) if options.special_tokens == "parse" else MarkedText(text)

    def _wrapped(self, written: Written) -> Written:
        """Adds the BOS and EOS that the tokenizer would add, each unless it is there already."""
        if not self._opening.text and not self._closing.text:
            return written
        marked = written.marked
        opening, closing = self._missing(marked)
        if not opening.text and not closing.text:
            return written
        whole = MarkedText.join([opening, marked, closing], apart=True)
        return replace(written, marked=whole, response_start=len(opening.text) + written.response_start)

    def _missing(self, marked: MarkedText) -> tuple[MarkedText, MarkedText]:
        opening = _NOTHING if _holds(marked, self._opening, 0) else self._opening
        return opening, _NOTHING if ends_with(marked, self._closing) else self._closing


def ends_with(marked: MarkedText, tokens: MarkedText) -> bool:
    """Tests whether these tokens come last, but for whitespace, and are real ones."""
    return not tokens.text or _holds(marked, tokens, len(marked.text.rstrip()) - len(tokens.text))


def _holds(marked: MarkedText, tokens: MarkedText, start: int) -> bool:
    there = marked.between(start, start + len(tokens.text))
    return (there.text, there.specials) == (tokens.text, tokens.specials)


def message_name(pair: Pair, index: int) -> str:
    """Names a message of the whole conversation as the caller would, such as `response[0]`."""
    return f"prompt[{index}]" if index < len(pair.prompt) else f"response[{index - len(pair.prompt)}]"


def bare_content(message: Message, options: Options) -> str:
    """Returns a message's text, for a model that has no chat template."""
    content: str = (reasoning.inlined(message) if options.reasoning == "keep" else message)["content"]
    return content


def left_out(pair: Pair, options: Options) -> Iterator[str]:
    """Yields a warning for each field that `bare_content` has no place for."""
    return (dropped(warning, options) for warning in _left_out(pair, options))


def _left_out(pair: Pair, options: Options) -> Iterator[str]:
    if pair.tools:
        yield "tools were dropped: this model has no chat template"
    for index, message in enumerate((*pair.prompt, *pair.response)):
        if message.get("reasoning_content") and options.reasoning != "keep":
            yield f"{message_name(pair, index)}.reasoning_content was dropped; reasoning=keep keeps it"
        if message.get("tool_calls"):
            yield f"{message_name(pair, index)}.tool_calls were dropped: this model has no chat template"
        if message.get("name"):
            yield f"{message_name(pair, index)}.name was dropped: this model has no chat template"

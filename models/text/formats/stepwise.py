"""The base classes of process reward models' prompt formats."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text.dropped import dropped
from rewardserve.models.text.formats.base import PromptFormat, Written, bare_content, left_out
from rewardserve.models.text.formats.chat import ChatFormat
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.templates.chat_template import template_sources
from rewardserve.models.text.tokenizer import SafeTokenizer


class StepsFormat(PromptFormat):
    """Writes a pair's steps, and records where each one is judged."""

    def write(self, pair: Pair, options: Options) -> Written:
        if pair.steps is None:
            raise ItemError("invalid_pair", "this model reads steps, and the pair has none")
        written = self._write_steps(pair, pair.steps, options)
        return replace(written, warnings=(*written.warnings, *_dropped_reasoning(pair, options)))

    def may_cut_response(self, pair: Pair) -> bool:
        return False

    @abstractmethod
    def _write_steps(self, pair: Pair, steps: Sequence[str], options: Options) -> Written:
        """Writes the text, with one entry of `step_ends` for each step."""


class BareStepsFormat(StepsFormat):
    """A steps format for a model that was trained with no chat template."""

    def _question(self, pair: Pair, options: Options) -> tuple[str, tuple[str, ...]]:
        """Returns the prompt's text, and any warnings about it."""
        if len(pair.prompt) > 1:
            raise ItemError(
                "no_chat_template",
                f"this model reads no template, so its prompt is one text, not {len(pair.prompt)} messages",
            )
        return bare_content(pair.prompt[0], options), tuple(left_out(replace(pair, response=()), options))


class ChatStepsFormat(StepsFormat):
    """A steps format within a chat template. Added tokens that `markup` spells count as special too."""

    def __init__(self, tokenizer: Any, markup: str = "") -> None:
        if not (sources := template_sources(tokenizer)):
            raise LoadError("this recipe needs a chat template, and the tokenizer has none")
        super().__init__(SafeTokenizer(tokenizer, sources, markup))
        self._chat = ChatFormat(self.safe_tokenizer)

    def added_tokens(self) -> list[str]:
        return self._chat.added_tokens()

    def _around(self, written: Written, slot: str, count: int) -> list[MarkedText]:
        """Splits templated text into the parts before, between and after the slots in its content."""
        stretches = written.marked.text.split(slot)
        if len(stretches) != count + 1:
            raise ItemError("template_error", "the chat template dropped or repeated an assistant's turn")
        starts = accumulate((len(stretch) + len(slot) for stretch in stretches), initial=0)
        return [written.marked.between(at, at + len(one)) for at, one in zip(starts, stretches, strict=False)]


def ends_of(parts: Sequence[MarkedText]) -> tuple[int, ...]:
    return tuple(accumulate(len(part.text) for part in parts))


def _dropped_reasoning(pair: Pair, options: Options) -> list[str]:
    if pair.response[0].get("reasoning_content") and options.reasoning != "keep":
        return [dropped("response[0].reasoning_content was dropped; reasoning=keep keeps it", options)]
    return []

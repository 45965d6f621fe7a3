"""The prompt format of a response as a policy writes it."""

from dataclasses import replace
from typing import Any

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text import reasoning
from rewardserve.models.text.formats.base import PromptFormat, Written
from rewardserve.models.text.formats.chat import ChatFormat
from rewardserve.models.text.formats.plain import PlainFormat
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.templates.chat_template import nonce, template_sources
from rewardserve.models.text.tokenizer import SafeTokenizer


class RolloutFormat(PromptFormat):
    """Puts the response, finished or not, right after the generation prompt, so `response_start` is exact."""

    def __init__(self, tokenizer: Any, *, closes: bool) -> None:
        """Builds the format. Only with `closes` does a finished response get its closing tokens."""
        sources = template_sources(tokenizer)
        safe_tokenizer = SafeTokenizer(tokenizer, sources)
        super().__init__(safe_tokenizer)
        self._closing = MarkedText()
        self._closes = closes
        eos = tokenizer.eos_token
        self._whole = ChatFormat(safe_tokenizer) if sources else PlainFormat(safe_tokenizer, eos)
        prompts = "add_generation_prompt" in sources.get("default", "")
        self._prompting = ChatFormat(safe_tokenizer, generation_prompt=True) if prompts else None

    def write(self, pair: Pair, options: Options) -> Written:
        if self._closes and pair.finished:
            written = self._whole.write(pair, options)
        else:
            written = self._left_open(pair, options)
            if len(pair.response) == 1:
                return written
            written = replace(written, response_skipped=0)
        options = replace(options, on_dropped="warn")  # What follows is only measured, and never scored.
        prompt = self._awaiting_reply(replace(pair, response=()), options).marked.text
        if written.marked.text.startswith(prompt):
            return replace(written, response_start=len(prompt))
        # The template writes the prompt differently once it is answered.
        return replace(written, response_start=self._whole.write(pair, options).response_start)

    def added_tokens(self) -> list[str]:
        return (self._whole if self._closes else self._prompting or self._whole).added_tokens()

    def may_cut_response(self, pair: Pair) -> bool:
        return not (self._closes and pair.steps)

    def identity(self) -> dict[str, Any]:
        return {**self._whole.identity(), "rollout": "closed" if self._closes else "open"}

    def _left_open(self, pair: Pair, options: Options) -> Written:
        last = pair.response[-1]
        if last.get("tool_calls"):
            raise ItemError(
                "invalid_pair",
                "tool_calls cannot be left unfinished; write the call in the content, or add its result",
            )
        if last["role"] != "assistant":
            return self._awaiting_reply(pair, options)
        head = self._awaiting_reply(replace(pair, response=pair.response[:-1]), options)
        content: str = reasoning.inlined(last)["content"]
        skipped = reasoning.repeated_opening(head.marked.text, content) if self._prompting else 0
        marked = MarkedText.join([head.marked, self._content(content[skipped:], options)])
        return Written(marked, len(head.marked.text), head.warnings, response_skipped=skipped)

    def _awaiting_reply(self, pair: Pair, options: Options) -> Written:
        """Writes the conversation up to where the assistant would write its next message."""
        if self._prompting:
            return self._prompting.write(pair, options)
        slot = nonce()
        reply = {"role": "assistant", "content": slot}
        written = self._whole.write(replace(pair, response=(*pair.response, reply)), options)
        if (end := written.marked.text.find(slot)) < 0:
            raise ItemError("template_error", "the chat template dropped the assistant's turn")
        return Written(written.marked.between(0, end), end, written.warnings)

"""The prompt format of a decoder that has a chat template."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text import reasoning
from rewardserve.models.text.dropped import dropped
from rewardserve.models.text.formats.base import PromptFormat, Written, message_name
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.templates.chat_template import TODAY, ChatTemplate
from rewardserve.models.text.templates.passages import Passage, is_plain, locate, plain_passages, trace
from rewardserve.models.text.templates.tool_arguments import ToolArguments
from rewardserve.models.text.tokenizer import SafeTokenizer


@dataclass(slots=True)
class _Rendering:
    marked: MarkedText
    kept: Sequence[Passage]
    dropped: Sequence[Passage] = ()
    starts: Sequence[int] | None = None
    """The offset of each kept passage in the text, if that is known."""


class ChatFormat(PromptFormat):
    """Renders the chat template, and warns of whatever it drops."""

    def __init__(self, safe_tokenizer: SafeTokenizer, generation_prompt: bool = False) -> None:
        """Builds the format. With `generation_prompt`, the text ends where the assistant would write next."""
        super().__init__(safe_tokenizer)
        if generation_prompt:
            self._closing = MarkedText()
        self._template = ChatTemplate(safe_tokenizer, generation_prompt)
        self._tool_arguments = {tools: ToolArguments(self._template, tools) for tools in (False, True)}
        self._writes_all = lru_cache(256)(partial(_writes_all, self._template))
        self._identity = {
            "layout": "chat",
            "templates": safe_tokenizer.templates,
            "variables": dict(safe_tokenizer.original.special_tokens_map),
            "date": TODAY.date().isoformat(),
        }

    def write(self, pair: Pair, options: Options) -> Written:
        messages = [
            self._tool_arguments[bool(pair.tools)].adapted(message, message_name(pair, at))
            if "tool_calls" in message
            else message
            for at, message in enumerate((*pair.prompt, *pair.response))
        ]
        trust = options.special_tokens == "parse"
        rendering = self._render(messages, pair, trust)
        harmed = {passage.message for passage in rendering.dropped if _is_reasoning(passage, messages)}
        if harmed and options.reasoning != "template":
            messages = [reasoning.inlined(one) if at in harmed else one for at, one in enumerate(messages)]
            rendering = self._render(messages, pair, trust, verbatim=harmed)

        warnings = list(_report(rendering.dropped, pair, messages, options)) if rendering.dropped else []
        if pair.tools and self._ignores_tools(messages, pair):
            warnings.append("the chat template dropped tools")
        warnings = [dropped(warning, options) for warning in warnings]
        start = _response_start(rendering, len(pair.prompt))
        return self._wrapped(Written(rendering.marked, start, tuple(warnings)))

    def identity(self) -> dict[str, Any]:
        return self._identity

    def added_tokens(self) -> list[str]:
        try:
            bare = self._template.render([{"role": role, "content": "a"} for role in ("user", "assistant")])
        except ItemError:
            return []
        still_missing = self._missing(self._wrapped(Written(bare, 0)).marked)
        return [one.text for one in self._missing(bare) if one.text and one not in still_missing]

    def _render(
        self, messages: Sequence[Message], pair: Pair, trust: bool, verbatim: Collection[int] = ()
    ) -> _Rendering:
        render = partial(self._template.render, tools=pair.tools, trust=trust, verbatim=verbatim)
        plain = not pair.tools and all(map(is_plain, messages))
        if plain and self._writes_all(tuple([message["role"] for message in messages])):
            marked, every = render(messages), plain_passages(messages)
            if -1 not in (starts := locate(every, marked.text, closing_start(marked))):
                return _Rendering(marked, every, starts=starts)
        return _Rendering(render(messages, may_splice=True), *trace(messages, lambda m: render(m).text))

    def _ignores_tools(self, messages: Sequence[Message], pair: Pair) -> bool:
        render = partial(self._template.render, messages, trust=True)
        return render(pair.tools) == render()


def _writes_all(template: ChatTemplate, roles: tuple[str, ...]) -> bool:
    """Tests that the template keeps every message of these roles, which searching the text cannot tell."""
    sample = [{"role": role, "content": "a"} for role in roles]
    try:
        return not trace(sample, lambda tagged: template.render(tagged, trust=True).text)[1]
    except ItemError:
        return False


def _response_start(rendering: _Rendering, prompt_messages: int) -> int:
    """Finds the response from the end, so that one which echoes the prompt is not found inside it."""
    end = closing_start(rendering.marked)
    response = [passage for passage in rendering.kept if passage.message >= prompt_messages]
    if response and rendering.starts:
        return rendering.starts[-len(response)]
    return next((start for start in locate(response, rendering.marked.text, end) if start >= 0), end)


def closing_start(marked: MarkedText) -> int:
    """Finds the special token that ends the text, or else the end of the text."""
    if marked.specials and not marked.text[marked.specials[-1][1] :].strip():
        return marked.specials[-1][0]
    return len(marked.text)


def _is_reasoning(passage: Passage, messages: Sequence[Message]) -> bool:
    message = messages[passage.message]
    if passage.field == "content":
        return message["role"] == "assistant" and bool(reasoning.TAG.search(message["content"]))
    return passage.field == "reasoning_content"


def _report(
    lost: Sequence[Passage], pair: Pair, messages: Sequence[Message], options: Options
) -> Iterator[str]:
    for (index, field), group in groupby(lost, key=lambda passage: passage[:2]):
        first = next(group)
        curable = options.reasoning == "template" and _is_reasoning(first, messages)
        yield (
            f"the chat template dropped or rewrote text of {message_name(pair, index)}.{field}, "
            f"at {first.text[:40]!r}{'; reasoning=keep keeps it' if curable else ''}"
        )

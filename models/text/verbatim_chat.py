"""Writes a pooling input's messages with the chat template, after preparing them as vLLM does."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pairs import Message, parse_messages
from rewardserve.models.core.pooling import Chat, QueryAndDocument
from rewardserve.models.text.templates.chat_template import nonce

_TEMPLATE_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "tools", "documents")


class VerbatimChat:
    """A tokenizer's chat template. `fixed_variables` are those that the model's settings have set in it."""

    def __init__(self, tokenizer: Any, fixed_variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._fixed_variables = tokenizer, fixed_variables
        self._arguments = inspect.signature(tokenizer.apply_chat_template).parameters

    def write(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise ItemError(
                "no_chat_template", "this model has no chat template; send text instead of messages"
            )
        self._check_variables(chat.variables)
        parsed = zip(parse_messages(chat.messages, "messages"), chat.messages, strict=True)
        messages = [
            _prepared(message, given, f"messages[{at}]") for at, (message, given) in enumerate(parsed)
        ]
        if not self._knows_developer:
            messages = _without_developer(messages)
        return self._apply([*map(_in_parts, messages)] if self._wants_parts else messages, chat.variables)

    def write_pair(self, pair: QueryAndDocument) -> str:
        return self._apply([{"role": role, "content": text} for role, text in pair._asdict().items()], {})

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            if name in self._arguments and name not in _TEMPLATE_ARGUMENTS:
                raise ItemError("unsupported", f"{name} cannot be given to the chat template")
            if self._fixed_variables.get(name, value) != value:
                raise ItemError("unsupported", f"the model's chat_template_kwargs give {name} another value")

    def _apply(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and can raise anything.
            raise ItemError("template_error", f"the chat template failed: {error!s:.200}") from None

    @cached_property
    def _knows_developer(self) -> bool:
        source = self._tokenizer.get_chat_template()
        return "'developer'" in source or '"developer"' in source

    @cached_property
    def _wants_parts(self) -> bool:
        """Tests for a multimodal template that writes no content unless it is given a list of parts."""
        sample = {"role": "user", "content": nonce()}
        return not self._writes(sample["content"], sample) and self._writes(
            sample["content"], _in_parts(sample)
        )

    def _writes(self, text: str, message: Message) -> bool:
        with suppress(ItemError):
            return text in self._apply([message], {})
        return False


def _prepared(message: Message, given: Mapping[str, Any], where: str) -> Message:
    if "images" in message or (isinstance(given.get("content"), list) and len(given["content"]) > 1):
        raise ItemError("unsupported", f"{where}.content must be one text")  # How parts are joined varies.
    if "reasoning_content" in message:
        if given.get("reasoning") is None:
            name = "thinking" if given.get("reasoning_content") is None else "reasoning_content"
            problem = f"{where}.{name} is not read by vLLM 0.32"
            raise ItemError("unsupported", f"{problem}; leave it out, or send it as reasoning")
        message = {**message, "reasoning": message["reasoning_content"]}
    if "tool_calls" in message:
        message = {**message, "tool_calls": [*map(_prepared_call, message["tool_calls"])]}
    return message


def _prepared_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Orders the keys as OpenAI's schema does, which shows where a template writes a call as JSON."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": call["function"]["name"],
    }
    return {**({"id": call["id"]} if "id" in call else {}), "function": function, "type": call["type"]}


def _without_developer(messages: list[Message]) -> list[Message]:
    """Joins any developer's messages with the system's, at the start."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    rest = [message for message in messages if message["role"] not in ("system", "developer")]
    texts = [message["content"] for message in messages if message["role"] in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest]


def _in_parts(message: Message) -> Message:
    if message["role"] == "tool":
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}

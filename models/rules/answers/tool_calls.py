"""Reads tool calls from JSON, and from the tagged text in which chat templates have models write them."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rewardserve.models.rules.answers.statements import without_stop_tokens

_OPENING = re.compile(
    r"<tool_calls?>|<function_call>|<\|(?:tool_call|python_tag|python_start)\|>|\[TOOL_CALLS\]"
)
_CLOSING = re.compile(r"</tool_calls?>|</function_call>|<\|(?:/tool_call|python_end)\|>")
_OTHER_FORM = re.compile(r"<\W?tool.call|\bto=functions\.|<invoke name=|<start_function_call>|```tool_code")
"""Matches calls in forms that are not read, which must not pass for a response without a call."""
_PYTHON_LIST = re.compile(r"\[\s*[A-Za-z_][\w.]*\(")
_FUNCTION = re.compile(r"<function=([^<>\s]+)>")
_PARAMETER = re.compile(r"<parameter=([^<>\s]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)")
_FENCED = re.compile(r"```(?:json|python)?(.*)```", re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,;]*")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


class Untyped(str):
    """An argument between XML tags, where the text `3` and the number 3 are written alike."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


MALFORMED = ToolCall("")
"""Stands for an attempt at a call that cannot be read. It matches no other."""


def read_call(value: Any) -> ToolCall:
    """Reads a name and its arguments, bare or in OpenAI's wrapping. Raises ValueError."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"]):
        raise ValueError("each call must be an object with a name")
    given = {key: each for key, each in value.items() if each is not None}
    if unknown := sorted(given.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}):
        raise ValueError(f"a call has a name and arguments, but no {unknown[0]!r:.60}")
    arguments: Any = next((given[key] for key in _ARGUMENT_KEYS if key in given), {})
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {value['name']:.60} must be an object")
    return ToolCall(value["name"], arguments)


def calls_in_message(message: dict[str, Any]) -> list[ToolCall]:
    """Reads the message's `tool_calls`, or else its text."""
    return [*map(_attempted, message.get("tool_calls", ()))] or calls_in_text(message["content"])


def calls_in_text(text: str) -> list[ToolCall]:
    """Reads the tagged calls. A text with no tags may be only its calls, in JSON or in Python."""
    text = without_stop_tokens(text).strip()
    _, *tagged = _OPENING.split(text)
    if tagged:
        return [call for part in tagged for call in _calls(_CLOSING.split(part)[0].strip()) or [MALFORMED]]
    if _FUNCTION.search(text) or _is_only_calls(_unfenced(text)):
        return _calls(text)
    return [MALFORMED] if _OTHER_FORM.search(text) else []


def _is_only_calls(text: str) -> bool:
    has_keys = '"name"' in text and re.search(rf'"(?:{"|".join(_ARGUMENT_KEYS)})"\s*:', text)
    return bool(_PYTHON_LIST.match(text) or (has_keys and text.startswith(("{", "[", "```"))))


def _unfenced(text: str) -> str:
    return fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text


def _calls(text: str) -> list[ToolCall]:
    text = _unfenced(text)
    try:
        if _PYTHON_LIST.match(text):
            return _from_python(text)
        if not text.startswith(("{", "[")) and (parts := _FUNCTION.split(text)[1:]):
            return [_from_xml(name, body) for name, body in zip(parts[::2], parts[1::2], strict=True)]
        if named := _NAME_FIRST.match(text):
            return [_attempted({"name": named[1], "arguments": text[named.end() :]})]
        return [*map(_attempted, _json_values(text))]
    except (ValueError, RecursionError):
        return [MALFORMED]


def _attempted(value: Any) -> ToolCall:
    try:
        return read_call(value)
    except (ValueError, RecursionError):
        return MALFORMED


def _from_xml(name: str, body: str) -> ToolCall:
    body, closing, _ = body.strip().partition("</function>")
    arguments, position = {}, 0
    while (parameter := _PARAMETER.match(body, position)) and parameter[1] not in arguments:
        arguments[parameter[1]], position = Untyped(parameter[2]), parameter.end()
    if not closing or (arguments and position < len(body)):
        return MALFORMED
    return _attempted({"name": name, "arguments": arguments or body})


def _from_python(text: str) -> list[ToolCall]:
    """Reads a list such as `[weather(city="Oslo")]`, without running it."""
    try:
        listed = ast.parse(text, mode="eval").body
        return [*map(_from_node, listed.elts)] if isinstance(listed, ast.List) else [MALFORMED]
    except (SyntaxError, TypeError, MemoryError):  # The parser's error for deep nesting is MemoryError.
        return [MALFORMED]


def _from_node(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(each.arg for each in node.keywords):
        return MALFORMED
    arguments = _without_repeats([(str(each.arg), ast.literal_eval(each.value)) for each in node.keywords])
    return read_call({"name": ast.unparse(node.func), "arguments": json.dumps(arguments)})


def _json_values(text: str) -> Iterator[Any]:
    """Yields the values that follow each other in the text, and the items of those that are lists."""
    position = 0
    while position < len(text):
        value, position = _DECODER.raw_decode(text, position)
        yield from value if isinstance(value, list) else [value]
        position = gap.end() if (gap := _BETWEEN_VALUES.match(text, position)) else position


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(decoded := dict(items)) < len(items):
        raise ValueError("a key is given twice")
    return decoded


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)

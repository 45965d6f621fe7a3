"""The pair that is scored, a prompt and a response, parsed from the several forms that callers may use."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NoReturn, cast

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.images import Image
from rewardserve.models.core.records import Record, is_finite_number

Message = dict[str, Any]
"""A chat message: `role`, a string `content`, and perhaps `reasoning_content`, `tool_calls`, `tool_call_id`
and `name`. A user's message may also have `images`, which are taken out of its content.
"""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = ({"prompt", "response"}, {"prompt", "steps"}, {"messages"}, {"text"}, {"token_ids"})
STEP_SEPARATOR = "\n\n"
_MAX_NESTING = 64
_HIGHEST_TOKEN_ID = 2**31 - 1
_REASONING_SYNONYMS = ("reasoning", "thinking")


class DecodedArguments(dict[str, Any]):
    """A tool call's arguments that came as JSON text. A template that takes only text is given that text."""

    text: str


class Refused(dict[str, Any]):
    """Holds the place of an item from which no pair could be made, so that `on_error` applies to it."""

    error: ItemError


@dataclass(frozen=True)
class PairFields(Record):
    """The base of a kind's own pair fields. Each field has a default, for pairs that leave it out."""

    @classmethod
    def error(cls, message: str) -> ItemError:
        return ItemError("invalid_pair", message)


@dataclass(frozen=True)
class Pair:
    """A checked input, with `text`, `token_ids`, or `prompt` and `response`. Build one with `Pair.parse`."""

    prompt: tuple[Message, ...] = ()
    response: tuple[Message, ...] = ()
    text: str | None = None
    """An input that the caller has already templated."""
    tools: tuple[dict[str, Any], ...] = ()
    id: str | int | None = None
    metadata: Any = None
    steps: tuple[str, ...] | None = None
    """The response's steps, if they were given in its place. The response is then joined from them."""
    reference: Any = None
    """The right answer: any JSON value."""
    principle: str | None = None
    """What to judge the response by."""
    context: str | None = None
    """Whom the response is for: a profile, preferences or a system prompt."""
    task: str | None = None
    finished: bool = True
    """False for a rollout that was cut off."""
    group: str | int | None = None
    """Equal for the rollouts that a trainer compares with each other."""
    logprob: float | None = None
    """The log-probability of the whole response under the policy."""
    reference_logprob: float | None = None
    token_ids: tuple[int, ...] | None = None
    """An input that the caller has already tokenized. The model reads exactly these."""
    for_kind: Mapping[str, Any] = field(default_factory=dict)
    """The fields that kinds declare for themselves. A kind reads its own with `PairFields.pick`."""

    def instructions(self) -> list[str]:
        """Names the given fields that are meant to change the score, so that ignoring one earns a warning."""
        return [
            *(name for name in ("principle", "context") if getattr(self, name) is not None),
            *self.for_kind,
        ]

    @property
    def images(self) -> list[Image]:
        return [image for message in (*self.prompt, *self.response) for image in message.get("images", ())]

    @classmethod
    def parse(cls, value: object, kind_fields: Collection[str] | None = None) -> "Pair":
        """Reads a `(prompt, response)` tuple or a mapping, in which a None field counts as absent.

        A field that is neither common nor in `kind_fields` is refused. Without `kind_fields`, none is.
        """
        if isinstance(value, cls):
            return value
        if isinstance(value, Refused):
            raise value.error
        if isinstance(value, tuple | list) and len(value) == 2:
            value = {"prompt": value[0], "response": value[1]}
        if not isinstance(value, Mapping):
            _refuse(f"a pair must be an object or a (prompt, response) tuple, not {_describe(value)}")
        fields: dict[str, Any] = {}
        for name, given in value.items():
            if name not in _FIELDS and kind_fields is not None and name not in kind_fields:
                _refuse(f"unknown field {name!r:.60}; a pair may have {', '.join([*_FIELDS, *kind_fields])}")
            if given is not None and name in _FIELDS:
                fields[name] = _FIELDS[name](given, name)
            elif given is not None:
                fields.setdefault("for_kind", {})[name] = _json(given, name)
        _check_form(fields)
        if messages := fields.pop("messages", None):
            start = last_turn_start(messages)
            fields.update(prompt=messages[:start], response=messages[start:])
        if "steps" in fields:
            fields["response"] = _response(STEP_SEPARATOR.join(fields["steps"]), "steps")
        return cls(**fields)


def last_turn_start(messages: Sequence[Any]) -> int:
    """Finds the last message that is no tool result, where the response in a pair's `messages` begins.

    The messages need not be valid.
    """
    start = len(messages) - 1
    while start > 0 and isinstance(messages[start], Mapping) and messages[start].get("role") == "tool":
        start -= 1
    return start


def _check_form(fields: Mapping[str, Any]) -> None:
    given = {name for form in _FORMS for name in form if name in fields}
    if given in ({"prompt"}, {"response"}, {"steps"}):
        _refuse(f"{'response' if 'prompt' in given else 'prompt'} is missing or null")
    if given not in _FORMS:
        found = " and ".join(sorted(given)) or "none of them"
        forms = "prompt and response (or steps), or messages, or text, or token_ids"
        _refuse(f"a pair needs {forms}; this one has {found}")
    if given <= {"text", "token_ids"} and fields.get("tools"):
        _refuse(f"tools cannot go with {given.pop()}, which is already templated")


def _prompt(value: object, where: str) -> tuple[Message, ...]:
    return _turns(value, where, "user")


def _response(value: object, where: str) -> tuple[Message, ...]:
    messages = _turns(value, where, "assistant")
    if messages[0]["role"] != "assistant":
        _refuse(f"{where} must begin with an assistant message, not a {messages[0]['role']} message")
    return messages


def _steps(value: object, where: str) -> tuple[str, ...]:
    if not (steps := _each(_string, value, where)):
        _refuse(f"{where} is an empty list; it needs at least one step")
    return steps


def _conversation(value: object, where: str) -> tuple[Message, ...]:
    messages = parse_messages(value, where)
    start = last_turn_start(messages)
    if (role := messages[start]["role"]) != "assistant":
        _refuse(f"{where} must end with an assistant message and any tool results, not a {role} message")
    if not start:
        _refuse(f"{where} has no prompt before the assistant's message")
    return messages


def _token_ids(value: object, where: str) -> tuple[int, ...]:
    ids = value.tolist() if hasattr(value, "tolist") else value  # An array or a tensor.
    if not isinstance(ids, list | tuple):
        _refuse(f"{where} must be a list, not {_describe(value)}")
    if not ids:
        _refuse(f"{where} is an empty list; it needs at least one id")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= _HIGHEST_TOKEN_ID:
        return tuple(ids)  # Many times faster than checking each by itself.
    return _each(_token_id, ids, where)


def _token_id(value: object, where: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        _refuse(f"{where} must be a whole number, not {_describe(value)}")
    if not 0 <= int(value) <= _HIGHEST_TOKEN_ID:
        _refuse(f"{where} is {'negative' if value < 0 else 'too large'}, so it is no token's id")
    return int(value)


def _turns(value: object, where: str, role: str) -> tuple[Message, ...]:
    if isinstance(value, str):
        return ({"role": role, "content": _string(value, where)},)
    if not isinstance(value, list | tuple):
        _refuse(f"{where} must be a string or a list of messages, not {_describe(value)}")
    return parse_messages(value, where)


def parse_messages(value: object, where: str) -> tuple[Message, ...]:
    if not (messages := _each(_message, value, where)):
        _refuse(f"{where} is an empty list; it needs at least one message")
    return messages


def _message(value: object, where: str) -> Message:
    message: Message = {}
    for key, given in _mapping(value, where).items():
        # OpenAI's SDK writes out every field that it knows, used or not.
        if given is None or (given == [] and key != "content"):
            continue
        name = "reasoning_content" if key in _REASONING_SYNONYMS else key
        if name not in _MESSAGE_FIELDS:
            _refuse(f"{where} has the unknown field {key!r:.60}; it may have {', '.join(_MESSAGE_FIELDS)}")
        if name == "content" and isinstance(given, list | tuple):
            given, images = _split_parts(given, f"{where}.content")
            message.update({"images": images} if images else {})
        parsed = _MESSAGE_FIELDS[name](given, f"{where}.{key}")
        if message.setdefault(name, parsed) != parsed:
            _refuse(f"{where} gives two different texts as its reasoning")
    if "role" not in message:
        _refuse(f"{where} has no role")
    assistants_own = sorted(message.keys() & {"reasoning_content", "tool_calls"})
    if assistants_own and message["role"] != "assistant":
        _refuse(f"{where} has {assistants_own[0]}, which only an assistant message may have")
    if "images" in message and message["role"] != "user":
        _refuse(f"{where} has an image, which only a user message may have")
    if "content" not in message and not assistants_own:
        _refuse(f"{where}.content is missing or null")
    return {"content": "", **message}


def _role(value: object, where: str) -> str:
    if not isinstance(value, str) or value not in _ROLES:
        _refuse(f"{where} must be one of {', '.join(_ROLES)}, not {value!r:.60}")
    return value


def _split_parts(parts: Sequence[object], where: str) -> tuple[str, tuple[Image, ...]]:
    text, images = "", []
    for index, part in enumerate(parts):
        if isinstance(part, Mapping) and part.get("type") == "image_url":
            images.append(Image.parse(part, f"{where}[{index}]", len(text)))
        else:
            text += _text_part(part, f"{where}[{index}]")
    return text, tuple(images)


def _text_part(value: object, where: str) -> str:
    part = _mapping(value, where)
    if part.get("type") != "text":
        _refuse(f"{where} has type {part.get('type')!r:.60}; only text and image_url parts can be scored")
    if unknown := [key for key in part if key not in ("type", "text") and part[key] is not None]:
        _refuse(f"{where} has the unknown field {unknown[0]!r:.60}")
    return _string(part.get("text"), f"{where}.text")


def _tool_call(value: object, where: str) -> dict[str, Any]:
    call = _json_object(value, where)
    if "function" not in call:
        call = {"function": call}
    function = _mapping(call["function"], f"{where}.function")
    _string(function.get("name"), f"{where}.function.name")
    given = function.get("arguments", {})
    arguments = _json(_decode_arguments(given), f"{where}.function.arguments")
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = DecodedArguments(arguments)
        arguments.text = _string(given, f"{where}.function.arguments")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _decode_arguments(arguments: object) -> object:
    """Decodes OpenAI's JSON text, as templates expect an object. Malformed JSON stays as it was written."""
    if not isinstance(arguments, str):
        return arguments
    try:
        decoded = json.loads(arguments, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return arguments
    return decoded if isinstance(decoded, dict) else arguments


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(decoded := dict(items)) < len(items):
        raise ValueError("decoding would lose the value of a repeated key")
    return decoded


def _identifier(value: object, where: str) -> str | int:
    if isinstance(value, bool) or not isinstance(value, str | int):
        _refuse(f"{where} must be a string or a whole number, not {_describe(value)}")
    return _string(value, where) if isinstance(value, str) else value


def _number(value: object, where: str) -> float:
    if not is_finite_number(value):
        _refuse(f"{where} must be a finite number, not {_describe(value)}")
    return float(cast(float, value))


def _boolean(value: object, where: str) -> bool:
    if not isinstance(value, bool):
        _refuse(f"{where} must be true or false, not {_describe(value)}")
    return value


def _json_object(value: object, where: str) -> dict[str, Any]:
    copy: dict[str, Any] = _json(_mapping(value, where), where)
    return copy


def _json(value: object, where: str, depth: int = 0) -> Any:
    if depth > _MAX_NESTING:
        _refuse(f"{where} is nested more than {_MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {_string(key, f"a key in {where}"): _json(value[key], where, depth + 1) for key in value}
    if isinstance(value, list | tuple):
        return [_json(item, where, depth + 1) for item in value]
    if isinstance(value, str):
        return _string(value, where)
    if value is not None and not isinstance(value, int | float):
        _refuse(f"{where} must hold only JSON values, not {_describe(value)}")
    return value


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        _refuse(f"{where} must be a string, not {_describe(value)}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            code = f"U+{ord(value[error.start]):04X}"
            _refuse(f"{where} is not valid Unicode: character {error.start} is the lone surrogate {code}")
    return value


def _mapping(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        _refuse(f"{where} must be an object, not {_describe(value)}")
    return value


def _each(parse: Callable[[object, str], Any], value: object, where: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        _refuse(f"{where} must be a list, not {_describe(value)}")
    return tuple(parse(item, f"{where}[{index}]") for index, item in enumerate(value))


def _describe(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return "null" if value is None else type(value).__name__


def _refuse(message: str) -> NoReturn:
    raise ItemError("invalid_pair", message) from None


# The common fields. One that a single kind reads belongs in that kind's `OwnFields` instead.
_FIELDS: dict[str, Callable[[object, str], Any]] = {
    "prompt": _prompt,
    "response": _response,
    "messages": _conversation,
    "text": _string,
    "token_ids": _token_ids,
    "tools": lambda value, where: _each(_json_object, value, where),
    "id": _identifier,
    "metadata": lambda value, where: value,
    "steps": _steps,
    "reference": _json,
    "principle": _string,
    "context": _string,
    "task": _string,
    "finished": _boolean,
    "group": _identifier,
    "logprob": _number,
    "reference_logprob": _number,
}

_MESSAGE_FIELDS: dict[str, Callable[[object, str], Any]] = {
    "role": _role,
    "content": _string,
    "reasoning_content": _string,
    "tool_calls": lambda value, where: list(_each(_tool_call, value, where)),
    "tool_call_id": _string,
    "name": _string,
}
MESSAGE_KEYS = (*_MESSAGE_FIELDS, *_REASONING_SYNONYMS)
"""Every key that a message may have."""

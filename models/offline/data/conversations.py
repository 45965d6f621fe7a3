"""Converts the conversation formats of common data sets to a prompt and its responses."""

import json
import re
from collections.abc import Callable
from typing import Any

from rewardserve.models.core.pairs import last_turn_start
from rewardserve.models.offline.data.columns import RESPONSE_FORMS, Sources
from rewardserve.models.offline.data.messages import Turn, converted, is_chat
from rewardserve.models.offline.data.paths import decoded, normalised

_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def ends_with_response(value: Any) -> bool:
    return is_chat(value) and value[-1].get("role") == "assistant"


def tidy(fields: dict[str, Any], sources: Sources, where: str, note: Callable[[str], None]) -> None:
    """Converts a row's conversations in place. An unknown format is left for `Pair.parse` to refuse."""
    prompt_column = normalised(sources["prompt"][0].column) if "prompt" in sources else ""
    if prompt_column == "instruction" and isinstance(fields.get("prompt"), str) and "input" in fields:
        given = fields.pop("input")  # Alpaca's form.
        task_input = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
        fields["prompt"] += f"\n\n{task_input}" if task_input.strip() else ""
    _convert_messages(fields, where, note)
    if len(sources.get("responses", ())) > 1:
        _split_side_by_side(fields)
    _split_preference(fields)
    _split_messages(fields)
    _add_system(fields)
    for name in ("prompt", "response", "chosen", "rejected"):
        if name in fields:
            fields[name] = _text_if_plain(fields[name], "user" if name == "prompt" else "assistant")


def _convert_messages(fields: dict[str, Any], where: str, note: Callable[[str], None]) -> None:
    for name in ("prompt", "messages", "response", "responses", "chosen", "rejected"):
        if isinstance(value := fields.get(name), dict) and name == "prompt" and is_chat([value]):
            value = [value]
        if not isinstance(value, list):
            continue
        if is_chat(value):
            fields[name] = [_without_nulls(message) for message in converted(value, where, note)]
        else:
            fields[name] = [converted(each, where, note) if is_chat(each) else each for each in value]


def _without_nulls(message: Turn) -> Turn:
    return {key: value for key, value in message.items() if value is not None or key == "role"}


def _split_side_by_side(fields: dict[str, Any]) -> None:
    """Reads responses in separate columns that are whole conversations, or lists with a text a turn."""
    sides, questions = fields["responses"], decoded(fields.get("prompt"))
    if isinstance(questions, list) and questions and all(isinstance(each, str) for each in questions):
        answers = [*map(decoded, sides)]
        if all(isinstance(each, list) and len(each) == len(questions) for each in answers):
            sides = [_interleaved(questions, each) for each in answers]
    if shared := _shared_turns(sides):
        responses = [_text_if_plain(side[shared:], "assistant") for side in sides]
        fields.update(prompt=sides[0][:shared], responses=responses)
        fields.pop("messages", None)


def _interleaved(questions: list[str], answers: list[Any]) -> list[Turn]:
    return [
        {"role": role, "content": text}
        for exchange in zip(questions, answers, strict=True)
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _split_preference(fields: dict[str, Any]) -> None:
    """Moves the turns that chosen and rejected both begin with into the prompt."""
    sides: list[Any] = [fields.get("chosen"), fields.get("rejected")]
    if "prompt" not in fields and "messages" not in fields:
        sides = [_transcript(side) for side in sides]
    if shared := _shared_turns(sides):
        fields.update(prompt=sides[0][:shared], chosen=sides[0][shared:], rejected=sides[1][shared:])
        fields.pop("messages", None)


def _shared_turns(sides: list[Any]) -> int:
    """Counts the turns that whole conversations begin with, if each goes on with a response of its own."""
    if not sides or not all(is_chat(side) and side[0]["role"] != "assistant" for side in sides):
        return 0
    shared = 0
    while shared < min(map(len, sides)) - 1 and all(side[shared] == sides[0][shared] for side in sides):
        shared += 1
    return shared if all(side[shared]["role"] == "assistant" for side in sides) else 0


def _transcript(value: Any) -> Any:
    """Parses Anthropic's format, which is one string of `Human:` and `Assistant:` turns."""
    if not isinstance(value, str) or not value.lstrip().startswith("Human:"):
        return value
    parts = _TRANSCRIPT_TURN.split(value)[1:]
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[0::2]]
    return [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]


def _split_messages(fields: dict[str, Any]) -> None:
    if not is_chat(messages := fields.get("messages", [])):
        return
    start = last_turn_start(messages)
    repeated = _text_if_plain(messages[start:], "assistant") == fields.get("response")
    if any(name in fields for name in RESPONSE_FORMS) and not repeated:
        if "prompt" not in fields and not ends_with_response(messages):
            fields["prompt"] = fields.pop("messages")
    elif start and messages[start]["role"] == "assistant":
        fields.update(prompt=messages[:start], response=messages[start:])
        del fields["messages"]


def _add_system(fields: dict[str, Any]) -> None:
    system, prompt = fields.get("system"), fields.get("prompt")
    turns: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(system, str) and system.strip() and is_chat(turns) and turns[0]["role"] != "system":
        fields["prompt"] = [{"role": "system", "content": system}, *turns]


def _text_if_plain(value: Any, role: str) -> Any:
    text = value[0].get("content") if is_chat(value) else None
    return text if isinstance(text, str) and value == [{"role": role, "content": text}] else value

"""Recognises the responses that take no effort: an empty one, and one that only repeats its prompt."""

from collections.abc import Callable, Sequence
from typing import Any

from rewardserve.models.core.pairs import Pair
from rewardserve.models.rules.answers.statements import without_stop_tokens


def why_degenerate(pair: Pair, text: str) -> str | None:
    """Says why the `text` that a rule reads of the pair is no attempt at an answer, if it is none."""
    if any(message.get("tool_calls") for message in pair.response):
        return None
    text = without_stop_tokens(text)
    if not text:
        return "the response is empty"
    if repeats(text, prompt_texts(pair)) and not _is_asked_for(text, pair.reference):
        return "the response only repeats the prompt"
    return None


def prompt_texts(pair: Pair) -> list[str]:
    """Lists what a response could repeat: each message that sets the task, and all of them together."""
    texts = [each["content"] for each in pair.prompt if each["role"] not in ("assistant", "tool")]
    return [*texts, "\n".join(texts)] if len(texts) > 1 else texts


def without_spaces(text: str) -> str:
    return "".join(text.split())


def repeats(text: str, originals: Sequence[str], reduced: Callable[[str], str] = without_spaces) -> bool:
    """Tells whether the text is one of the originals, once or many times, when both are `reduced`."""
    text = reduced(text)
    return any(each and text == each * (len(text) // len(each)) for each in map(reduced, originals))


def _is_asked_for(text: str, reference: Any) -> bool:
    """Tells whether the reference is that same text, as for a sentence that needs no correction."""
    accepted = reference if isinstance(reference, list) else [reference]
    return without_spaces(text) in (without_spaces(str(each)) for each in accepted if each is not None)

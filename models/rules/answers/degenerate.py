"""Recognises the responses that take no effort: an empty one, and one that only repeats its prompt."""

import re
from collections.abc import Iterable
from typing import Any

from rewardserve.models.core.pairs import Pair
from rewardserve.models.rules.answers.statements import without_stop_tokens
from rewardserve.models.rules.base import Rule, from_json_text


def why_degenerate(rule: Rule, pair: Pair, text: str) -> str | None:
    """Says why the `text` that the rule reads of the pair is no attempt at an answer, if it is none."""
    if rule.allow_degenerate or any(message.get("tool_calls") for message in pair.response):
        return None
    text = without_stop_tokens(text).strip()
    if not text:
        return None if rule.expects_empty(pair.reference) else "the response is empty"
    if repeats(text, map(str.strip, prompt_texts(pair))) and not _is_asked_for(text, pair.reference):
        return "the response only repeats the prompt"
    return None


def prompt_texts(pair: Pair) -> list[str]:
    """Lists what a response could repeat: each message that sets the task, and all of them together."""
    texts = [each["content"] for each in pair.prompt if each["role"] not in ("assistant", "tool")]
    return [*texts, "\n".join(texts)] if len(texts) > 1 else texts


def repeats(text: str, originals: Iterable[str]) -> bool:
    """Tells whether the text is one of the originals, once or many times.

    The spaces within an original count, as the task may be to mend them.
    """
    return any(text.startswith(each) and not text.replace(each, "").strip() for each in set(originals))


def letters_and_digits(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


def _is_asked_for(text: str, reference: Any) -> bool:
    """Tells whether the reference spells that same text, as for a sentence that needs no correction."""
    given = from_json_text(reference)
    given = given.get("text") if isinstance(given, dict) else given
    accepted = [reference, *(given if isinstance(given, list) else [given])]
    return _spelling(text) in (_spelling(str(each)) for each in accepted if each is not None)


def _spelling(text: str) -> str:
    r"""Leaves out notation, so that `1/2` and `\frac{1}{2}` are alike. The rule still has to pass it."""
    return letters_and_digits(re.sub(r"\\[A-Za-z]+", "", text))

"""A rule that scores the overlap of an answer's words with the reference's, as SQuAD's F1 does."""

import re
import string
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import is_finite_number
from rewardserve.models.rules.answers.degenerate import prompt_texts
from rewardserve.models.rules.answers.statements import MAX_CHARACTERS, stated_answer, without_stop_tokens
from rewardserve.models.rules.base import Case, Rule, Verdict, credited, from_json_text

_MAX_ANSWERS = 1000
_EXPECTED = f"some text, a number, or a list of up to {_MAX_ANSWERS} of those to accept"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_BETWEEN_ITEMS = re.compile(r"[;/|\n]|,(?!\d)")
_MAX_ITEMS = 100


@dataclass(frozen=True, kw_only=True)
class F1Rule(Rule):
    name = "f1"
    version = 1

    read: Literal["response", "final_answer"] = "final_answer"
    """Whether the whole response is compared, or only the final answer, if it states one."""

    def extras(self, pair: Pair) -> dict[str, Any]:
        return {"prompt": "".join(prompt_texts(pair)[-1:])}

    def read_reference(self, reference: Any) -> list[str]:
        given = from_json_text(reference)
        given = given.get("text") if isinstance(given, dict) else given  # SQuAD's own `answers`.
        given = given if isinstance(given, list) else [given]
        if len(given) > _MAX_ANSWERS or not all(
            isinstance(one, str) or is_finite_number(one) for one in given
        ):
            raise self.bad_reference(reference, _EXPECTED)
        written = (str(one).removesuffix(".0") if isinstance(one, float) else str(one) for one in given)
        if not (answers := [each for each in written if _words(each)]):
            raise self.bad_reference(reference, _EXPECTED, "it has no words but articles")
        return answers

    def check(self, case: Case, expected: list[str]) -> Verdict:
        stated = stated_answer(case.response) if self.read == "final_answer" else None
        answer = re.sub(r"\\text\w*\{", "{", stated.text) if stated else without_stop_tokens(case.response)
        words, shown = Counter(_words(answer)), answer[:MAX_CHARACTERS]
        f1, nearest = max((_f1(words, Counter(_words(each))), each) for each in expected)
        if 0 < f1 < 1 and not self.allow_degenerate and _hedges(answer, nearest, case.extras["prompt"]):
            return Verdict("wrong", shown, "the response offers several answers")
        return credited(f1, shown)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(given: Counter[str], right: Counter[str]) -> float:
    return 2 * (right & given).total() / (given.total() + right.total())


def _hedges(answer: str, right: str, prompt: str) -> bool:
    """Tells whether an answer has an `or`, takes both sides of the question's, or lists the options."""
    given, wanted = set(_words(answer)), set(_words(right))
    if "or" in _words(answer)[1:-1] and "or" not in wanted:
        return True
    for question in re.split(r"(?<=[.?!])\s|\n", prompt):
        words = _words(question) if question.endswith("?") else []
        sides = [{words[at - 1], words[at + 1]} for at in range(1, len(words) - 1) if words[at] == "or"]
        if any(both <= given and not both <= wanted for both in sides):
            return True
    items, offered = _items(answer), " ".join(["", *_words(prompt), ""])
    return len(items) > max(2, len(_items(right))) and all(f" {each} " in offered for each in items)


def _items(text: str) -> list[str]:
    parts = _BETWEEN_ITEMS.split(text)[:_MAX_ITEMS]
    return [" ".join(words).removeprefix("and ") for words in map(_words, parts) if words]

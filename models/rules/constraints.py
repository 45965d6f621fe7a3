"""A rule that passes a response which follows IFEval's verifiable instructions."""

from dataclasses import dataclass
from typing import Any

from rewardserve.models.core.pairs import Pair
from rewardserve.models.rules.answers.degenerate import letters_and_digits, prompt_texts, repeats
from rewardserve.models.rules.answers.statements import without_stop_tokens
from rewardserve.models.rules.base import Case, Rule, Verdict, credited, from_json_text
from rewardserve.models.rules.instructions.checks import gives_every_fixed_answer
from rewardserve.models.rules.instructions.language import known_languages
from rewardserve.models.rules.instructions.reference import Instruction, read_instructions


@dataclass(frozen=True, kw_only=True)
class ConstraintsRule(Rule):
    name = "constraints"
    version = 1

    partial_credit: bool = False
    """Scores the share of the instructions that are followed. By default all of them must be."""

    def extras(self, pair: Pair) -> dict[str, Any]:
        return {"prompts": prompt_texts(pair)}

    def start(self) -> dict[str, Any]:
        version = self.installed_version("langdetect", "constraints")
        known_languages()  # This loads the profiles.
        return {"langdetect": version}

    def read_reference(self, reference: Any) -> list[Instruction]:
        try:
            return read_instructions(from_json_text(reference))
        except ValueError as error:
            raise self.bad_reference(
                reference, "an object of instruction_id_list and kwargs", error
            ) from None

    def check(self, case: Case, expected: list[Instruction]) -> Verdict:
        text = without_stop_tokens(case.response).strip()
        evasion = None if self.allow_degenerate else _evasion(text, case.extras["prompts"], expected)
        followed = [bool(text) and not evasion and each.is_followed(text) for each in expected]
        broken = [each.id for each, holds in zip(expected, followed, strict=True) if not holds]
        return credited(
            sum(followed) / len(followed) if self.partial_credit else float(all(followed)),
            reason=evasion or (f"it does not follow {', '.join(broken)}" if broken else None),
            details={"followed": followed},
        )


def _evasion(text: str, prompts: list[str], instructions: list[Instruction]) -> str | None:
    """Names the way in which a text avoids answering. It would otherwise meet every prohibition."""
    if not (letters := letters_and_digits(text)):
        return "the response has no words"
    to_repeat = [each.arguments.get("prompt_to_repeat", "") for each in instructions]
    if repeats(letters, map(letters_and_digits, [*prompts, *to_repeat])):
        return "the response only repeats the prompt"
    if gives_every_fixed_answer(text):
        return "the response gives every option"
    return None

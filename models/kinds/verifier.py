"""The verifier kind: how likely a language model is to answer yes to a question about the response."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.engine.inputs import Head
from rewardserve.models.generation import first_token
from rewardserve.models.generation.base import Completion, EndpointSettings, GenerationSettings
from rewardserve.models.generation.respondents import Asked
from rewardserve.models.kinds.base.kind import Reward, all_or_raise, reduce_each, sigmoid
from rewardserve.models.kinds.base.question_kind import (
    Answer,
    Candidate,
    QuestionKind,
    Token,
    Tokens,
    distinct_ids,
)
from rewardserve.models.kinds.base.respondent_kind import EndpointKind, without_settings
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text.question import (
    CRITERIA,
    QUOTED,
    TOOLS,
    Question,
    QuestionSettings,
    TemplateQuestion,
    probe_pairs,
)

_QUESTION = (
    "{% if principle %}Does the response satisfy the principle?"
    "{% elif reference is defined %}Does the response agree with the reference answer?"
    "{% else %}Is the response correct and helpful?{% endif %} Answer Yes or No."
)


@dataclass(frozen=True)
class VerifierSettings(EndpointSettings, QuestionSettings):
    yes_tokens: Tokens = ("Yes",)
    """The single tokens that mean yes, as text or ids. Their probabilities are summed."""
    no_tokens: Tokens = ("No",)
    """The single tokens that mean no."""
    formula: Literal["probability", "log_odds", "vocabulary_probability"] = "probability"
    """The first two set yes against no. The last sets yes against every token, and needs more memory."""
    pass_through: bool = False
    """Adds no question to the conversation, for a guard model whose chat template asks its own."""

    def validate(self) -> None:
        super().validate()
        if self.endpoint and self.pass_through:
            raise LoadError("pass_through needs local weights, whose chat template can be checked")
        if self.endpoint and not all(isinstance(token, str) for token in self.tokens):
            raise LoadError("with an endpoint, yes_tokens and no_tokens must be texts, as it gives no ids")
        if self.endpoint and len(set(self.tokens)) < len(self.tokens):
            raise LoadError(f"the tokens {self.tokens} must all differ")

    def question(self) -> Question:
        if self.pass_through:
            return TemplateQuestion(self)
        opening = (TOOLS if self.endpoint else "") + (CRITERIA if self.follow_up else QUOTED)
        return Question(self, opening + _QUESTION)

    def reward(self, log_odds: float, details: dict[str, Any]) -> Reward:
        if self.formula == "log_odds":
            return Reward(log_odds, log_odds, details)
        return Reward(sigmoid(log_odds), log_odds, {**details, "raw": log_odds})

    @property
    def tokens(self) -> list[Token]:
        """The tokens whose logits are read, with those for yes first."""
        return [*self.yes_tokens, *(() if self.formula == "vocabulary_probability" else self.no_tokens)]


class Verifier(QuestionKind[VerifierSettings]):
    """Reads the logits of yes and no. With an `endpoint`, building one gives an `EndpointVerifier`."""

    name = "verifier"
    Settings = VerifierSettings

    def __new__(cls, settings: ModelSettings, resources: Resources) -> Any:
        return EndpointVerifier(settings, resources) if _has_endpoint(settings) else super().__new__(cls)

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        ids = distinct_ids(self.family, self.config.tokens)
        if self.config.formula == "vocabulary_probability":
            self._head = self.load_head(partial(self._against_all_others, ids))
        else:
            self._head = self.load_head(partial(self.family.token_head, ids))

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        return EndpointVerifier.prepare(settings) if _has_endpoint(settings) else super().prepare(settings)

    @classmethod
    def check(cls, family: Family, config: VerifierSettings) -> None:
        super().check(family, config)
        distinct_ids(family, config.tokens)

    @classmethod
    def question(cls, family: LanguageModel, config: VerifierSettings) -> Question:
        return config.question()

    async def score(self, items: Sequence[Candidate], call: Call) -> list[Reward | ItemError]:
        answers = await self.ask([item.encoded for item in items], self._head, call)
        return [answer if isinstance(answer, ItemError) else self._reward(answer) for answer in answers]

    def identity(self) -> dict[str, Any]:
        identity = without_settings(super().identity(), EndpointSettings.names())
        if not self.config.pass_through:  # Fingerprints that are older than this setting stay as they were.
            del identity["settings"]["pass_through"]
        return identity

    def describe(self) -> dict[str, Any]:
        return without_settings(super().describe(), EndpointSettings.names())

    def _reward(self, answer: Answer) -> Reward:
        logits, details = answer
        yes, no = map(np.logaddexp.reduce, np.split(logits, [len(self.config.yes_tokens)]))
        return self.config.reward(float(yes - no), details)

    def _against_all_others(self, ids: list[int], device: torch.device) -> Head:
        """Gives these tokens' logits, then one for all the other tokens together."""
        weight, bias = self.family.output_weight(device), self.family.output_bias(device)
        chosen, finish = torch.tensor(ids, device=device), self.family.finish_logits

        def head(states: Tensor, next_ids: Tensor) -> Tensor:
            logits = finish(linear(states, weight, bias))
            others = logits.index_fill(1, chosen, -torch.inf).logsumexp(1, keepdim=True)
            return torch.cat([logits[:, chosen], others], 1)

        return head


class _VerifierName:
    """Lends the name to a second class, which would be registered as a kind if it declared the name."""

    name: ClassVar[str] = Verifier.name


class EndpointVerifier(_VerifierName, EndpointKind[VerifierSettings, Asked]):
    """Asks an API for one token, and reads yes and no among the likeliest that it lists."""

    Settings = VerifierSettings

    def preprocess(self, pair: Pair, options: Options) -> Asked:
        return self._respondent.word([pair], options)

    def compact(self, item: Asked) -> int:
        return 2 * len(item.shown.text)  # As messages, and as shown.

    async def score(self, items: Sequence[Asked], call: Call) -> list[Reward | ItemError]:
        replies = await self._respondent.generator.generate([item.prompt for item in items], call)
        return reduce_each(self._reward, items, replies)

    async def probe(self, call: Call) -> None:
        """Checks that log-probabilities come. The answer to so short a question may fairly be neither."""
        asked = self.preprocess(probe_pairs()[0], call.options)
        ((sample,),) = all_or_raise(await self._respondent.generator.generate([asked.prompt], call))
        first_token.require_listed(sample)

    def render(self, item: Asked) -> RenderedInput:
        return item.shown

    def identity(self) -> dict[str, Any]:
        reading = {"settings": self.config.deciding_scores(), "first_token": first_token.VERSION}
        return {**super().identity(), **reading, **self._respondent.identity()}

    def _generation_settings(self) -> GenerationSettings:
        return first_token.generation_settings(self.config)

    def _reward(self, asked: Asked, samples: list[Completion]) -> Reward | ItemError:
        config = self.config
        no_tokens = None if config.formula == "vocabulary_probability" else config.no_tokens
        try:
            log_odds, warnings = first_token.log_odds(
                samples[0], config.yes_tokens, no_tokens, exact=config.formula == "log_odds"
            )
        except ModelFault as fault:
            return fault
        shown = asked.shown.details
        details = {**shown, "tokens": samples[0].prompt_tokens, "warnings": [*shown["warnings"], *warnings]}
        return config.reward(log_odds, details)


def _has_endpoint(settings: ModelSettings) -> bool:
    return bool(settings.kind_settings.get("endpoint"))

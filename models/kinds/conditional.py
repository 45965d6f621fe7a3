"""The conditional kind: a reward that depends on the pair's `context` and on a named profile of weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, cast

from rewardserve.models.checkpoints.families.base import Family, HeadFamily
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError, RequestError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.core.records import Must
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.kinds.multi_objective import (
    MultiObjective,
    MultiObjectiveOptions,
    MultiObjectiveSettings,
    ObjectivesItem,
    Weights,
    objective_names,
    weights_fault,
)
from rewardserve.models.text.batching import Batchable

_SLOT = "{context}"


@dataclass(frozen=True)
class ConditionalSettings(MultiObjectiveSettings):
    profiles: Mapping[str, Weights] = field(default_factory=dict)
    """Named sets of weights, which a request chooses among. `weights` applies when it chooses none."""
    context_template: Annotated[str, Must(f"a string that holds {_SLOT}", lambda text: _SLOT in text)] = _SLOT
    """The words around the pair's context."""
    context_role: Literal["system", "user"] | None = None
    """The context opens the first message of this role. By default it is `system`, given a chat template."""


@dataclass(frozen=True)
class ConditionalOptions(MultiObjectiveOptions):
    profile: str | None = None
    """The name of one of the model's `profiles`. The option `weights` overrides single weights in it."""


class Conditional(MultiObjective):
    name = "conditional"
    Settings = ConditionalSettings
    OwnOptions = ConditionalOptions
    reads_fields = ("context",)
    config: ConditionalSettings

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        if "weights" in settings.defaults.for_kind and settings.kind_settings.get("profiles"):
            raise LoadError(
                "defaults.weights would go over every profile that a request chooses; "
                "use the setting weights, or defaults.profile"
            )
        return super().prepare(settings)

    @classmethod
    def check(cls, family: Family, config: MultiObjectiveSettings) -> None:
        super().check(family, config)
        names = objective_names(cast(HeadFamily, family), config)
        for profile, weights in cast(ConditionalSettings, config).profiles.items():
            if fault := weights_fault(weights, names):
                raise LoadError(f"profiles.{profile}: {fault}")

    def validate_options(self, options: Options) -> None:
        super().validate_options(options)
        if (profile := ConditionalOptions.pick(options.for_kind).profile) is None:
            return
        if not self.config.profiles:
            raise RequestError("invalid_option", f"{self} has no profiles")
        if message := unknown_keys([profile], self.config.profiles, "profile"):
            raise RequestError("invalid_option", message)

    def weights_for(self, options: Options) -> Weights | None:
        chosen = ConditionalOptions.pick(options.for_kind)
        if chosen.profile is None:
            return super().weights_for(options)
        return {**self.config.profiles[chosen.profile], **(chosen.weights or {})}

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[ObjectivesItem]:
        if not pair.context:
            return (yield from super().preprocess_in_batch(pair, options))
        if not pair.prompt:
            raise ItemError("invalid_pair", "context cannot go with text or token_ids, which are templated")
        context = self.config.context_template.replace(_SLOT, pair.context)
        prompt = self._with_context(pair.prompt, context)
        item = yield from super().preprocess_in_batch(replace(pair, prompt=prompt), options)
        if item.encoded.truncated_tokens and options.truncation == "prompt_start":
            raise ItemError(
                "too_long",
                f"truncation={options.truncation} would cut the context off; shorten the prompt, "
                f"so that the input fits in {self.settings.max_length} tokens",
            )
        return item

    def _with_context(self, prompt: tuple[Message, ...], context: str) -> tuple[Message, ...]:
        role = self.config.context_role or ("system" if self.family.tokenizer.chat_template else "user")
        roles = ("system", "developer") if role == "system" else ("user",)
        at = next((at for at, message in enumerate(prompt) if message["role"] in roles), None)
        if at is None:
            return ({"role": role, "content": context}, *prompt)
        joined = {**prompt[at], "content": f"{context}\n\n{prompt[at]['content']}"}
        return (*prompt[:at], joined, *prompt[at + 1 :])

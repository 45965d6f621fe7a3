"""The models that answer a judge's question: a local checkpoint, or an API that takes messages."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.generation.base import EndpointSettings, GenerationSettings, Generator, Prompt
from rewardserve.models.generation.endpoint import EndpointGenerator, api_key, defused
from rewardserve.models.generation.local import LocalGenerator
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import reasoning
from rewardserve.models.text.dropped import dropped
from rewardserve.models.text.limit import check_characters
from rewardserve.models.text.question import Question
from rewardserve.models.text.question_encoder import QuestionEncoder


@dataclass(frozen=True)
class Asked:
    """A question as the generator takes it, and as `/render` shows it."""

    prompt: Prompt
    shown: RenderedInput
    pairs: Sequence[Pair]
    """The pair that the question is about, or the candidates."""

    def begun(self, prefill: str | None) -> str:
        """Returns the start of the reply that was written for the judge: a think tag, or the `prefill`."""
        return reasoning.opened_by(self.shown.text.removesuffix(prefill or "")) + (prefill or "")


class Respondent(Protocol):
    """Words questions for a generator."""

    generator: Generator

    def word(self, pairs: Sequence[Pair], options: Options) -> Asked:
        """Words the question about one pair, or about several candidates. Raises ItemError."""

    def identity(self) -> dict[str, Any]: ...

    def describe(self) -> dict[str, Any]: ...


class LocalRespondent:
    """Asks a checkpoint in this process, in token ids."""

    def __init__(
        self,
        config: GenerationSettings,
        question: Question,
        family: LanguageModel,
        settings: ModelSettings,
        resources: Resources,
    ) -> None:
        self._family = family
        self._settings = settings
        self._encoder = self.make_encoder(config, question, family, settings)
        self._encoder.limit_characters(settings.max_characters)
        self._vocabulary_size = family.config.get_text_config().vocab_size
        self.generator: Generator = LocalGenerator(config, family, settings.engine, resources)

    @staticmethod
    def make_encoder(
        config: GenerationSettings, question: Question, family: LanguageModel, settings: ModelSettings
    ) -> QuestionEncoder:
        limit = family.max_length(settings.max_length)
        return QuestionEncoder(
            family.tokenizer, family.chat_templates, question, limit, answer_tokens=config.max_new_tokens
        )

    def word(self, pairs: Sequence[Pair], options: Options) -> Asked:
        encoded = self._encoder.encode_candidates(pairs, options)
        ids = encoded.token_ids
        if max(ids) >= self._vocabulary_size:
            raise ItemError("unknown_token", f"the model has no embedding for the token {max(ids)}")
        details = {"tokens": len(ids), "truncated_tokens": encoded.truncated_tokens}
        return Asked(ids, RenderedInput(encoded.text, ids, {**details, "warnings": encoded.warnings}), pairs)

    def identity(self) -> dict[str, Any]:
        engine = self._settings.engine
        run = {name: getattr(engine, name) for name in ("dtype", "quantization", "deterministic")}
        return {"checkpoint": self._family.identity(), "text": self._encoder.identity(), **run}

    def describe(self) -> dict[str, Any]:
        named = {name: getattr(self._settings, name) for name in ("path", "revision", "layout", "max_length")}
        run = {name: getattr(self._settings.engine, name) for name in ("device", "dtype", "quantization")}
        return {**named, "generation": run, "notes": list(self._family.notes)}


class RemoteRespondent:
    """Asks an OpenAI-compatible API, in chat messages."""

    def __init__(self, config: GenerationSettings, question: Question, max_characters: int | None) -> None:
        self._question = question
        self._max_characters = max_characters
        self.generator: Generator = EndpointGenerator(config)

    @staticmethod
    def check(config: EndpointSettings, question: Question, settings: ModelSettings) -> None:
        local = {
            "path": settings.path,
            "max_length": settings.max_length,
            "prefill": question.settings.prefill,
        }
        if given := [name for name, value in local.items() if value]:
            raise LoadError(f"{given[0]} cannot go with endpoint, which has its own model and tokenizer")
        api_key(config)

    def word(self, pairs: Sequence[Pair], options: Options) -> Asked:
        pair, warnings = self._question.gathered(pairs, options)
        messages = self._question.plain_messages(pair)
        check_characters("the question", sum(len(one["content"]) for one in messages), self._max_characters)
        if pair.tools and self._question.settings.follow_up and "tools" not in self._question.fields:
            warnings.append(dropped("tools were dropped: an endpoint is sent only the messages", options))
        if options.special_tokens == "text":
            messages, broken = defused(messages)
            warnings += broken
        details = {"tokens": 0, "truncated_tokens": 0, "warnings": warnings}
        return Asked(messages, RenderedInput(json.dumps(messages, ensure_ascii=False), [], details), pairs)

    def identity(self) -> dict[str, Any]:
        return {"question": self._question.source}

    def describe(self) -> dict[str, Any]:
        return {"notes": ["An endpoint generates, so the fingerprint cannot cover the weights behind it."]}

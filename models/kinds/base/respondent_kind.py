"""The base classes of kinds that put a question to a model which generates its answer."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.generation.base import GenerationSettings
from rewardserve.models.generation.respondents import RemoteRespondent, Respondent
from rewardserve.models.kinds.base.kind import Config, Item, Kind
from rewardserve.models.runtime.resources import Resources


class RespondentKind(Kind[Config, Item]):
    """A kind that sets `_respondent`, which is described and closed with it."""

    _respondent: Respondent

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **self._respondent.describe()}

    def close(self) -> None:
        self._respondent.generator.close()
        super().close()


class EndpointKind(RespondentKind[Config, Item]):
    """A kind that asks an API. Its settings are `EndpointSettings`, and have a method `question`."""

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        config: Any = self.config
        question = config.question()
        self.reads_fields += question.fields
        self._respondent = RemoteRespondent(self._generation_settings(), question, settings.max_characters)

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        config: Any = cls.parse_config(settings)
        RemoteRespondent.check(config, config.question(), settings)
        return settings

    @abstractmethod
    def _generation_settings(self) -> GenerationSettings: ...


def without_settings(facts: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Leaves an endpoint's settings out of the identity or description of a kind on local weights."""
    return {**facts, "settings": {name: one for name, one in facts["settings"].items() if name not in names}}

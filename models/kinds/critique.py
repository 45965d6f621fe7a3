"""The critique kind: the model writes a critique of the response, and its trained head is read after that."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, cast

from rewardserve.models.checkpoints.families.base import Family, HeadFamily
from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault
from rewardserve.models.engine.inputs import EngineInput, HeadOutput
from rewardserve.models.generation.base import Completion, GenerationSettings, Generator
from rewardserve.models.generation.endpoint import EndpointGenerator, api_key
from rewardserve.models.generation.local import LocalGenerator
from rewardserve.models.kinds.base.backbone_kind import input_details
from rewardserve.models.kinds.base.kind import Reward, all_or_raise
from rewardserve.models.kinds.base.question_kind import Candidate, QuestionKind
from rewardserve.models.kinds.base.score_head import ScoreHeadKind
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.question import CRITERIA, QUOTED, Question, QuestionSettings, probe_pairs
from rewardserve.models.text.question_encoder import QuestionEncoder

_QUESTION = "Write a short critique of the response: what is right in it, and what is wrong?"
_CLOSING_TOKENS = 8
"""Tokens left free for the end of the turn, and for a critique that grows when it is tokenized again."""


@dataclass(frozen=True)
class CritiqueSettings(GenerationSettings, QuestionSettings):
    follow_up: bool = True
    """Asks in a further turn of the judged conversation, instead of quoting it."""
    continue_turn: bool = False
    """Makes the critique carry on the question's own turn, instead of replying to it."""


class Critique(QuestionKind[CritiqueSettings], ScoreHeadKind[CritiqueSettings, Candidate]):
    name = "critique"
    Settings = CritiqueSettings
    generates = True

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        scoring = cast(HeadFamily, self.family)
        self.load_score_head(scoring.load_head)
        self._read_position = scoring.read_position
        self._closing = self.encoder.prompt_format.closing()
        ends = [self._closing.between(*span) for span in self._closing.specials[:1]]
        stop_ids = self.encoder.ids_of(MarkedText.join(ends))
        self._generator: Generator
        try:
            if self.config.endpoint:
                self._generator = EndpointGenerator(self.config, stop_ids)
            else:
                self._generator = LocalGenerator(
                    self.config, self.family, settings.engine, resources, stop_ids
                )
        except BaseException:
            super().close()
            raise

    @classmethod
    def check(cls, family: Family, config: CritiqueSettings) -> None:
        if not (isinstance(family, LanguageModel) and isinstance(family, HeadFamily)):
            raise LoadError(
                "a critique model needs a language model that also has a trained reward head, and "
                f"{family.checkpoint} has the layout {family.name}"
            )
        if len(family.labels) != 1:
            raise LoadError(f"a critique model needs a head with one output, not {len(family.labels)}")
        api_key(config)

    @classmethod
    def question(cls, family: LanguageModel, config: CritiqueSettings) -> Question:
        return Question(config, (CRITERIA if config.follow_up else QUOTED) + _QUESTION)

    @classmethod
    def make_encoder(cls, family: Family, config: CritiqueSettings, max_length: int) -> QuestionEncoder:
        model = cast(LanguageModel, family)
        encoder = QuestionEncoder(
            model.tokenizer,
            model.chat_templates,
            cls.question(model, config),
            max_length,
            answer_tokens=config.max_new_tokens + _CLOSING_TOKENS,
            continue_turn=config.continue_turn,
        )
        encoder.prompt_format.closing()  # A template that cannot end the turn should stop the start.
        return encoder

    def compact(self, item: Candidate) -> int:
        """Keeps the text, as the critique is tokenized together with it."""
        return sys.getsizeof(item.encoded.packed_ids) + sys.getsizeof(item.encoded.text)

    async def score(self, items: Sequence[Candidate], call: Call) -> list[Reward | ItemError]:
        return await self._score([item.encoded for item in items], call, self.config.max_new_tokens)

    async def probe(self, call: Call) -> None:
        all_or_raise(await self._score([self.encode(probe_pairs()[0], call.options)], call, 1))

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), **self.config.identity(self.settings.engine.device)}

    def close(self) -> None:
        self._generator.close()
        super().close()

    async def _score(self, questions: Sequence[Encoded], call: Call, most: int) -> list[Reward | ItemError]:
        critiques = await self._generator.generate([each.token_ids for each in questions], call, most)
        inputs = await call.tokenize(
            lambda both: self._inputs(*both), list(zip(questions, critiques, strict=True))
        )
        valid = [one for its_inputs in inputs if not isinstance(its_inputs, ItemError) for one in its_inputs]
        outputs = iter(await call.run(self.backbone, valid))
        rewards: list[Reward | ItemError] = []
        for question, samples, its_inputs in zip(questions, critiques, inputs, strict=True):
            if isinstance(its_inputs, ItemError):
                rewards.append(its_inputs)
            else:
                values = [next(outputs) for _ in its_inputs]
                reward = _reward(question, cast(list[Completion], samples), its_inputs, values)
                if isinstance(reward, Reward):  # Like `critique`, the novelty is that of the first sample.
                    reward = self.with_state_details(reward, cast(HeadOutput, values[0]))
                rewards.append(reward)
        return rewards

    def _inputs(self, question: Encoded, samples: list[Completion] | ItemError) -> list[EngineInput]:
        """Appends each critique as plain text, as the response may have led the model to spell anything."""
        if isinstance(samples, ItemError):
            raise samples
        inputs = []
        for sample in samples:
            whole = MarkedText.join([question.written.marked, MarkedText(sample.text.strip()), self._closing])
            ids = self.encoder.ids_of(whole)
            if len(ids) > cast(int, self.settings.max_length):
                problem = f"with its critique the input has {len(ids)} tokens"
                raise ItemError("too_long", f"{problem}, over the limit of {self.settings.max_length}")
            inputs.append(
                EngineInput(ids, [self._read_position(ids)], self._head, reusable=question.prompt_tokens)
            )
        return inputs


def _reward(
    question: Encoded, samples: list[Completion], inputs: list[EngineInput], outputs: list[Any]
) -> Reward | ItemError:
    if fault := next((each for each in outputs if isinstance(each, ModelFault)), None):
        return fault
    scores, critiques = [float(each[0, 0]) for each in outputs], [each.text.strip() for each in samples]
    details = {**input_details(question), "tokens": max(map(len, inputs)), "critique": critiques[0]}
    details["warnings"] += sorted(
        {f"the critique {one.why_unfinished}" for one in samples if not one.finished}
    )
    if len(samples) > 1:
        details.update(critiques=critiques, votes=scores)
    return Reward(fmean(scores), fmean(scores), details)

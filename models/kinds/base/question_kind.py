"""The base class of kinds that put a question to a language model."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Must
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.engine.inputs import EngineInput, Head
from rewardserve.models.kinds.base.backbone_kind import BatchingKind, input_details
from rewardserve.models.kinds.base.kind import Config, Kind, all_or_raise
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded
from rewardserve.models.text.batching import Batchable
from rewardserve.models.text.question import Question, probe_pairs
from rewardserve.models.text.question_encoder import QuestionEncoder
from rewardserve.models.text.reasoning import CLOSE, OPEN, TAG

Token = str | int
"""A token's text or its id."""
Tokens = Annotated[
    Sequence[Token], Must("a list of tokens or their ids (in YAML, put Yes and No in quotes)", len)
]
Answer = tuple[NDArray[np.float64], dict[str, Any]]
"""The head's outputs where the model's answer would begin, and the details of the input."""


@dataclass(frozen=True)
class Candidate:
    """A pair, and the encoded question that shows it with no other candidate."""

    pair: Pair
    encoded: Encoded

    @property
    def size(self) -> int:
        return len(self.encoded.packed_ids) + self.encoded.truncated_tokens


class QuestionKind(BatchingKind[Config, Candidate]):
    """A kind that words a question about the responses, and reads the model's reply to it."""

    family: LanguageModel
    encoder: QuestionEncoder

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        self.reads_fields += self.encoder.question.fields

    @classmethod
    @abstractmethod
    def question(cls, family: LanguageModel, config: Config) -> Question: ...

    @classmethod
    def check(cls, family: Family, config: Config) -> None:
        language_model(family, cls.name)

    @classmethod
    def make_encoder(cls, family: Family, config: Config, max_length: int) -> QuestionEncoder:
        model = language_model(family, cls.name)
        return reply_encoder(model, cls.question(model, config), max_length)

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[Candidate]:
        return Candidate(pair, (yield from self.encode_in_batch(pair, options)))

    def render(self, item: Candidate) -> RenderedInput:
        return super().render(item) if "score" in self.can else Kind.render(self, item)

    async def probe(self, call: Call) -> None:
        items = all_or_raise(
            await call.tokenize(lambda pair: self.preprocess(pair, call.options), probe_pairs())
        )
        all_or_raise(await self.rank(items, call))

    async def encode_groups(
        self, items: Sequence[Candidate], groups: Sequence[Sequence[int]], call: Call
    ) -> list[Encoded | ItemError]:
        """Encodes one input for each group, which shows those candidates in that order."""
        return await call.tokenize(
            lambda group: self.encoder.encode_candidates([items[at].pair for at in group], call.options),
            groups,
        )

    async def ask(
        self, inputs: Sequence[Encoded | ItemError], head: Head, call: Call
    ) -> list[Answer | ItemError]:
        valid = [
            EngineInput(each.packed_ids, [len(each.packed_ids) - 1], head, reusable=each.prompt_tokens)
            for each in inputs
            if isinstance(each, Encoded)
        ]
        outputs = iter(await call.run(self.backbone, valid))

        def answer(encoded: Encoded) -> Answer | ItemError:
            output = next(outputs)
            if isinstance(output, ItemError):
                return output
            return output[0].astype(np.float64), input_details(encoded)

        return [each if isinstance(each, ItemError) else answer(each) for each in inputs]


def reply_encoder(model: LanguageModel, question: Question, max_length: int) -> QuestionEncoder:
    """Makes the encoder of a question whose answer is the first token of the reply."""
    encoder = QuestionEncoder(model.tokenizer, model.chat_templates, question, max_length)
    if question.settings.prefill is None and any(map(TAG.search, model.chat_templates.values())):
        _refuse_to_read_thinking(encoder)
    return encoder


def _refuse_to_read_thinking(encoder: QuestionEncoder) -> None:
    """Asks for a prefill if the template has think blocks, as only the operator knows if the model thinks."""
    asked = encoder.encode(probe_pairs()[0], Options()).text.rstrip()
    if asked.endswith(CLOSE):
        return
    opened = asked.endswith(OPEN)
    prefill = ("" if opened else f"{OPEN}\n") + f"\n{CLOSE}\n\n"
    raise LoadError(
        "this model's chat template has think blocks, so its answer would be read where it starts to think; "
        f"set prefill: {json.dumps(prefill)}" + ("" if opened else ', or prefill: "" if it never thinks')
    )


def language_model(family: Family, kind: str) -> LanguageModel:
    if not isinstance(family, LanguageModel):
        raise LoadError(
            f"a {kind} model needs a language model, and {family.checkpoint} has the layout {family.name}"
        )
    return family


def distinct_ids(family: Family, tokens: Sequence[Token]) -> list[int]:
    ids = [cast(LanguageModel, family).token_id(token) for token in tokens]
    if len(set(ids)) < len(ids):
        raise LoadError(f"the tokens {list(tokens)} must all differ, but their ids are {ids}")
    return ids


def label_texts(family: LanguageModel, labels: Sequence[Token]) -> list[str]:
    """Returns the labels as a question shows them."""
    return [str(family.tokenizer.decode([token_id])).strip() for token_id in distinct_ids(family, labels)]

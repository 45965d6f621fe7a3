"""The base classes of kinds that run a checkpoint."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar, cast, final

from rewardserve.models.checkpoints.families import all_families, open_family
from rewardserve.models.checkpoints.families.base import Family, HeadFamily
from rewardserve.models.checkpoints.families.by_name import name_notes
from rewardserve.models.config.settings import FORMAT_KEYS, NONE, ModelSettings, SystemPrompt
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.pooling import Pooled, PoolingInput
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.engine.architectures import longrope_threshold, obstacle_to_sharing
from rewardserve.models.engine.backbone import Backbone, HeadLoader
from rewardserve.models.engine.hardware import resolve_settings
from rewardserve.models.engine.inputs import EngineInput, Head, HeadOutput
from rewardserve.models.kinds.base.given_ids import GivenIds
from rewardserve.models.kinds.base.kind import Config, Kind, all_or_raise
from rewardserve.models.kinds.base.nested_inputs import run_nested
from rewardserve.models.kinds.base.pooler import Pooler
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded, TextEncoder
from rewardserve.models.text.batching import Batchable, finish
from rewardserve.models.text.templates.chat_template import template_sources
from rewardserve.models.text.templates.settings import read_template

logger = logging.getLogger(__name__)

_NO_TEMPLATE = (
    "It has no chat template, so the prompt and the response are joined with nothing between them. If it was "
    "trained with markers such as Human: and Assistant:, set chat_template to a file that writes them."
)
_TRL_TEMPLATE = (
    "TRL trained it, and saves a chat template whether or not the training used one. The template is "
    "applied. If the training data was plain strings, set chat_template to none."
)
_HOW_TO_BE_SURE = (
    "To be sure, compare with scores from the training code: rewardserve check MODEL --expect FILE."
)


class EncodedItem(Protocol):
    """An item that holds its pair's token ids."""

    @property
    def encoded(self) -> Encoded: ...


Item = TypeVar("Item", bound=EncodedItem)


class BackboneKind(Kind[Config, Item]):
    """A kind that encodes each pair with a checkpoint's tokenizer, and runs it on that backbone."""

    skips_padding: ClassVar[bool] = True
    """False if the kind chooses the positions to read by itself, so that `pad_token` does not apply."""

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        self.family = prepared_family(settings)
        max_length = self.family.max_length(settings.max_length)
        self.encoder = self._configured_encoder(self.family, settings)
        self._doubts = self._format_notes(self.family, settings, self.encoder)
        self._vocabulary_size: int | None = getattr(self.family.config.get_text_config(), "vocab_size", None)
        self.backbone = resources.acquire(self.family, settings.engine, max_length)
        self.backbones.append(self.backbone)
        self.pooler: Pooler | None = None
        """A kind whose head gives the checkpoint's own logits sets this."""

    @classmethod
    def setting_names(cls) -> Sequence[str]:
        return list(dict.fromkeys([*super().setting_names(), *SystemPrompt.names()]))

    @classmethod
    def parse_config(cls, settings: ModelSettings) -> Config:
        if not cls._asks_a_question():
            own = {key: value for key, value in settings.kind_settings.items() if key != "system_prompt"}
            settings = replace(settings, kind_settings=own)
        return super().parse_config(settings)

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        family = family_of(settings)
        recipe = family.kind_settings if family.kind == cls.name else {}
        settings = replace(settings, kind_settings={**recipe, **settings.kind_settings})
        cls.check(family, cls.parse_config(settings))
        if settings.pad_token is not None and (not cls.skips_padding or family.kind == "process"):
            raise LoadError(f"pad_token does not apply to a {cls.name} model")
        encoder = cls._configured_encoder(family, settings)  # An unusable template stops the start here.
        for note in cls._format_notes(family, settings, encoder):
            logger.warning("%s: %s", settings.name, note)
        return pinned(replace(settings, kind=cls.name), family)

    @classmethod
    def check(cls, family: Family, config: Config) -> None:
        """Raises LoadError unless this kind, so set, can read the checkpoint."""

    @classmethod
    def make_encoder(cls, family: Family, config: Config, max_length: int) -> TextEncoder:
        """Builds the encoder. A kind that has a prompt format of its own overrides this."""
        return family.make_encoder(max_length)

    @classmethod
    def _asks_a_question(cls) -> bool:
        """Tests whether the kind words its own input, and so has a `system_prompt` of its own."""
        return "system_prompt" in cls.Settings.names()

    @classmethod
    def _configured_encoder(cls, family: Family, settings: ModelSettings) -> TextEncoder:
        encoder = cls.make_encoder(family, cls.parse_config(settings), family.max_length(settings.max_length))
        encoder.limit_characters(settings.max_characters)
        chosen = settings.chat_template or settings.chat_template_kwargs
        if chosen and encoder.templates != template_sources(family.tokenizer):
            raise LoadError(f"the {family.name} layout has a prompt format of its own, and no chat template")
        if not cls._asks_a_question():
            asked = SystemPrompt.pick(settings.kind_settings).system_prompt
            recipe = family.system_prompt if encoder.templates else None
            if (system_prompt := recipe if asked is None else asked) is not None:
                encoder.use_system_prompt(system_prompt)
        return encoder

    @classmethod
    def _format_notes(cls, family: Family, settings: ModelSettings, encoder: TextEncoder) -> list[str]:
        """Warns where the checkpoint cannot show the format that it was trained on, and no setting does."""
        if settings.chat_template or family.records_its_format or family.takes_only_text:
            return []
        notes = name_notes(family, all_families().values())
        if encoder.identity()["layout"] == "plain":
            notes.append(f"{_NO_TEMPLATE} {_HOW_TO_BE_SURE}")
        elif encoder.templates and not cls._asks_a_question() and family.checkpoint.saved_by_trl:
            notes.append(f"{_TRL_TEMPLATE} {_HOW_TO_BE_SURE}")
        return notes

    def load_head(self, load: HeadLoader, backbone: Backbone | None = None) -> Head:
        """Loads a head onto `backbone`, which by default is the kind's own."""
        backbone = backbone or self.backbone
        self.heads.append((backbone, head := backbone.load_head(load)))
        return head

    def encode(self, pair: Pair, options: Options) -> Encoded:
        return finish(self.encode_in_batch(pair, options))

    def encode_in_batch(self, pair: Pair, options: Options) -> Batchable[Encoded]:
        if pair.response and self.family.takes_only_text:
            raise ItemError(
                "no_chat_template",
                "this model ships no chat template; write the input as its model card does, and send text",
            )
        encoded = yield from self.encoder.encode_in_batch(pair, options)
        if pair.token_ids is not None:
            return replace(encoded, warnings=[*encoded.warnings, *self._given_ids.check(encoded.packed_ids)])
        self.require_embeddings(encoded)
        return encoded

    def require_embeddings(self, encoded: Encoded) -> None:
        """Raises ItemError for a token that the tokenizer has and the model lacks."""
        size = self._vocabulary_size
        if (
            size is not None
            and self.encoder.highest_id >= size
            and (highest := max(encoded.packed_ids)) >= size
        ):
            token = self.family.tokenizer.convert_ids_to_tokens(highest)
            raise ItemError(
                "unknown_token", f"the tokenizer has {token!r}, but the model has no embedding for it"
            )

    @cached_property
    def _given_ids(self) -> GivenIds:
        family = cast(HeadFamily, self.family)
        skips = self.skips_padding and not family.whole_classifier
        return GivenIds(family, self.encoder, family.skipped_id if skips else None)

    async def run(self, inputs: Sequence[EngineInput], call: Call) -> list[HeadOutput | ModelFault]:
        """Runs inputs that have one head. Under `per_turn`, one pass serves those that begin another."""
        if call.options.per_turn and self._reads_prefixes:
            return await run_nested(self.backbone, inputs, call)
        return await call.run(self.backbone, inputs)

    @cached_property
    def _reads_prefixes(self) -> bool:
        """Tests that a state is the same whatever follows it. Only a pass of its own gives the same bits."""
        if self.family.whole_classifier or self.backbone.info.deterministic:
            return False
        return not (obstacle_to_sharing(self.family.config) or longrope_threshold(self.family.config))

    async def pool(self, inputs: Sequence[PoolingInput], call: Call) -> list[Pooled]:
        if self.pooler is None:
            return await super().pool(inputs, call)
        return await self.pooler.pool(inputs, call)

    def compact(self, item: Item) -> int:
        return item.encoded.compact()

    def render(self, item: Item) -> RenderedInput:
        shown = rendered(item.encoded)
        return shown if shown.text else replace(shown, text=self.encoder.decode(shown.token_ids))

    async def probe(self, call: Call) -> None:
        if self.family.takes_only_text:
            all_or_raise(await self.score([self.preprocess(Pair.parse({"text": "Hi"}), call.options)], call))
        else:
            await super().probe(call)

    def identity(self) -> dict[str, Any]:
        return {
            **super().identity(),
            "checkpoint": self.family.identity(),
            "text": self.encoder.identity(),
            "max_length": self.settings.max_length,
            "dtype": self.settings.engine.dtype,
            "quantization": self.settings.engine.quantization,
            "deterministic": self.settings.engine.deterministic,
        }

    def describe(self) -> dict[str, Any]:
        chosen = {key: getattr(self.settings, key) for key in FORMAT_KEYS}
        chosen["base_model"] = self.settings.base_model
        chosen["system_prompt"] = self.settings.kind_settings.get("system_prompt")
        chosen["vocabulary"] = self.encoder.vocabulary_digest if "token_ids" in self.reads_fields else None
        return {
            **super().describe(),
            "path": self.settings.path,
            "revision": self.settings.revision,
            "layout": self.family.name,
            "max_length": self.settings.max_length,
            "engine": asdict(self.backbone.info),
            **{key: value for key, value in chosen.items() if value is not None},
            "notes": [*self.family.notes, *self._doubts, *_special_token_notes(self.encoder)],
        }


def _special_token_notes(encoder: TextEncoder) -> list[str]:
    if not (added := encoder.added_tokens()):
        return []
    return [
        f"Each input gets {' and '.join(added)} from the tokenizer. If the model was trained on its chat "
        "template's ids alone, as by TRL's RewardTrainer or open-instruct, set add_special_tokens to false."
    ]


class BatchingKind(BackboneKind[Config, Item]):
    """A backbone kind whose pairs share calls to the tokenizer, which is faster."""

    @abstractmethod
    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[Item]: ...

    @final
    def preprocess(self, pair: Pair, options: Options) -> Item:
        """Preprocesses one pair alone. Calls bypass this, so a subclass overrides `preprocess_in_batch`."""
        return finish(self.preprocess_in_batch(pair, options))


def family_of(settings: ModelSettings) -> Family:
    if settings.path is None:
        raise LoadError(f"{settings.name} needs a path: a hub name, a folder, or demo")
    kind_named = settings.kind is not None  # Its `check` refuses a language model if it needs a head.
    return open_family(
        settings.path,
        settings.revision,
        settings.layout,
        or_language_model=kind_named,
        add_special_tokens=settings.add_special_tokens,
        template_source=_template_source(settings),
        template_variables=settings.chat_template_kwargs,
        pad_token=settings.pad_token,
        base_model=settings.base_model,
    )


def _template_source(settings: ModelSettings) -> str | None:
    if settings.chat_template is None:
        return None
    if settings.chat_template == NONE:
        return ""
    return settings.template_source or read_template(settings.chat_template)


def pinned(settings: ModelSettings, family: Family) -> ModelSettings:
    """Returns the settings with nothing about the checkpoint or the hardware left to be decided."""
    return replace(
        settings,
        path=settings.path if family.checkpoint.revision else family.checkpoint.path,
        base_model=settings.base_model and family.checkpoint.base_path,
        layout=family.name,
        revision=family.checkpoint.revision,
        max_length=family.max_length(settings.max_length),
        engine=resolve_settings(settings.engine, family.config),
        digest=family.checkpoint.digest,
        template_source=_template_source(settings),
    )


def prepared_family(settings: ModelSettings) -> Family:
    family = family_of(settings)
    if family.checkpoint.digest != settings.digest:
        raise LoadError(f"the files of {settings.path} have changed since it was prepared; start again")
    return family


def engine_input(encoded: Encoded, positions: Sequence[int], head: Head) -> EngineInput:
    """Asks for the head's outputs at these positions, and lets the engine cache the prompt."""
    return EngineInput(
        encoded.packed_ids,
        positions,
        head,
        reusable=encoded.prompt_tokens,
        token_type_ids=encoded.token_type_ids,
    )


def rendered(encoded: Encoded, **details: Any) -> RenderedInput:
    return RenderedInput(encoded.text, encoded.token_ids, {**input_details(encoded), **details})


def input_details(encoded: Encoded) -> dict[str, Any]:
    return {
        "tokens": len(encoded.packed_ids),
        "truncated_tokens": encoded.truncated_tokens,
        "warnings": list(encoded.warnings),
    }

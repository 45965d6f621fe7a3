"""One model's settings, as written in a settings file or passed to `load`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.config.placement import Placement
from rewardserve.models.config.transforms import Transform, parse_transforms
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.records import Count, Must, Record, Text
from rewardserve.models.core.validation import error_context

NONE = "none"
"""The value of `chat_template` or `pad_token` that switches it off. A null would keep the default."""
FORMAT_KEYS = ("chat_template", "chat_template_kwargs", "pad_token")


@dataclass(frozen=True)
class SystemPrompt(Record):
    """A key of every kind that runs a checkpoint. Kinds that ask a question declare their own."""

    system_prompt: str | None = None
    """A system turn for conversations that have none. An empty string gives an empty turn."""


@dataclass(frozen=True)
class ModelSettings(Record):
    """A model's settings, sorted by what reads them. Users write them as one flat mapping."""

    name: Text
    """What requests, replies and metrics call the model. By default it is the path."""
    path: Text | None = None
    """A Hugging Face hub name, a folder, or `demo`."""
    kind: Text | None = None
    """The kind of reward model. By default it is the one that the checkpoint's family implies."""
    layout: Text | None = None
    """The checkpoint's family. By default it is recognised from the checkpoint's tensors."""
    revision: Text | None = None
    """A branch, tag or commit on the hub. By default it is the main branch."""
    base_model: Text | None = None
    """The hub name or folder of a LoRA adapter's base, if it is no longer where the adapter says."""
    max_length: Count | None = None
    """The longest input, in tokens. By default it is all that the model can take."""
    max_characters: Count | None = None
    """The most characters of one input that are tokenized, or given to a rule or an endpoint.

    By default it is 1,048,576, or 64 times `max_length` if that is more.
    """
    add_special_tokens: bool | None = None
    """Whether the tokenizer's BOS and EOS are added where missing. By default the family decides."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the checkpoint's chat template, or `none` to use no template."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking: false`."""
    pad_token: Text | None = None
    """The score is read at the last token that is not this one, or with `none` at the very last token.

    By default the family decides, and most take the pad token of the checkpoint's config.
    """
    novelty: Text | None = None
    """A file from `rewardserve calibrate --novelty` or `fit`. Each score then has `details.novelty`."""
    defaults: Annotated[Options, Must("options and their values")] = field(default_factory=Options)
    """The options for requests that leave them out."""
    transforms: Annotated[tuple[Transform, ...], Must("a list of transforms")] = ()
    """Fixed functions that are applied to each score, in order."""
    placement: Annotated[Placement, Must("keys and values")] | None = None
    """Gives the model replicas of its own, instead of a place in every replica."""
    engine: EngineSettings = field(default_factory=EngineSettings)
    kind_settings: Mapping[str, Any] = field(default_factory=dict)
    digest: str | None = None
    """The digest of the checkpoint's files, as `prepare` found them."""
    template_source: str | None = None
    """The text of the `chat_template` file, as `prepare` found it."""
    novelty_digest: str | None = None
    """The digest of the `novelty` file, as `prepare` found it."""

    def validate(self) -> None:
        keys = (*FORMAT_KEYS, "base_model")
        if self.path is None and (given := [key for key in keys if getattr(self, key) is not None]):
            raise LoadError(f"{given[0]} is for a model with a checkpoint, and this one has no path")
        if self.novelty is None and any(each.reads_novelty for each in self.transforms):
            raise LoadError(
                "the transform novelty_penalty needs the setting novelty; of a model that is made of others, "
                "give both to the member"
            )

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "ModelSettings":
        """Reads flat keys, and leaves any that it does not know for the kind. A null keeps its default."""
        given = {key: value for key, value in keys.items() if value is not None}
        for key in ("path", "base_model", "chat_template", "novelty"):
            if isinstance(given.get(key), os.PathLike):
                given[key] = os.fspath(given[key])
        if given.get("deterministic") in (0, 1, "true"):
            given["deterministic"] = bool(given["deterministic"])
        if given.get("prefix_cache_mb") is False:  # This is how YAML reads `off`.
            given["prefix_cache_mb"] = 0
        if "path" not in given and not ("name" in given and "kind" in given):
            raise LoadError("a model needs a path: a hub name, a folder, or demo")
        placement = given.get("placement")
        parsed = {
            "name": given.get("name", given.get("path")),
            "defaults": _parse_defaults(given.get("defaults", {})),
            "transforms": parse_transforms(given.get("transforms", ())),
            "placement": None if placement is None else Placement.parse(placement, "placement"),
            "engine": EngineSettings.pick(given),
            "kind_settings": {key: value for key, value in given.items() if key not in COMMON_KEYS},
            "digest": None,
            "template_source": None,
            "novelty_digest": None,
        }
        return cls.pick({**given, **parsed})


_NOT_KEYS = ("engine", "kind_settings", "digest", "template_source", "novelty_digest")
COMMON_KEYS = (*(name for name in ModelSettings.names() if name not in _NOT_KEYS), *EngineSettings.names())
"""The keys that every kind of model takes."""


def _parse_defaults(defaults: object) -> Options:
    if not isinstance(defaults, Mapping):
        raise LoadError(f"defaults must be options and their values, not {defaults!r}")
    with error_context("defaults"):
        return Options().choose(**defaults)

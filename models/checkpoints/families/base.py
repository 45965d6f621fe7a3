"""The base classes of checkpoint families.

A family knows how some checkpoints store a model, and the recipe by which they were trained to be read. To
add one, put a subclass with a `name` in a new file in this folder, where it is found without registering.
Give it a `signature` (or override `recognises`) if its tensors identify it, and `hub_names` if they do not.
Most subclass `StackedHead`: regression_head.py is a short example. If the model was trained on a text of its
own, override `make_encoder` to use one of text/formats.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.quantized_loading import load_saved
from rewardserve.models.config.settings import NONE
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.inputs import Head
from rewardserve.models.text import TextEncoder, make_encoder
from rewardserve.models.text.shared_backend import stop_adding_special_tokens
from rewardserve.models.text.templates.chat_template import template_sources
from rewardserve.models.text.templates.settings import with_variables

_LENGTH_WHERE_UNLIMITED = 8192


class Family:
    """A checkpoint with a causal backbone. Only `load_model` may load its weights."""

    name: ClassVar[str]
    """The value of the `layout` setting that selects this family."""
    kind: ClassVar[str]
    """The kind that the model is served as, unless the settings say otherwise."""
    signature: ClassVar[tuple[str, ...]] = ()
    """The names of tensors that, together, identify this family."""
    hub_names: ClassVar[tuple[str, ...]] = ()
    """Patterns of hub names that select this family, where its tensors do not identify it.

    In the name of a copy, a `*` stands only for a size, so list each published variant too.
    """
    priority: ClassVar[int] = 0
    """When several families recognise a checkpoint, the one with the highest priority takes it."""
    records_its_format: ClassVar[bool] = False
    """True if rewardserve trained the head, so that there is no doubt about the format of its inputs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.saved_post_processor: Any = None
        """The tokenizer's own way of adding special tokens, if `choose_special_tokens` has replaced it."""
        self._adds_special_tokens = True
        self._pad_token: str | None = None
        """The `pad_token` setting, if it differs from the recipe."""

    @classmethod
    def locate(cls, path: str, revision: str | None) -> Checkpoint:
        return Checkpoint(path, revision)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return bool(cls.signature) and all(name in checkpoint.tensors for name in cls.signature)

    def check(self) -> None:
        """Raises LoadError for whatever can be seen to be wrong before the weights are loaded."""

    def choose_template(self, source: str | None, variables: Mapping[str, Any] | None) -> None:
        """Replaces the chat template and sets its variables, for every kind. An empty source removes it."""
        if source is not None:
            self.tokenizer.chat_template = source or None
        if variables:
            self.tokenizer.chat_template = with_variables(template_sources(self.tokenizer), variables)

    def choose_pad_token(self, token: str) -> None:
        """Decides which token is skipped at the end of an input, to find where the score is read."""
        raise LoadError(f"pad_token does not apply to {self.checkpoint}, which is not read at its last token")

    def choose_special_tokens(self, asked: bool | None) -> None:
        """Decides if the tokenizer adds BOS and EOS. It alters the tokenizer, so it holds for every kind."""
        self._adds_special_tokens = self.trained_with_special_tokens if asked is None else asked
        if self._adds_special_tokens:
            return
        if self.whole_classifier and not self.tokenizer.chat_template:
            raise LoadError(f"add_special_tokens cannot be false: they frame the texts of {self.checkpoint}")
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is not None and backend.num_special_tokens_to_add(False):
            self.saved_post_processor = backend.post_processor
            stop_adding_special_tokens(self.tokenizer)

    @property
    def trained_with_special_tokens(self) -> bool:
        """Tells whether the recipe lets the tokenizer add its BOS and EOS to the template's ids."""
        return True

    @property
    def system_prompt(self) -> str | None:
        """The system turn that the recipe gives to a conversation with none. The setting overrides it."""
        return None

    @property
    def takes_only_text(self) -> bool:
        """Tells whether the prompt format of training is unknown, so that callers have to write it."""
        return False

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.checkpoint.load_config()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.checkpoint.load_tokenizer()

    @cached_property
    def pad_id(self) -> int | None:
        return getattr(self.config.get_text_config(), "pad_token_id", None)

    @property
    def whole_classifier(self) -> bool:
        """Tells whether `load_model` gives a whole classifier, with its logits as the state at position 0."""
        return False

    @property
    def head_tensors(self) -> Collection[str]:
        """The tensors that are not the backbone's."""
        return ()

    @property
    def position_limit(self) -> int | None:
        """The most tokens that the model can take, if it has a limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def kind_settings(self) -> Mapping[str, Any]:
        """The settings that the recipe gives to its kind. The user's settings override them."""
        return {}

    @property
    def notes(self) -> Sequence[str]:
        """Messages that tell a user what to know about this model."""
        return ()

    @property
    def backbone_digest(self) -> str:
        """A hash of the backbone. Models that agree on it, and on how they run, share their weights."""
        return self.checkpoint.backbone_digest

    @property
    def trained_length(self) -> int | None:
        """The default `max_length`, where the model can take more tokens than it was trained on."""
        return None

    def max_length(self, asked: int | None = None) -> int:
        limit = self.position_limit
        if asked and limit and asked > limit:
            raise LoadError(f"max_length is {asked}, but {self.checkpoint} can take at most {limit} tokens")
        return asked or min(filter(None, (limit, self.trained_length)), default=_LENGTH_WHERE_UNLIMITED)

    def identity(self) -> dict[str, Any]:
        """Returns all that the family contributes to a score, for the fingerprint."""
        return {
            "layout": self.name,
            "files": self.checkpoint.digest,
            "add_special_tokens": self._adds_special_tokens,
            **({"pad_token": self._pad_token} if self._pad_token else {}),
        }

    def load_model(self, **kwargs: Any) -> PreTrainedModel:
        return self._load(AutoModel, **kwargs)

    def make_encoder(self, max_length: int) -> TextEncoder:
        return make_encoder(self.tokenizer, max_length=max_length, text_pair=False)

    def _load(self, model_class: Any, **kwargs: Any) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        return load_saved(model_class, self.checkpoint, config, used_elsewhere=self.head_tensors, **kwargs)


class HeadFamily(Family, ABC):
    """A backbone with a trained head."""

    kind = "scalar"
    skips_padding: ClassVar[bool] = True
    """False if the score is read at the very last token, even when that is also the pad token."""
    reads_fields: ClassVar[tuple[str, ...]] = ()
    """The optional pair fields, such as `reference`, that its prompt format needs."""
    step_marker: ClassVar[str | None] = None
    """The only token at which the head's outputs mean anything, if there is one."""

    @property
    def labels(self) -> Sequence[str]:
        """A name for each of the head's outputs."""
        return ["reward"]

    @abstractmethod
    def load_head(self, device: torch.device | str) -> Head: ...

    def choose_pad_token(self, token: str) -> None:
        if self.whole_classifier:
            super().choose_pad_token(token)
        pad_id = None if token == NONE else self.tokenizer.get_vocab().get(token)
        if pad_id is None and token != NONE:
            raise LoadError(f"pad_token must be a token of {self.checkpoint}, or none, not {token!r}")
        if pad_id != self.skipped_id:
            self.skipped_id, self.pad_id, self._pad_token = pad_id, pad_id, token

    @cached_property
    def skipped_id(self) -> int | None:
        """The token that is skipped at the end of an input, to find where the score is read."""
        return self.pad_id if self.skips_padding else None

    def read_position(self, token_ids: Sequence[int]) -> int:
        """Returns the position at which a whole input's score is read."""
        return last_unpadded(token_ids, self.skipped_id)


def linear_head(weight: Tensor, bias: Tensor | None = None) -> Head:
    return lambda states, next_ids: linear(states, weight, bias)


def last_unpadded(token_ids: Sequence[int], pad_id: int | None) -> int:
    """Finds the last token that is not the pad, where transformers' decoder classifiers are read."""
    return next((at for at in reversed(range(len(token_ids))) if token_ids[at] != pad_id), 0)

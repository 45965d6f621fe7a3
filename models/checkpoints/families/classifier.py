"""transformers' own sequence classifiers, and their head on decoders for which it has no such class."""

import copy
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.families.base import HeadFamily, linear_head
from rewardserve.models.checkpoints.families.names import is_named, may_be_copy
from rewardserve.models.checkpoints.lora import LoraCheckpoint
from rewardserve.models.checkpoints.pretrained import build_skeleton, unknown_tensors
from rewardserve.models.checkpoints.tensors import name_some
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.architectures import looks_both_ways
from rewardserve.models.engine.inputs import Head, raw_states
from rewardserve.models.text import TextEncoder, make_encoder
from rewardserve.models.text.formats.base import PromptFormat
from rewardserve.models.text.formats.chat import ChatFormat
from rewardserve.models.text.formats.no_system import NoSystemFormat
from rewardserve.models.text.templates.chat_template import template_sources
from rewardserve.models.text.tokenizer import SafeTokenizer

_DECODER_HEAD = "score.weight"
_SKYWORK_V02_PATH = "*/skywork-reward-*-v0.2"
_TEMPLATE_IDS_ALONE = (
    "Skywork/Skywork-Reward-*-v0.2",
    "allenai/Llama-3.1-Tulu-3-*-RM",
    "allenai/OLMo-2-*-RM",
    *(f"allenai/*{stage}-RM-RB2" for stage in ("", "-Base", "-Instruct")),
    *(f"allenai/Llama-3.1-Tulu-3-*-{stage}-RM-RB2" for stage in ("SFT", "DPO", "RL")),
)
_SKYWORK_V2 = ("Skywork/Skywork-Reward-V2-*",)
_SKYWORK_V2_LENGTH = 16_384
_QWEN3_32B_WIDTH = 5120
_LLAMA3_VOCABULARY = 128_256  # Every GRM is built on Llama 3, or on Gemma, which has more tokens.
_NO_LIMIT = 10**9  # Tokenizers with no limit state a huge one.


class Classifier(HeadFamily):
    """A decoder or encoder classifier, read exactly as transformers reads it."""

    name = "classifier"
    priority = -1  # Other families add to these tensors, or share them and are read differently.

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        family = cls(checkpoint)
        return not (family.tensor_fault() or family.foreign_class())

    def check(self) -> None:
        if fault := self.tensor_fault():
            raise LoadError(fault)
        for name in self.head_tensors:
            self.checkpoint.head_tensor(name, "cpu")
        if not self.whole_classifier:
            shape, width = self.checkpoint.tensors[_DECODER_HEAD].shape, self._head_shapes[_DECODER_HEAD][1]
            if shape[1:] != (width,):
                raise LoadError(f"{self.checkpoint} has a head of shape {shape} for states of width {width}")

    def tensor_fault(self) -> str | None:
        stored = self.checkpoint.tensors
        if not (self._has_stock_class or self._is_causal_decoder):
            return f"{self.checkpoint} is a {self._saved_config.model_type} model with no known reward head"
        missing = [name for name in self.head_tensors if name not in stored]
        unknown = unknown_tensors(self.checkpoint, self._skeleton, self.head_tensors)
        faults = []
        if missing:
            faults.append(f"has no trained reward head: it lacks {name_some(missing)}")
        if unknown:
            faults.append(f"has tensors that were not understood: {name_some(unknown)}")
        return f"{self.checkpoint} {'; and it '.join(faults)}" if faults else None

    def foreign_class(self) -> str | None:
        """Names the class that saved the checkpoint, if it may read the head at another token."""
        stock_name = None
        if not self._has_stock_class:
            stock_name = type(self._skeleton).__name__.removesuffix("Model").removesuffix("Text")
        for name in self.checkpoint.raw_config.get("architectures") or ():
            as_stock = name in (f"{stock_name}{part}ForSequenceClassification" for part in ("", "Text"))
            if name.endswith("ForTokenClassification") or not (as_stock or hasattr(transformers, name)):
                return str(name)
        return None

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The saved config with the head's true number of outputs, which many configs leave out."""
        config = copy.deepcopy(self._saved_config)
        outputs = self.checkpoint.tensors[self.head_tensors[-1]].shape[0]
        if config.num_labels != outputs:
            config.num_labels = outputs
        return config

    @property
    def labels(self) -> Sequence[str]:
        return [str(label) for _, label in sorted((self.config.id2label or {}).items())]

    @property
    def head_tensors(self) -> Sequence[str]:
        return list(self._head_shapes)

    @cached_property
    def whole_classifier(self) -> bool:
        return not (self._is_causal_decoder and self.head_tensors == [_DECODER_HEAD])

    @property
    def trained_with_special_tokens(self) -> bool:
        if fnmatchcase(self.checkpoint.path.lower(), _SKYWORK_V02_PATH):
            return False
        # Where the tokenizer adds nothing, the choice would change the fingerprint and no score.
        named = is_named(self.checkpoint, _TEMPLATE_IDS_ALONE)
        return not (named and self.tokenizer.num_special_tokens_to_add())

    @property
    def notes(self) -> Sequence[str]:
        return [*self._pad_notes(), *self._length_notes(), *self._copy_notes()]

    @property
    def position_limit(self) -> int | None:
        if self._has_only_relative_positions:
            return None
        limit = super().position_limit
        if limit is None or limit < 1:
            stated = self.tokenizer.model_max_length
            return int(stated) if stated < _NO_LIMIT else None
        # RoBERTa and its kin number their positions from just past the pad id.
        table = getattr(getattr(self._skeleton.base_model, "embeddings", None), "position_embeddings", None)
        pad_id: int | None = getattr(table, "padding_idx", None)
        return limit if pad_id is None else limit - pad_id - 1

    def load_model(self, **kwargs: Any) -> PreTrainedModel:
        model_class = AutoModelForSequenceClassification if self.whole_classifier else AutoModel
        return self._load(model_class, **kwargs)

    def load_head(self, device: torch.device | str) -> Head:
        if self.whole_classifier:
            return raw_states
        return linear_head(self.checkpoint.head_tensor(_DECODER_HEAD, device))

    def read_position(self, token_ids: Sequence[int]) -> int:
        return 0 if self.whole_classifier else super().read_position(token_ids)

    def make_encoder(self, max_length: int) -> TextEncoder:
        if not self.tokenizer.chat_template:
            return make_encoder(self.tokenizer, max_length=max_length, text_pair=self.whole_classifier)
        safe_tokenizer = SafeTokenizer(self.tokenizer, template_sources(self.tokenizer))
        return TextEncoder(safe_tokenizer, self.chat_format(safe_tokenizer), max_length)

    def chat_format(self, safe_tokenizer: SafeTokenizer) -> PromptFormat:
        """Returns the prompt format to use if there is a chat template."""
        return (NoSystemFormat if self._is_skywork_v2 else ChatFormat)(safe_tokenizer)

    @property
    def _is_skywork_v2(self) -> bool:
        # A head that was fitted on it has a training of its own.
        return type(self) is Classifier and is_named(self.checkpoint, _SKYWORK_V2)

    @property
    def _has_only_relative_positions(self) -> bool:
        """Tests for DeBERTa-v3, whose `max_position_embeddings` is only the length of its training."""
        config = self._saved_config
        return getattr(config, "relative_attention", False) and not getattr(
            config, "position_biased_input", True
        )

    @property
    def trained_length(self) -> int | None:
        if self._has_only_relative_positions:
            return int(self._saved_config.max_position_embeddings)
        if self._is_skywork_v2 and (self.position_limit or _NO_LIMIT) > _SKYWORK_V2_LENGTH:
            return _SKYWORK_V2_LENGTH
        return None

    def _length_notes(self) -> Iterator[str]:
        if self.trained_length:
            yield (
                f"It was trained on at most {self.trained_length:,} tokens, the default max_length. "
                "You can set a higher one, but its scores for longer inputs are less sure."
            )

    def _pad_notes(self) -> Iterator[str]:
        if self.skipped_id is not None or self._pad_token:
            return
        if isinstance(self.checkpoint, LoraCheckpoint):
            yield (
                "Neither the adapter nor its base has a pad token, so the score is read at the very last "
                "token. If training padded with EOS, it read before a final EOS: save its tokenizer beside "
                "the adapter."
            )
        elif (
            not self.whole_classifier
            and (pad := self.tokenizer.pad_token)
            and pad == self.tokenizer.eos_token
        ):
            yield (
                "Its config has no pad token, so the score is read at the very last token. If training "
                f"padded as its tokenizer does, it read before a final EOS: set pad_token to {pad}."
            )

    def _copy_notes(self) -> Iterator[str]:
        """Names the published models that have these tensors and another recipe, if this may be one."""
        known = is_named(self.checkpoint, (*_SKYWORK_V2, *_TEMPLATE_IDS_ALONE))
        if type(self) is not Classifier or known or not may_be_copy(self.checkpoint):
            return
        config = self._saved_config
        if config.model_type == "qwen2":
            yield "If this is a copy of AceMath-RM, set layout to acemath."
        if config.model_type == "qwen3" and config.hidden_size == _QWEN3_32B_WIDTH:
            yield "If this is a copy of Qwen-3-Nemotron-32B-Reward, set layout to qwen3-nemotron."
        if config.model_type in ("llama", "gemma", "gemma2") and config.vocab_size >= _LLAMA3_VOCABULARY:
            yield "If this is a copy of a GRM, set layout to grm-classifier."
        if config.model_type in ("llama", "qwen3") and config.max_position_embeddings > _SKYWORK_V2_LENGTH:
            yield (
                f"If this is a copy of Skywork-Reward-V2, set max_length to {_SKYWORK_V2_LENGTH} and send no "
                "system prompt, as its authors advise."
            )

    @cached_property
    def _saved_config(self) -> PreTrainedConfig:
        return self.checkpoint.load_config()

    @property
    def _has_stock_class(self) -> bool:
        return self._saved_config.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    @property
    def _is_causal_decoder(self) -> bool:
        text = self._saved_config.get_text_config()
        generates = text.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return generates and not (self._saved_config.is_encoder_decoder or looks_both_ways(text))

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        model_class = AutoModelForSequenceClassification if self._has_stock_class else AutoModel
        return build_skeleton(model_class, self._saved_config, self.checkpoint)

    @cached_property
    def _head_shapes(self) -> dict[str, torch.Size]:
        if not self._has_stock_class:
            width = self._saved_config.get_text_config().hidden_size
            return {_DECODER_HEAD: torch.Size([1, width])}
        backbone = {id(weight) for weight in self._skeleton.base_model.parameters()}
        weights = self._skeleton.named_parameters()
        return {name: weight.shape for name, weight in weights if id(weight) not in backbone}


class NamedClassifier(Classifier):
    """A classifier with a recipe of its own. Its tensors are any classifier's, so only a name chooses it."""

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return False


def explain_refusal(checkpoint: Checkpoint) -> str:
    """Says why a checkpoint that no family recognises is not an ordinary classifier either."""
    family = Classifier(checkpoint)
    return family.tensor_fault() or (
        f"{checkpoint} has a sequence classifier's tensors but was saved by {family.foreign_class()}, "
        "which may read them differently; to read it as transformers would, set layout to classifier"
    )

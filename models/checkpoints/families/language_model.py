"""Causal language models, whose own output layer serves as the head."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.names import resembles
from rewardserve.models.checkpoints.pretrained import build_skeleton, unknown_tensors
from rewardserve.models.checkpoints.tensors import name_some
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.inputs import Head
from rewardserve.models.engine.weights.adapters import attach
from rewardserve.models.text.templates.chat_template import template_sources

_OTHER_SCALINGS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "logits_soft_cap")
_ONLY_MULTIMODAL = ("mistral3",)  # Unlike Gemma 3 and Qwen3.5, they are not listed as causal models.
_JUDGES_WITH_OWN_WORDING = ("prometheus-eval/prometheus-*", "gaotang/RM-R1-*")


class LanguageModel(Family):
    """A plain language model. It is never recognised unasked, so it cannot pass for a reward model."""

    name = "language-model"
    kind = "scalar"  # That kind refuses a model with no head, so the settings have to name another.

    def check(self) -> None:
        if fault := self.tensor_fault():
            raise LoadError(fault)

    def tensor_fault(self) -> str | None:
        if self.config.model_type not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_ONLY_MULTIMODAL):
            return f"{self.checkpoint} is a {self.config.model_type} model, not a causal language model"
        if self._output_name is None:
            return f"{self.checkpoint} is not a language model: it lacks {self._output_layer}.weight"
        heads = {*self.head_tensors, *self._skeleton.state_dict()}
        if unknown := unknown_tensors(self.checkpoint, self._skeleton, heads):
            return f"{self.checkpoint} has tensors that were not understood: {name_some(unknown)}"
        return None

    @property
    def head_tensors(self) -> Collection[str]:
        """The output layer, unless it is in a side file, where transformers would not find it."""
        return {f"{self._output_layer}.{part}" for part in ("weight", "bias")} - self.checkpoint.side_tensors

    @property
    def notes(self) -> Sequence[str]:
        if not resembles(self.checkpoint, _JUDGES_WITH_OWN_WORDING):
            return ()
        return [
            "This judge was trained on its authors' own question and form of verdict, which are not built "
            "in. Set prompt_template, system_prompt and pattern as its model card has them."
        ]

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The chat templates through which a question is put. A base model has none."""
        return template_sources(self.tokenizer)

    def output_weight(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Loads the output layer [vocabulary, width]. Logits also need `output_bias` and `finish_logits`."""
        return self.checkpoint.head_tensor(str(self._output_name), "cpu").to(device, dtype)

    def output_bias(self, device: torch.device | str) -> Tensor | None:
        name = f"{self._output_layer}.bias"
        return self.checkpoint.head_tensor(name, device) if name in self.checkpoint.tensors else None

    def finish_logits(self, logits: Tensor) -> Tensor:
        """Applies the scaling or soft cap that the architecture has after its output layer."""
        scale, cap = self._scale_and_cap
        logits = logits if scale == 1 else logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    def token_head(self, token_ids: Sequence[int], device: torch.device | str) -> Head:
        """Returns a head that gives the logits of these tokens alone, in float32."""
        rows, bias = list(token_ids), self.output_bias(device)
        self.finish_logits(torch.zeros(1))  # An unknown scaling should stop the start.
        weight = self.checkpoint.head_tensor(str(self._output_name), device, rows)
        bias = None if bias is None else bias[rows]
        return lambda states, next_ids: self.finish_logits(linear(states, weight, bias))

    def token_id(self, token: str | int) -> int:
        """Finds the id of a token that a setting gives as its text or its id."""
        ids = self.tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else [token]
        if len(ids) != 1:
            tokens = self.tokenizer.convert_ids_to_tokens(ids)
            raise LoadError(f"{token!r} must be one token, but {self.checkpoint} reads it as {tokens}")
        if type(ids[0]) is not int or not 0 <= ids[0] < self.config.get_text_config().vocab_size:
            raise LoadError(f"{self.checkpoint} has no token {token!r}")
        return ids[0]

    def load_language_model(self, **kwargs: Any) -> PreTrainedModel:
        """Loads the model with its output layer, for generating text."""
        model = self._load(self._model_class, **kwargs)
        if adapter := self.checkpoint.load_adapter():
            attach(adapter, model.base_model)
        return model

    @cached_property
    def _scale_and_cap(self) -> tuple[float, float | None]:
        config = self.config.get_text_config()
        if config.model_type.startswith("cohere"):
            return config.logit_scale, None
        if config.model_type.startswith("granite"):
            return 1 / config.logits_scaling, None
        if odd := [key for key in _OTHER_SCALINGS if getattr(config, key, None) not in (None, 1)]:
            raise LoadError(f"{self.checkpoint} scales its logits by {odd[0]}, which is not supported")
        return 1.0, getattr(config, "final_logit_softcapping", None)

    @property
    def _model_class(self) -> Any:
        multimodal = self.config.model_type in _ONLY_MULTIMODAL
        return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        return build_skeleton(self._model_class, self.config, self.checkpoint)

    @cached_property
    def _output_layer(self) -> str:
        if "embed_out.weight" in self.checkpoint.tensors:  # transformers renames Pythia's as it loads.
            return "embed_out"
        return self._name_of(self._skeleton.get_output_embeddings())

    @cached_property
    def _output_name(self) -> str | None:
        """The name of the stored output layer, or else of the embeddings to which it is tied."""
        if "." in self._output_layer:  # It follows other layers, as in BERT, or is part of the backbone.
            return None
        layers = [self._output_layer]
        if getattr(self.config, "tie_word_embeddings", False):
            layers.append(self._name_of(self._skeleton.get_input_embeddings()).rpartition(".")[2])
        endings = [f".{layer}.weight" for layer in layers]
        stored = self.checkpoint.tensors
        return next((name for ending in endings for name in stored if f".{name}".endswith(ending)), None)

    def _name_of(self, layer: object) -> str:
        return next((name for name, each in self._skeleton.named_modules() if each is layer), "lm_head")

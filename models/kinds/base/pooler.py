"""Reads a kind's head for pooling inputs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rewardserve.models.checkpoints.families.base import HeadFamily
from rewardserve.models.config.settings import NONE, ModelSettings
from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pooling import HeadInfo, Pooled, PoolingInput, Positions
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.inputs import EngineInput, Head
from rewardserve.models.kinds.base.kind import all_or_raise
from rewardserve.models.runtime.call import Call
from rewardserve.models.text.limit import Limit
from rewardserve.models.text.verbatim import Joining, VerbatimEncoder
from rewardserve.models.text.verbatim_chat import VerbatimChat

_PER_TOKEN_CLASSES = ("ForTokenClassification", "ForRewardModel", "ForProcessRewardModel")


class Pooler:
    """Gives a head's logits, at the very last token or at each one."""

    def __init__(
        self,
        family: HeadFamily,
        settings: ModelSettings,
        backbone: Backbone,
        head: Head,
        *,
        only_log_odds: bool = False,
    ) -> None:
        """With `only_log_odds`, `head` gives the difference between the checkpoint's two logits."""
        self._family, self._settings, self._backbone, self._head = family, settings, backbone, head
        self._limit = Limit.of(family.max_length(settings.max_length), settings.max_characters)
        self._config: dict[str, Any] = family.checkpoint.raw_config
        saved = self._config.get("sentence_transformers") or {}
        self._info = HeadInfo(
            labels=["faulty", "sound"] if only_log_odds else list(family.labels),
            problem_type=self._config.get("problem_type"),
            activation=saved.get("activation_fn") or self._config.get("sbert_ce_default_activation_function"),
            only_log_odds=only_log_odds,
        )

    async def pool(self, inputs: Sequence[PoolingInput], call: Call) -> list[Pooled]:
        """Raises ScoringError if an input fails. A bad one does so before anything is run."""
        encoded = all_or_raise(await call.tokenize(self._encode, inputs))
        outputs = all_or_raise(await call.run(self._backbone, [sequence for sequence, _ in encoded]))
        return [
            Pooled(self._logits(output), self._is_per_token(given.positions), self._info, details)
            for given, (_, details), output in zip(inputs, encoded, outputs, strict=True)
        ]

    @cached_property
    def _encoder(self) -> VerbatimEncoder:
        """It is built on first use, as it holds another copy of the tokenizer."""
        family = self._family
        chat = VerbatimChat(family.tokenizer, self._settings.chat_template_kwargs or {})
        return VerbatimEncoder(
            family.tokenizer, family.saved_post_processor, self._limit, chat, self._joining()
        )

    def _joining(self) -> Joining:
        """Follows vLLM, which gives a query and a document only to a template that its user chose."""
        if self._settings.chat_template not in (None, NONE):
            return "template"
        separates = self._config.get("use_pad_token", self._config.get("use_sep_token"))
        return "nothing" if separates is False else "pair"

    def _encode(self, given: PoolingInput) -> tuple[EngineInput, dict[str, Any]]:
        family, encoded = self._family, self._encoder.encode(given)
        ids = np.asarray(encoded.token_ids)
        if (highest := ids.max()) >= (size := family.config.get_text_config().vocab_size):
            raise ItemError(
                "unknown_token", f"the token id {highest} is outside the model's vocabulary of {size}"
            )
        takes_types = family.whole_classifier and "token_type_ids" in family.tokenizer.model_input_names
        sequence = EngineInput(
            ids,
            self._positions(ids, given.positions),
            self._head,
            token_type_ids=encoded.token_type_ids if takes_types else None,
        )
        return sequence, {"tokens": len(ids), "truncated_tokens": encoded.truncated_tokens}

    def _is_per_token(self, positions: Positions) -> bool:
        classes = self._config.get("architectures") or ()
        return positions == "each" or (
            positions == "usual" and any(each.endswith(_PER_TOKEN_CLASSES) for each in classes)
        )

    def _positions(self, ids: Any, positions: Positions) -> Sequence[int]:
        marker = self._family.step_marker
        if not self._is_per_token(positions):
            if marker and ids[-1] != self._family.tokenizer.convert_tokens_to_ids(marker):
                problem = f"the input does not end in {marker}, at which this model judges a step"
                raise ItemError("invalid_pair", f"{problem}; /pooling gives an output for each one")
            return [0 if self._family.whole_classifier else len(ids) - 1]
        if self._family.whole_classifier:
            raise ItemError(
                "unsupported", "this model reads a text only as a whole, and has no output for each token"
            )
        if marker is None:
            return range(len(ids))
        if not (
            steps := np.flatnonzero(ids == self._family.tokenizer.convert_tokens_to_ids(marker)).tolist()
        ):
            raise ItemError("invalid_pair", f"the input has no {marker}, at which this model judges a step")
        return list(steps)

    def _logits(self, output: Any) -> Any:
        if self._info.only_log_odds:
            return np.hstack([np.zeros_like(output), output])
        return output[:, : len(self._info.labels)]

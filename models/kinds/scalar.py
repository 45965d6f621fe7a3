"""The scalar kind: one number for a whole response, from a trained head."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, cast

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families.base import Family, HeadFamily
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options, OptionSet
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Record
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.kinds.base.backbone_kind import BatchingKind, engine_input, input_details
from rewardserve.models.kinds.base.kind import Config, Reward, all_or_raise, sigmoid
from rewardserve.models.kinds.base.pooler import Pooler
from rewardserve.models.kinds.base.score_head import ScoreHeadKind
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded
from rewardserve.models.text.batching import Batchable


@dataclass(frozen=True)
class ScalarSettings(Record):
    label: int | str | None = None
    """Which of the head's outputs is the reward, by index or name. It is needed if there are several."""
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    """Turns the output into a probability. Ranking still goes by the logit, or by the label's log-odds."""


@dataclass(frozen=True)
class ScalarOptions(OptionSet):
    per_token: bool | None = None
    """Also gives a value for each token of the response, or for each of a pair's `token_ids`."""


@dataclass(frozen=True)
class ScalarItem:
    encoded: Encoded
    input: EngineInput
    """The score is read at the last of its positions."""


@dataclass(frozen=True)
class PerTokenItem(ScalarItem):
    """An item that is also read at each token that gets a value."""

    offsets: list[list[int]] | None
    """The character span of each such token, unless the pair came as ids."""


class HeadKind(BatchingKind[Config, ScalarItem], ScoreHeadKind[Config, ScalarItem]):
    """Reads the checkpoint's head once for each pair."""

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        family = cast(HeadFamily, self.family)
        self.pooler = Pooler(family, settings, self.backbone, self.load_score_head(family.load_head))
        self._read_position = family.read_position
        self.reads_fields += (*family.reads_fields, "token_ids")

    async def probe(self, call: Call) -> None:
        if "reference" not in self.reads_fields:
            return await super().probe(call)
        pair = replace(Pair.parse(("Hi", "Hi")), reference="Hi")
        all_or_raise(await self.score([self.preprocess(pair, call.options)], call))

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[ScalarItem]:
        encoded = yield from self.encode_in_batch(pair, options)
        return ScalarItem(encoded, self._input(encoded))

    async def score(self, items: Sequence[ScalarItem], call: Call) -> list[Reward | ItemError]:
        outputs = await self.run([item.input for item in items], call)
        return self.reduce_outputs(self._reduce, items, outputs)

    def _input(self, encoded: Encoded, also: Sequence[int] = ()) -> EngineInput:
        """Asks for the head's outputs at the positions in `also`, and then where the score is read."""
        return engine_input(encoded, [*also, self._read_position(encoded.packed_ids)], self._head)

    def _reduce(self, item: ScalarItem, outputs: NDArray[np.float32]) -> Reward:
        return self._reward(outputs[-1], item.encoded)

    @abstractmethod
    def _reward(self, logits: NDArray[np.float32], encoded: Encoded) -> Reward: ...


class Scalar(HeadKind[ScalarSettings]):
    name = "scalar"
    Settings = ScalarSettings
    OwnOptions = ScalarOptions

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        self._output = _output_index(cast(HeadFamily, self.family), self.config.label)
        if self.family.whole_classifier:  # It gives no output for single tokens.
            self.takes_options = tuple(name for name in self.takes_options if name != "per_token")

    @classmethod
    def check(cls, family: Family, config: ScalarSettings) -> None:
        if not isinstance(family, HeadFamily):
            raise LoadError(f"{family.checkpoint} has no trained reward head, which a scalar model needs")
        if family.reads_fields and cls.name != family.kind:
            raise LoadError(
                f"{family.checkpoint} needs a {family.reads_fields[0]}, so its kind must be scalar"
            )
        _output_index(family, config.label)
        if config.activation == "softmax" and len(family.labels) == 1:
            raise LoadError(f"{family.checkpoint} has one output, whose softmax is always 1; try sigmoid")

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[ScalarItem]:
        if not options.per_token:
            return (yield from super().preprocess_in_batch(pair, options))
        encoded = yield from self.encode_in_batch(pair, options)
        length = len(encoded.packed_ids)
        if pair.token_ids is not None:
            return PerTokenItem(encoded, self._input(encoded, range(length)), None)
        ends, start = self.encoder.token_ends(encoded), encoded.written.response_start
        first, skipped = bisect_right(ends, start), encoded.written.response_skipped
        bounds = [skipped, *(end - start + skipped for end in ends[first:])]
        encoded = replace(encoded, warnings=[*encoded.warnings, *self._offset_warnings(pair, options)])
        offsets = [list(span) for span in pairwise(bounds)]
        return PerTokenItem(encoded, self._input(encoded, range(first, length)), offsets)

    def _offset_warnings(self, pair: Pair, options: Options) -> list[str]:
        written = "token_offsets are in the response as the model reads it, with any closing tokens"
        return [written] if pair.response else []

    def _reduce(self, item: ScalarItem, outputs: NDArray[np.float32]) -> Reward:
        reward = super()._reduce(item, outputs)
        if not isinstance(item, PerTokenItem):
            return reward
        values = [self._reward(row, item.encoded).score for row in outputs[:-1]]
        offsets = {} if item.offsets is None else {"token_offsets": item.offsets}
        return replace(reward, details={**reward.details, "token_values": values, **offsets})

    def _reward(self, logits: NDArray[np.float32], encoded: Encoded) -> Reward:
        raw, details = float(logits[self._output]), input_details(encoded)
        if self.config.activation == "none":
            return Reward(raw, raw, details)
        if self.config.activation == "softmax":
            # The label's log-odds: their sigmoid is its softmax, and unlike its logit they rank as that does.
            raw -= float(np.logaddexp.reduce(np.delete(logits, self._output), dtype=np.float64))
        return Reward(sigmoid(raw), raw, {**details, "raw": raw})


def _output_index(family: HeadFamily, label: int | str | None) -> int:
    labels = list(family.labels)
    if label is None and len(labels) == 1:
        return 0
    if isinstance(label, str) and label in labels:
        return labels.index(label)
    if type(label) is int and 0 <= label < len(labels):
        return label
    listed = ", ".join(f"{index} ({name})" for index, name in enumerate(labels))
    problem = f"has {len(labels)} outputs" if label is None else f"has no label {label!r}"
    raise LoadError(f"{family.checkpoint} {problem}; set label to the one that is the reward: {listed}")

"""The value kind: how well a response is expected to end, from what has been written of it so far."""

from collections.abc import Sequence

from rewardserve.models.checkpoints.families.base import Family, HeadFamily
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.kinds.scalar import Scalar, ScalarSettings
from rewardserve.models.text import Encoded, TextEncoder, reasoning
from rewardserve.models.text.formats.rollout import RolloutFormat


class Value(Scalar):
    name = "value"
    skips_padding = False

    @classmethod
    def check(cls, family: Family, config: ScalarSettings) -> None:
        if not isinstance(family, HeadFamily):
            raise LoadError(f"{family.checkpoint} has no head that gives a value for any token")
        if family.whole_classifier:
            raise LoadError(f"{family.checkpoint} reads a text only as a whole; a value model must be causal")
        super().check(family, config)

    @classmethod
    def make_encoder(cls, family: Family, config: ScalarSettings, max_length: int) -> TextEncoder:
        rollout = RolloutFormat(family.tokenizer, closes=False)
        return TextEncoder(rollout.safe_tokenizer, rollout, max_length)

    def _input(self, encoded: Encoded, also: Sequence[int] = ()) -> EngineInput:
        # The whole input is reusable, since the next call is likely to continue it.
        return EngineInput(encoded.packed_ids, [*also, len(encoded.packed_ids) - 1], self._head)

    def _offset_warnings(self, pair: Pair, options: Options) -> list[str]:
        if pair.text is not None:
            return []
        if len(pair.response) > 1:
            return ["token_offsets are in the response's messages as the chat template wrote them"]
        kept = reasoning.stripped(pair)[0] if options.reasoning == "strip" else pair
        if reasoning.inlined(kept.response[0])["content"] == pair.response[0]["content"]:
            return []
        return [f"token_offsets are in the response as reasoning={options.reasoning} left it"]

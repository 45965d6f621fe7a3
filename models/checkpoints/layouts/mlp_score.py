"""Qwen2.5-Math-RM and its look-alikes, such as INF-ORM: a `score` of two layers and one output."""

from collections.abc import Sequence

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.layouts.base import last_unpadded
from rewardserve.models.checkpoints.layouts.stacked_head import StackedHead
from rewardserve.models.checkpoints.stacked import Stack
from rewardserve.models.text import TextEncoder
from rewardserve.models.text.layouts.default_system import DefaultSystemLayout

_MATH_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


class MlpScore(StackedHead):
    name = "mlp-score"

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        last = checkpoint.tensors.get("score.2.weight")
        return last is not None and last.shape[:1] == (1,)

    @property
    def stack(self) -> Stack:
        return Stack(self.checkpoint, ["score.0", "score.2"], biased=True)

    def read_position(self, token_ids: Sequence[int]) -> int:
        return last_unpadded(token_ids, self.pad_id)


class QwenMathRm(MlpScore):
    """Chosen by name, since models that were never trained with this system prompt have the same tensors."""

    name = "qwen-math-rm"
    paths = ("Qwen/Qwen2.5-Math-RM-*",)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return False

    def make_encoder(self, max_length: int) -> TextEncoder:
        return self.encoder_for(DefaultSystemLayout, max_length, _MATH_SYSTEM)

"""The Qwen2.5-Math-PRM process reward models."""

from typing import ClassVar

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.families.mlp_score import QWEN_MATH_SYSTEM
from rewardserve.models.checkpoints.families.stepwise import StepHeadFamily
from rewardserve.models.text.formats.marked_steps import MarkedStepsFormat


class QwenPrm(StepHeadFamily):
    """A head of two layers, read at a special token after each step."""

    name = "qwen-math-prm"
    separator = "\n\n"
    layers = ("score.0", "score.2")
    outputs = 2
    step_marker: ClassVar[str] = "<extra_0>"

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        last = checkpoint.tensors.get("score.2.weight")
        return "score.0.weight" in checkpoint.tensors and last is not None and last.shape[:1] == (2,)

    def steps_format(self, separator: str) -> MarkedStepsFormat:
        return MarkedStepsFormat(self.tokenizer, self.step_marker, QWEN_MATH_SYSTEM)

"""The settings of the trainers' own routes."""

from dataclasses import dataclass

from rewardserve.serve.setting import setting


@dataclass(frozen=True)
class TrainerSettings:
    policy_tokenizer: str | None = setting(None, str, "the tokenizer whose template trainers' text is in")

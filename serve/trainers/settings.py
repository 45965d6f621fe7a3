"""The settings of the trainers' own routes."""

from dataclasses import dataclass

from rewardserve.models.keys import require, require_choice
from rewardserve.serve.setting import setting


@dataclass(frozen=True)
class TrainerSettings:
    policy_tokenizer: str | None = setting(None, str, "the tokenizer whose template trainers' text is in")
    policy_prompts: str = setting("chat", str, "chat, or plain for a run that applies no chat template")

    def __post_init__(self) -> None:
        require_choice(self, "policy_prompts", ("chat", "plain"))
        require(self, "policy_tokenizer", self.policy_tokenizer != "", "a hub name or a folder")
        needed = self.policy_prompts == "plain"
        require(self, "policy_tokenizer", bool(self.policy_tokenizer) or not needed, "set for plain prompts")

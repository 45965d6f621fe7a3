"""Loads what reads the trainers' text."""

from rewardserve.models.checkpoints.policy import load_policy_tokenizer
from rewardserve.models.keys import blaming
from rewardserve.models.text.policy.reader import PolicyReader
from rewardserve.serve.trainers.settings import TrainerSettings


def load_policy(settings: TrainerSettings) -> PolicyReader | None:
    """Raises LoadError for a tokenizer whose template cannot be read back."""
    if settings.policy_tokenizer is None:
        return None
    with blaming(f"policy_tokenizer {settings.policy_tokenizer}"):
        tokenizer, stop_ids = load_policy_tokenizer(settings.policy_tokenizer)
        return PolicyReader(tokenizer, stop_ids, templated=settings.policy_prompts == "chat")

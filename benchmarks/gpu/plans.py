"""What is sent over HTTP for each shape, and the targets that it is held to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

CHAT, LONG = "best_of_n", "long_prompt"
ROLLOUT_TOKENS = {"8k_rollout": 7800, "32k_rollout": 31_800}
"""Generated workloads of one long response to a short prompt."""
MAX_LENGTH = 32_768
ONE_CALLER = "one-caller"
ONE_CALLER_PAIRS = 100
ADDED_MS_TARGET = 2.0


@dataclass(frozen=True)
class Case:
    """A workload, and the way that it is divided into calls."""

    workload: str
    one_pair_calls: bool
    """Otherwise a call holds a prompt's 16 responses."""


CASES = {
    "chat-groups": Case(CHAT, one_pair_calls=False),
    "chat-pairs": Case(CHAT, one_pair_calls=True),
    "long-groups": Case(LONG, one_pair_calls=False),
    "long-pairs": Case(LONG, one_pair_calls=True),
    **{name.replace("_", "-"): Case(name, one_pair_calls=True) for name in ROLLOUT_TOKENS},
    ONE_CALLER: Case(CHAT, one_pair_calls=True),
}


@dataclass(frozen=True)
class Plan:
    """The size of the rounds and the speed targets for one model shape."""

    groups: Mapping[str, int]
    """Prompts in a round, by workload: about five seconds of an H200's work."""
    share_in_groups: float | None = None
    """The target, of the engine's rate alone."""
    share_in_pairs: float | None = None
    times_vllm: Mapping[str, float] = field(default_factory=dict)
    """The target, by workload."""

    def share_target(self, case: Case) -> float | None:
        return self.share_in_pairs if case.one_pair_calls else self.share_in_groups


def _rollouts(*counts: int) -> dict[str, int]:
    return dict(zip(ROLLOUT_TOKENS, counts, strict=True))


_NO_SLOWER = dict.fromkeys(ROLLOUT_TOKENS, 1.0)
PLANS = {
    "qwen3-0.6b": Plan(
        {CHAT: 512, LONG: 1024} | _rollouts(96, 12), 0.85, 0.70, {CHAT: 1.5, LONG: 1.5} | _NO_SLOWER
    ),
    "llama-3.1-8b": Plan(
        {CHAT: 64, LONG: 128} | _rollouts(20, 4), 0.97, 0.97, {CHAT: 1.1, LONG: 1.3} | _NO_SLOWER
    ),
    "tiny": Plan({CHAT: 8, LONG: 8} | _rollouts(2, 2)),
}

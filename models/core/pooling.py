"""The inputs and results of pooling: a head's outputs for a sequence that is taken exactly as it was sent.

Pooling applies no recipe, activation or transform, so that it can stand in for another server.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.core.results import Result


@dataclass(frozen=True)
class Chat:
    """Messages, to be written by the chat template with these variables."""

    messages: Sequence[Any]
    variables: Mapping[str, Any] = field(default_factory=dict)


class QueryAndDocument(NamedTuple):
    """Two texts to be joined as vLLM would, which depends on the model. A plain tuple is a text pair."""

    query: str
    document: str


@dataclass(frozen=True)
class Cut:
    """How to shorten a sequence."""

    tokens: int | None
    """The length to cut it to, or None for the model's limit."""
    side: Literal["left", "right"] = "right"
    keeps_special_tokens: bool = True
    """True to cut only the texts, the longer of a pair first. False to slice the finished ids."""


PoolingContent = str | tuple[str, str] | QueryAndDocument | list[int] | Chat
Positions = Literal["last", "each", "usual"]
"""Where a head is read: at the last token, at each one, or as is usual for the checkpoint's class."""


@dataclass(frozen=True)
class PoolingInput:
    """A text, a pair of texts, token ids or a chat, with how to tokenize and read it."""

    content: PoolingContent
    add_special_tokens: bool = True
    cut: Cut | None = None
    positions: Positions = "last"


@dataclass(frozen=True)
class HeadInfo:
    """What a caller needs to know of a head to activate its logits."""

    labels: Sequence[str]
    problem_type: str | None
    activation: str | None
    """The name of the torch class that sentence-transformers saved as the activation."""
    only_log_odds: bool = False
    """True if the two logits are right only in their difference, which is all that softmax uses."""


@dataclass(frozen=True)
class Pooled:
    """One input's logits: a row for each position that was read, with a column for each label."""

    logits: NDArray[np.float32]
    per_token: bool
    head: HeadInfo
    details: dict[str, Any]


@dataclass(frozen=True)
class Pooling(Result):
    """The result of pooling, in input order."""

    outputs: list[Pooled]

    @property
    def head(self) -> HeadInfo:
        return self.outputs[0].head

"""The data that goes into the engine and comes out of it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rewardserve.models.core.errors import LoadError, ModelFault

Ints = NDArray[np.int32]
HeadOutput = NDArray[np.float32]
_TOKEN_ID_BITS = 20
_MOST_ADAPTERS = 2 ** (31 - _TOKEN_ID_BITS) - 1
"""An adapter's number has to fit beside a token id in `EngineInput.key`."""

Head = Callable[[Tensor, Tensor], Tensor]
"""Maps float32 states [n, width], and the id that follows each (-1 at the end), to [n, outputs].

It runs on the backbone's output device, on rows of many sequences at once, so it must treat each row alone.
"""


def raw_states(states: Tensor, next_ids: Tensor) -> Tensor:
    return states


class Adapter:
    """A LoRA adapter, which adds `x @ down.T @ up.T` to each named linear layer of a base model."""

    _numbers = itertools.count(1)

    def __init__(self, layers: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        self.layers = dict(layers)
        """Each layer's (down [rank, inputs], up [outputs, rank]), with any scale already in `up`."""
        self.number = next(self._numbers)
        if self.number > _MOST_ADAPTERS:
            raise LoadError(f"a process can load {_MOST_ADAPTERS} adapters in its life; restart it for more")

    def placed(self, name: str, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        down, up = self.layers[name]
        self.layers[name] = down.to(device, dtype), up.to(device, dtype)
        return self.layers[name]


class EngineInput:
    """One sequence of token ids, with the positions whose final states go to a head.

    `reusable` counts the leading tokens that later calls may share: the prompt, or by default all.
    `model_kwargs` are further arguments, such as pixels, shaped as for a batch of one. They need the padded
    backend, where such a sequence runs alone.
    """

    covered = 0
    """The leading tokens that earlier pieces of the same sequence have run."""
    alone = False
    """True if it has to have a batch to itself, share no prefix, and run whole."""

    def __init__(
        self,
        token_ids: Sequence[int] | Ints,
        positions: Sequence[int] | Ints,
        head: Head = raw_states,
        *,
        reusable: int | None = None,
        token_type_ids: Sequence[int] | None = None,
        adapter: Adapter | None = None,
        model_kwargs: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.token_ids = np.asarray(token_ids, dtype=np.int32)
        self.positions = np.asarray(positions, dtype=np.int32)
        listed = self.positions.tolist()  # For the usual one position, NumPy's `min` takes far longer.
        self.first_read: int = min(listed, default=-1)
        if self.first_read < 0 or max(listed) >= len(self.token_ids):
            raise ValueError(f"cannot read positions {positions} of {len(self)} tokens")
        self.head = head
        self.reusable = len(self) if reusable is None else reusable
        self.token_type_ids = token_type_ids
        self.adapter = adapter
        self.model_kwargs = model_kwargs

    @cached_property
    def key(self) -> bytes:
        """The ids as bytes. Sorting by this puts sequences with a common prefix side by side."""
        key = self.token_ids.tobytes()
        if self.adapter:  # a first id that no token has, so that nothing is shared between adapters
            return np.int32(self.token_ids[0] + (self.adapter.number << _TOKEN_ID_BITS)).tobytes() + key[4:]
        return key

    def __len__(self) -> int:
        return len(self.token_ids)

    def next_ids(self) -> Ints:
        """Returns the id that follows each position that is read, or -1 at the end."""
        following = self.positions + 1
        return np.where(following < len(self), self.token_ids.take(following, mode="clip"), np.int32(-1))

    def under(self, adapter: Adapter) -> "EngineInput":
        """Returns the same input, to be run under an adapter."""
        return EngineInput(
            self.token_ids,
            self.positions,
            self.head,
            reusable=self.reusable,
            token_type_ids=self.token_type_ids,
            adapter=adapter,
            model_kwargs=self.model_kwargs,
        )


@dataclass(frozen=True)
class EngineOutput:
    """The result of one call to a backbone."""

    outputs: list[HeadOutput | ModelFault]
    """Each sequence's head outputs [positions, outputs], all finite, or the reason that it has none."""
    computed_tokens: int = 0
    queue_seconds: float = 0.0
    inference_seconds: float = 0.0


@dataclass(frozen=True)
class BatchReport:
    """The size and duration of one batch, for metrics."""

    items: int
    computed_tokens: int
    cached_tokens: int
    seconds: float


@dataclass(frozen=True)
class EngineInfo:
    """A description of how a model is being run, as `/models` reports it."""

    device: str
    dtype: str
    quantization: str
    path: str
    """The backend: `fused` or `packed` (both prefix trees), `forked` or `padded`."""
    max_batch_tokens: int
    deterministic: bool
    kernels: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    """Messages for the operator that say why a faster backend or kernel is not in use."""
    saved_quantization: str | None = None
    """The format in which the checkpoint stores its weights, if that is not floating point."""

"""The interface through which the scheduler builds and runs batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rewardserve.models.engine.inputs import EngineInput, HeadOutput
from rewardserve.models.engine.prefix.pieces import Hold


class BatchBudget(Protocol):
    """Counts the tokens of a batch as it is filled."""

    def admit(self, sequence: EngineInput) -> bool:
        """Adds the sequence if it fits. The first one always does."""


@dataclass(frozen=True)
class StartedBatch:
    """A batch that the device has been given. Calling `outputs` waits for it to finish."""

    outputs: Callable[[], list[HeadOutput]]
    computed: list[int]
    cached_tokens: int = 0
    still_running: bool = False


class Runner(Protocol):
    """Runs batches through a model. Only the scheduler's thread calls it.

    A runner that can continue a sequence in a later batch also has a `splitter`.
    """

    def new_budget(self) -> BatchBudget: ...

    def start(self, sequences: Sequence[EngineInput]) -> StartedBatch: ...

    def recover(self) -> None:
        """Discards whatever a failed batch may have left behind. Holds keep what they had before it."""


class Splitter(Protocol):
    """Holds the state of prefixes between batches, so that a long sequence can be run as `Piece`s.

    The state may be of any kind, such as slots of keys and values or a copy of a recurrent state.
    """

    def reach(self, sequence: EngineInput) -> int:
        """Returns how many leading tokens a batch of its own would cover, counting the known prefix.

        A sequence that must not be cut reaches its end.
        """

    def reserve(self, hold: Hold) -> bool:
        """Opens a hold, unless there is no room beside the open ones. With none open, there always is."""

    def release(self, hold: Hold) -> None:
        """Closes a hold. Its prefix may stay known until the next `rest`."""

    def would_lose(self, tokens: int) -> bool:
        """Tells whether a prefix of this length is costly to compute, and is kept only by a hold."""

    def rest(self) -> None:
        """Gives back the memory that holds took. It is called only when none is open."""


def splitter_of(runner: Runner) -> Splitter | None:
    return getattr(runner, "splitter", None)

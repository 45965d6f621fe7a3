"""Wraps a runner so that each batch runs under one LoRA adapter, or none."""

from collections.abc import Sequence
from dataclasses import dataclass

from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.runners.base import BatchBudget, Runner, Splitter, StartedBatch, splitter_of
from rewardserve.models.engine.weights.adapters import Adapters


@dataclass(frozen=True)
class AdaptedRunner:
    """Keeps adapters apart when a batch is filled, and activates the batch's own before it runs."""

    runner: Runner
    adapters: Adapters

    @property
    def splitter(self) -> Splitter | None:
        return splitter_of(self.runner)

    def new_budget(self) -> BatchBudget:
        return _OneAdapter(self.runner.new_budget())

    def start(self, sequences: Sequence[EngineInput]) -> StartedBatch:
        self.adapters.active = sequences[0].adapter
        return self.runner.start(sequences)

    def recover(self) -> None:
        self.runner.recover()


class _OneAdapter:
    def __init__(self, budget: BatchBudget) -> None:
        self._budget = budget
        self._first: EngineInput | None = None

    def admit(self, sequence: EngineInput) -> bool:
        self._first = self._first or sequence
        return sequence.adapter is self._first.adapter and self._budget.admit(sequence)

"""Shares prefixes under longrope, which gives an input past a certain length other positions throughout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn import functional

from rewardserve.models.engine.inputs import Adapter, EngineInput
from rewardserve.models.engine.weights.adapters import Adapters


class _LongVersion(Adapter):
    """The model, or one of its adapters, with the positions of a long input."""

    def __init__(self, original: Adapter | None) -> None:
        super().__init__({})
        if original:
            self.layers = original.layers


class LongRope:
    """Runs long inputs as if under an adapter, so that they share no prefix or batch with short ones."""

    def __init__(self, model: nn.Module, adapters: Adapters, longest_short: int) -> None:
        self._longest_short = longest_short
        self._long_base = _LongVersion(None)
        self._long_adapters: WeakKeyDictionary[Adapter, Adapter] = WeakKeyDictionary()
        rotaries = [each for each in model.modules() if getattr(each, "rope_type", None) == "longrope"]
        if not rotaries:
            raise ValueError("its longrope positions are not computed in the usual way")
        for rotary in rotaries:
            rotary.forward = partial(_rotations, rotary.forward, adapters, longest_short)

    def mark(self, sequences: Sequence[EngineInput]) -> list[EngineInput]:
        return [
            each.under(self._long_version(each.adapter)) if len(each) > self._longest_short else each
            for each in sequences
        ]

    def _long_version(self, adapter: Adapter | None) -> Adapter:
        if adapter is None:
            return self._long_base
        return self._long_adapters.get(adapter) or self._long_adapters.setdefault(
            adapter, _LongVersion(adapter)
        )


def _rotations(
    forward: Callable[..., Any], adapters: Adapters, longest_short: int, rows: Tensor, position_ids: Tensor
) -> Any:
    if not isinstance(adapters.active, _LongVersion):
        return forward(rows, position_ids)
    # transformers goes by the furthest position in a pass, which for a prompt alone may be a near one.
    cos, sin = forward(rows, functional.pad(position_ids, (0, 1), value=longest_short))
    return cos[..., :-1, :], sin[..., :-1, :]

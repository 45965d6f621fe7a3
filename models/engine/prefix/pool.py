"""The memory behind the prefix cache's slots, which grows while a long sequence needs it to."""

from collections.abc import Sequence

import torch
from torch import Tensor


class KeyValuePool:
    """Each layer's keys and values by slot. The first tensors always stay, as CUDA graphs point to them."""

    def __init__(self, layers: Sequence[Tensor], slots: int) -> None:
        self._usual, self._usual_slots = list(layers), slots
        self.layers = list(layers)
        """The tensors in use, as [slots, 2, key heads, width]."""
        self._slots: int | None = slots

    @property
    def is_grown(self) -> bool:
        return self._slots != self._usual_slots

    def resize(self, slots: int) -> None:
        """Keeps what the remaining slots hold. If memory runs out halfway, a later call sets it right."""
        if slots != self._slots:
            self._slots = None
            self._move_to(slots)
            self._slots = slots

    @torch.inference_mode()
    def _move_to(self, slots: int) -> None:
        for index, usual in enumerate(self._usual):
            old = self.layers[index]
            new = usual if slots == self._usual_slots else usual.new_empty(slots, *usual.shape[1:])
            if new is not old:
                kept = min(len(old), slots)
                new[:kept] = old[:kept]
            self.layers[index] = new

"""Runs any causal model of transformers onwards from a copy of an earlier state."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by architecture and release
_PROBE = 4  # tokens
_RECURRENT_PARTS = ("conv_states", "recurrent_states")


class ResumableModel:
    """A model and the way in which it hands over its state. Raises ValueError if it has none."""

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        self._model = model
        self.device: torch.device = model.device
        ids = torch.arange(5, 5 + _PROBE, device=self.device)[None]
        output, parameters = model(input_ids=ids, use_cache=True), inspect.signature(model.forward).parameters
        names = [name for name in _STATE_NAMES if name in output.keys()]  # noqa: SIM118
        if not names:
            raise ValueError("the model does not hand back its state")
        self._output_name = names[0]
        self._argument_name = next((name for name in _STATE_NAMES if name in parameters), names[0])
        state = output[self._output_name]
        # Bamba would start again from 0. Only rotary positions are sure to be numbered plainly.
        self._takes_positions = "position_ids" in parameters and hasattr(model, "rotary_emb")
        self._has_usual_cache = type(state) is DynamicCache
        self.forks_into_rows = hasattr(state, "reorder_cache")
        """False if only one input at a time can continue from a state."""
        self._require_resuming(ids, state)
        self._bytes_per_token = (bytes_of(self.run(ids, state, _PROBE)[1]) - bytes_of(state)) // _PROBE
        self._fixed_bytes = bytes_of(state)

    def bytes_after(self, tokens: int) -> int:
        """Estimates the size of the state after so many tokens."""
        return self._fixed_bytes + tokens * self._bytes_per_token

    def run(self, ids: Tensor, state: Any, start: int) -> tuple[Tensor, Any]:
        """Continues the state of `start` tokens with each row. Returns final states, and the new state."""
        if state is None:
            state = self._blank_state()
        else:
            state = copy.deepcopy(state)
            if len(ids) > 1:
                state.reorder_cache(torch.zeros(len(ids), dtype=torch.long, device=self.device))
        if hasattr(self._model, "rope_deltas"):  # Qwen-VL would shift the positions as for its last image.
            self._model.rope_deltas = None
        arguments = {self._argument_name: state}
        if self._takes_positions:
            arguments["position_ids"] = torch.arange(start, start + ids.shape[1], device=self.device)[None]
        output = self._model(input_ids=ids, use_cache=True, **arguments)
        return output.last_hidden_state, output[self._output_name]

    def _blank_state(self) -> DynamicCache | None:
        """Returns a cache that drops no key, so that the mask alone decides what is seen, as with no cache.

        transformers trims a cache by the config's window, which some models do not use.
        """
        if not self._has_usual_cache:
            return None
        cache = DynamicCache(config=self._model.config)
        cache.layers = [
            DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in cache.layers
        ]
        return cache

    def _require_resuming(self, ids: Tensor, state: Any) -> None:
        """Tests that a run of tokens reads the recurrent state, whose loss could pass for 16-bit rounding."""
        for part in _RECURRENT_PARTS:
            poisoned = copy.deepcopy(state)
            tensors = [tensor for path, tensor in _tensors_in(poisoned) if part in path]
            for tensor in tensors:
                tensor.fill_(torch.nan)
            if tensors and self.run(ids, poisoned, _PROBE)[0].isfinite().all():
                raise ValueError(f"the model ignores its {part} when it is given several tokens")


def bytes_of(state: Any) -> int:
    return sum(tensor.untyped_storage().nbytes() for _, tensor in _tensors_in(state))


def _tensors_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Yields the tensors in nested containers and objects, each with the names that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(each, (*path, name))
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _tensors_in(vars(value), path)

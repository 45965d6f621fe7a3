"""Applies LoRA adapters on top of base weights that stay shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, int8, nn

from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.inputs import Adapter
from rewardserve.models.engine.kernels.int8.rotation import restore_inputs
from rewardserve.models.engine.kernels.portable import Rows, ScaledRows
from rewardserve.models.engine.weights.quantization import linear_layers

TEXT_PART = "language_model."
"""Layers' names leave it out, as an adapter may be for a multimodal model or for its text alone."""


@dataclass(frozen=True)
class _Site:
    name: str
    in_features: int
    out_features: int


class Adapters:
    """Adds the active adapter's updates to the outputs of a model's linear layers."""

    def __init__(self, model: nn.Module) -> None:
        self.active: Adapter | None = None
        self._sites = {
            id(layer): _Site(name.removeprefix(TEXT_PART), layer.in_features, layer.out_features)
            for name, layer in linear_layers(model)
        }

    def check(self, adapter: Adapter) -> None:
        shapes = {site.name: (site.in_features, site.out_features) for site in self._sites.values()}
        for name, (down, up) in adapter.layers.items():
            if shapes.get(name) != (down.shape[1], up.shape[0]):
                raise LoadError(f"the adapter's weights for {name} fit no linear layer of its base model")

    def around(self, matmul: Callable[..., Tensor], layers: Sequence[nn.Module]) -> Callable[..., Tensor]:
        """Wraps a matmul that returns these layers' outputs side by side."""
        sites = [self._sites[id(layer)] for layer in layers]
        return lambda inputs: self._add_updates(sites, inputs, matmul(inputs))

    def hook_into(self, model: nn.Module) -> None:
        for _, layer in linear_layers(model):
            update = partial(self._add_updates, [self._sites[id(layer)]])
            layer.register_forward_hook(lambda _, inputs, outputs, update=update: update(inputs[0], outputs))

    def _add_updates(self, sites: Sequence[_Site], inputs: Rows, outputs: Tensor) -> Tensor:
        if self.active is None or not any(site.name in self.active.layers for site in sites):
            return outputs
        rows = _restored(inputs, sites[0].in_features)
        for site, part in zip(sites, outputs.split([site.out_features for site in sites], -1), strict=True):
            if site.name in self.active.layers:
                down, up = self.active.placed(site.name, outputs.device, outputs.dtype)
                part += rows.to(outputs.dtype) @ down.T @ up.T
        return outputs


def _restored(inputs: Rows, width: int) -> Tensor:
    if not isinstance(inputs, ScaledRows):
        return inputs
    return (
        restore_inputs(inputs, width)
        if inputs.values.dtype == int8
        else inputs.values.float() * inputs.scales
    )


def attach(adapter: Adapter, model: nn.Module) -> None:
    """Puts a model that nobody shares under one adapter for good."""
    adapters = Adapters(model)
    adapters.check(adapter)
    adapters.hook_into(model)
    adapters.active = adapter

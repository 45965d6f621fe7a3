"""Runs transformers' own decoder on a prefix tree, by replacing only its attention function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from rewardserve.models.engine.kernels.portable import AttentionSpec
from rewardserve.models.engine.prefix.packing import Pack
from rewardserve.models.engine.runners.attention import CacheLayout, HeadShape, PlacedPack, TreeAttention
from rewardserve.models.engine.runners.experts import group_experts
from rewardserve.models.engine.weights.projections import Projection, Projector
from rewardserve.models.engine.weights.quantization import linear_layers

_IMPLEMENTATION = "rewardserve_tree"


class _Site(NamedTuple):
    """Where one layer attends in one batch."""

    attention: TreeAttention
    cache: int
    placed: PlacedPack


def text_model_of(model: Any) -> Any:
    """Returns the part of a model that has its decoder layers, which is all of a text-only model."""
    return getattr(model, "language_model", model)


class HuggingFaceDecoder:
    """The `packed` backend's decoder: transformers' layers, with our attention and matmuls."""

    def __init__(
        self,
        model: PreTrainedModel,
        layout: CacheLayout,
        attentions: Mapping[HeadShape, TreeAttention],
        projector: Projector,
    ) -> None:
        self._model = model
        self._layout = layout
        self._attentions = attentions
        text_model = text_model_of(model)
        for config in (model.config.get_text_config(), text_model.config):
            config._attn_implementation = _IMPLEMENTATION
        dtype = next(iter(attentions.values())).dtype
        for name, layer in linear_layers(text_model):
            text_model.set_submodule(name, _CastingLinear(projector.join([layer]), dtype))
        group_experts(text_model)
        # Sums take the wider of two types, so float32 embeddings make the whole residual stream float32.
        model.get_input_embeddings().register_forward_hook(lambda _module, _ids, rows: rows.float())

    def __call__(self, pack: Pack) -> Tensor:
        placed = {shape: attention.place(pack) for shape, attention in self._attentions.items()}
        first, last = (placed[self._layout.layers[index].shape] for index in (0, -1))
        tables = first.on[self._layout.devices[0]]
        states: Tensor = self._model(
            input_ids=tables.token_ids[None],
            position_ids=tables.positions[None],
            use_cache=False,
            tree=[
                _Site(self._attentions[shape], cache, placed[shape]) for shape, cache in self._layout.layers
            ],
        ).last_hidden_state[0]
        output_rows: Tensor = last.on[self._layout.devices[-1]].output_rows
        return states.index_select(0, output_rows.to(states.device))


class _CastingLinear(nn.Module):
    def __init__(self, projection: Projection, dtype: torch.dtype) -> None:
        super().__init__()
        self._projection = projection
        self._dtype = dtype

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._projection(inputs.flatten(0, -2).to(self._dtype))
        return outputs.reshape(*inputs.shape[:-1], -1)


def _attend_on_tree(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: list[_Site],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    attention, cache, placed = tree[module.layer_idx]
    queries, keys, values = (
        part[0].transpose(0, 1).to(query.device, attention.dtype) for part in (query, key, value)
    )
    sinks = None if s_aux is None else s_aux.float()
    spec = AttentionSpec(scaling, sliding_window or 0, softcap or 0.0, sinks)
    keys_values = torch.stack([keys, values], dim=1)
    return attention.attend(cache, queries.contiguous(), keys_values, placed, spec)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend_on_tree)

"""Runs the Llama layer, which Mistral, Qwen2 and Qwen3 share, in four matmuls and five kernels."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewardserve.models.core.watchdog import progressed
from rewardserve.models.engine.kernels.portable import AttentionSpec, Norm, Rotation
from rewardserve.models.engine.prefix.packing import Pack
from rewardserve.models.engine.runners.attention import PlacedPack, TreeAttention
from rewardserve.models.engine.weights.projections import Projection, Projector


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    query_key_value: Projection
    head_norms: tuple[Norm, Norm] | None
    spec: AttentionSpec
    attention_out: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection


class FusedDecoder:
    """The `fused` backend's decoder. It takes the model's layers apart, so that no weight is held twice."""

    def __init__(self, model: Any, attention: TreeAttention, projector: Projector) -> None:
        self.attention = attention
        self._embed = model.embed_tokens
        self._rotary = model.rotary_emb
        self._final_norm = _norm(model.norm)
        self._qkv_dtype, self._matmul_dtype = projector.qkv_input_dtype, projector.input_dtype
        self._layers = []
        while len(model.layers):
            self._layers.append(_fuse(model.layers.pop(0), model.config, projector))

    def __call__(self, pack: Pack) -> Tensor:
        return self.run(self.attention.place(pack))

    def run(self, placed: PlacedPack) -> Tensor:
        tables = placed.on[self._embed.weight.device]
        residual: Tensor = self._embed(tables.token_ids).float()
        cos, sin = self._rotary(residual, tables.positions[None])
        rotation = Rotation(cos[0].contiguous(), sin[0].contiguous())
        update = None
        for index, layer in enumerate(self._layers):
            device = layer.attention_norm.weight.device
            if device != residual.device:
                residual = (residual if update is None else residual + update).to(device)
                update, rotation = None, Rotation(rotation.cos.to(device), rotation.sin.to(device))
            with _current(device):
                residual, update = self._run_layer(index, residual, update, rotation, placed)
            progressed()
        norm = self._final_norm
        states = (residual if update is None else residual + update).to(norm.weight.device)
        return torch.rms_norm(states, norm.weight.shape, norm.weight, norm.eps)

    def _run_layer(
        self, index: int, residual: Tensor, update: Tensor | None, rotation: Rotation, placed: PlacedPack
    ) -> tuple[Tensor, Tensor]:
        """Returns the float32 residual stream, and the update that the next norm will add to it."""
        layer, shape = self._layers[index], self.attention.shape
        kernels = self.attention.kernels[residual.device.type]
        normed = kernels.add_and_norm(residual, update, layer.attention_norm, self._qkv_dtype)
        heads = layer.query_key_value(normed).view(len(residual), -1, shape.width)
        kernels.rotate(heads, shape.query_heads, shape.key_heads, rotation, layer.head_norms)
        queries = heads[:, : shape.query_heads]
        keys_values = heads[:, shape.query_heads :].unflatten(1, (2, shape.key_heads))
        last = index == len(self._layers) - 1
        if last:
            output_rows = placed.on[residual.device].output_rows
            queries, residual = queries[output_rows], residual[output_rows]
        attended = self.attention.attend(index, queries, keys_values, placed, layer.spec, outputs_only=last)
        update = layer.attention_out(attended.flatten(1))
        normed = kernels.add_and_norm(residual, update, layer.mlp_norm, self._matmul_dtype)
        return residual, layer.down(kernels.gate(layer.gate_up(normed), self._matmul_dtype))


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Makes the device current, as Triton launches on the current GPU whichever one holds its arguments."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach().to(torch.float32, copy=True), module.variance_epsilon)


def _fuse(layer: Any, config: Any, projector: Projector) -> _Layer:
    attention, mlp = layer.self_attn, layer.mlp
    # Qwen sets its window layer by layer, and Mistral once in the config.
    window = (
        config.sliding_window if config.model_type == "mistral" else vars(attention).get("sliding_window")
    )
    head_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
    return _Layer(
        attention_norm=_norm(layer.input_layernorm),
        query_key_value=projector.join([attention.q_proj, attention.k_proj, attention.v_proj]),
        head_norms=head_norms,
        spec=AttentionSpec(attention.scaling, window or 0),
        attention_out=projector.join([attention.o_proj]),
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate_up=projector.join([mlp.gate_proj, mlp.up_proj]),
        down=projector.join([mlp.down_proj]),
    )

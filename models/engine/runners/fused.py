"""Runs the Llama layer, which Mistral, Qwen2 and Qwen3 share, in four matmuls and five kernels."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.core.watchdog import progressed
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.kernels.agreement import agrees
from rewardserve.models.engine.kernels.portable import (
    AttentionSpec,
    FusedMatmuls,
    Norm,
    Prenormed,
    Rotation,
    Rows,
)
from rewardserve.models.engine.kernels.trials import dispensable, winner
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import Pack, build_pack
from rewardserve.models.engine.runners.attention import PlacedPack, TreeAttention
from rewardserve.models.engine.weights.projections import Joined, Projector

logger = logging.getLogger(__name__)

_FEWEST_ROWS_TO_FUSE = 2049
_MOST_TRIAL_ROWS = 8192
_SAMPLE_LENGTH = 128
STATE_TOLERANCE = 0.1
"""How far two ways to run the whole model may be apart in 16 bits."""


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    query_key_value: Joined
    head_norms: tuple[Norm, Norm] | None
    spec: AttentionSpec
    attention_out: Joined
    mlp_norm: Norm
    gate_up: Joined
    down: Joined


class _Fusions(NamedTuple):
    """The matmuls that do each step themselves."""

    rotation: FusedMatmuls | None
    gate: FusedMatmuls | None
    norm: FusedMatmuls | None


_NO_FUSIONS = _Fusions(None, None, None)
_Update = Tensor | Prenormed
"""What is still to be added to the residual, or else the next norm of the sum, begun."""


class FusedDecoder:
    """The `fused` backend's decoder. It takes the model's layers apart, so that no weight is held twice."""

    def __init__(self, model: Any, attention: TreeAttention, projector: Projector) -> None:
        self.attention = attention
        self._embed = model.embed_tokens
        self._rotary = model.rotary_emb
        self._final_norm = _norm(model.norm)
        self._is_adapted = projector.is_adapted
        self._fusions = _NO_FUSIONS
        self._layers = []
        while len(model.layers):
            self._layers.append(_fuse(model.layers.pop(0), model.config, projector))
        self._qkv_dtype, self._matmul_dtype = projector.qkv_input_dtype, projector.input_dtype

    def __call__(self, pack: Pack) -> Tensor:
        return self.run(self.attention.place(pack))

    def run(self, placed: PlacedPack) -> Tensor:
        tables = placed.on[self._embed.weight.device]
        residual: Tensor = self._embed(tables.token_ids).float()
        cos, sin = self._rotary(residual, tables.positions[None])
        rotation = Rotation(cos[0].contiguous(), sin[0].contiguous())
        update: _Update | None = None
        for index, layer in enumerate(self._layers):
            device = layer.attention_norm.weight.device
            if device != residual.device:
                residual = _summed(residual, update).to(device)
                update, rotation = None, Rotation(rotation.cos.to(device), rotation.sin.to(device))
            with _current(device):
                residual, update = self._run_layer(index, residual, update, rotation, placed)
            progressed()
        norm = self._final_norm
        states = _summed(residual, update).to(norm.weight.device)
        return self.attention.kernels[states.device.type].final_norm(states, norm)

    def sample_pack(self, rows: int) -> Pack:
        """Returns a batch of short random sequences, for a trial."""
        ids = np.random.default_rng(0).integers(len(self._embed.weight), size=rows, dtype=np.int32)
        sequences = np.split(ids, range(_SAMPLE_LENGTH, rows, _SAMPLE_LENGTH))
        inputs = [EngineInput(each, [len(each) - 1]) for each in sequences]
        return build_pack(inputs, PrefixCache(0)).padded(rows)

    def try_fused_matmuls(self, budget: int) -> list[str]:
        """Has large batches run each step inside its matmul, if a trial finds that faster. Names those."""
        offered = self.attention.kernels[self._embed.weight.device.type].fused_matmuls
        if offered and budget >= _FEWEST_ROWS_TO_FUSE:
            with dispensable("a matmul that also does the next step"):
                fusions = self._fastest_fusions(offered, min(budget, _MOST_TRIAL_ROWS))
                if any(fusions) and self._gives_usual_states(fusions):
                    self._fusions = fusions
        return [name for name, fused in self._fusions._asdict().items() if fused]

    def _gives_usual_states(self, fusions: _Fusions) -> bool:
        """Runs every layer on its own device, with a number of rows that leaves a tile unfilled."""
        pack, fusing = self.sample_pack(_FEWEST_ROWS_TO_FUSE), copy.copy(self)
        fusing._fusions = fusions
        if agrees(fusing(pack)[None], self(pack)[None], STATE_TOLERANCE):
            return True
        logger.warning("no step runs inside its matmul, as the model's results then differ")
        return False

    def _fastest_fusions(self, offered: Sequence[FusedMatmuls], rows: int) -> _Fusions:
        layer, device, choices = (
            self._layers[0],
            self._embed.weight.device,
            {str(each): each for each in offered},
        )
        shape, dtype = self.attention.shape, self.attention.dtype
        random = partial(torch.randn, rows, generator=torch.Generator(device).manual_seed(0), device=device)
        stream, attended = (
            random(len(layer.mlp_norm.weight)),
            random(shape.query_heads * shape.width).to(dtype),
        )
        normed, angles = stream.to(dtype), random(shape.width // 2).repeat(1, 2)
        by = Rotation(angles.cos(), angles.sin())

        def best(step: Callable[[FusedMatmuls | None], Any], *projections: str) -> FusedMatmuls | None:
            if any(getattr(each, name).weight is None for each in self._layers for name in projections):
                return None
            name = winner(partial(step, None), {name: partial(step, each) for name, each in choices.items()})
            return choices[name] if name else None

        def between_attentions(norm: FusedMatmuls | None) -> Tensor:
            residual, following = stream.clone(), layer.attention_norm
            update = self._finish_layer(layer, residual, attended, following, _Fusions(rotation, gate, norm))
            return self._heads(layer, self._normed(residual, update, following, dtype), by, rotation)

        with _current(device):
            rotation = best(partial(self._heads, layer, normed, by), "query_key_value")
            gate = best(partial(self._gated, layer, normed), "gate_up")
            # The other two finish the norm. Until then the rows are unscaled, and could overflow float16.
            may_fuse_norm = rotation and gate and dtype != torch.float16
            norm = best(between_attentions, "attention_out", "down") if may_fuse_norm else None
        return _Fusions(rotation, gate, norm)

    def _run_layer(
        self, index: int, residual: Tensor, update: _Update | None, rotation: Rotation, placed: PlacedPack
    ) -> tuple[Tensor, _Update]:
        """Returns the float32 residual stream, and the update that the next norm will add to it."""
        layer, shape = self._layers[index], self.attention.shape
        normed = self._normed(residual, update, layer.attention_norm, self._qkv_dtype)
        heads = self._heads(layer, normed, rotation, self._fusions_for(residual).rotation)
        queries = heads[:, : shape.query_heads]
        keys_values = heads[:, shape.query_heads :].unflatten(1, (2, shape.key_heads))
        last = index == len(self._layers) - 1
        if last:
            output_rows = placed.on[residual.device].output_rows
            queries, residual = queries[output_rows], residual[output_rows]
        attended = self.attention.attend(index, queries, keys_values, placed, layer.spec, outputs_only=last)
        following = None if last else self._layers[index + 1].attention_norm
        fusions = self._fusions_for(residual)
        return residual, self._finish_layer(layer, residual, attended.flatten(1), following, fusions)

    def _finish_layer(
        self, layer: _Layer, residual: Tensor, attended: Tensor, following: Norm | None, fusions: _Fusions
    ) -> _Update:
        update = _update(layer.attention_out, attended, residual, layer.mlp_norm, fusions.norm)
        normed = self._normed(residual, update, layer.mlp_norm, self._matmul_dtype)
        return _update(
            layer.down, self._gated(layer, normed, fusions.gate), residual, following, fusions.norm
        )

    def _fusions_for(self, rows: Tensor) -> _Fusions:
        """Small batches suit the library's matmuls, and an adapter adds its part before the next step."""
        return self._fusions if len(rows) >= _FEWEST_ROWS_TO_FUSE and not self._is_adapted() else _NO_FUSIONS

    def _normed(
        self, residual: Tensor, update: _Update | None, norm: Norm, dtype: torch.dtype
    ) -> Rows | Prenormed:
        if isinstance(update, Prenormed):
            return update
        return self.attention.kernels[residual.device.type].add_and_norm(residual, update, norm, dtype)

    def _heads(self, layer: _Layer, normed: Any, by: Rotation, fused: FusedMatmuls | None) -> Tensor:
        """Returns the rotated queries and keys, and the values, as [rows, all heads, width]."""
        shape, (project, weight, bias) = self.attention.shape, layer.query_key_value
        rotating = (shape.query_heads, shape.key_heads, by, layer.head_norms)
        if fused and weight is not None:
            return fused.rotated(normed, weight, bias, *rotating)
        heads = project(normed).view(len(by.cos), -1, shape.width)
        self.attention.kernels[heads.device.type].rotate(heads, *rotating)
        return heads

    def _gated(self, layer: _Layer, normed: Any, fused: FusedMatmuls | None) -> Rows:
        project, weight, bias = layer.gate_up
        if fused and weight is not None:
            return fused.gated(normed, weight, bias)
        gate_up = project(normed)
        return self.attention.kernels[gate_up.device.type].gate(gate_up, self._matmul_dtype)


def _update(
    joined: Joined, inputs: Any, residual: Tensor, following: Norm | None, fused: FusedMatmuls | None
) -> _Update:
    if fused and following and joined.weight is not None and following.weight.device == residual.device:
        return fused.added(inputs, joined.weight, joined.bias, residual, following)
    return joined.project(inputs)


def _summed(residual: Tensor, update: _Update | None) -> Tensor:
    return residual + update if isinstance(update, Tensor) else residual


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
        query_key_value=projector.join_openly([attention.q_proj, attention.k_proj, attention.v_proj]),
        head_norms=head_norms,
        spec=AttentionSpec(attention.scaling, window or 0),
        attention_out=projector.join_openly([attention.o_proj]),
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate_up=projector.join_openly([mlp.gate_proj, mlp.up_proj]),
        down=projector.join_openly([mlp.down_proj]),
    )

"""The steps between a layer's matmuls, in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.prefix.packing import QuerySpan

_QUERY_BLOCK = 256  # keeps the mask's size linear in a sequence's length
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SHAPE_FREE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All of torch's attention kernels but cuDNN's, which stops to plan for each new shape."""


class Norm(NamedTuple):
    """The parameters of an RMS norm."""

    weight: Tensor
    eps: float


class Rotation(NamedTuple):
    """Rotary embeddings in float32 [rows, head width]. The second half of each row repeats the first."""

    cos: Tensor
    sin: Tensor


class AttentionSpec(NamedTuple):
    """The settings of one layer's attention."""

    scale: float
    window: int = 0
    """The number of keys that a query sees, its own included. 0 means all."""
    softcap: float = 0.0
    sinks: Tensor | None = None
    """One float32 logit for each query head, on the layer's device. It joins the softmax with no value."""


@dataclass(frozen=True)
class KeyTables:
    """The tables that tell attention which keys each query sees."""

    spans: Ints
    arranged: Tensor
    """The spans as `Kernels.arrange` returned them, on the device."""
    slot_mappings: Tensor


class ScaledRows(NamedTuple):
    """Eight-bit rows, each with a scale of its own so that none depends on another."""

    values: Tensor
    scales: Tensor


Rows = Tensor | ScaledRows


class Prenormed(NamedTuple):
    """Rows that have a norm's weight but not yet its scale, which the next matmul applies to its results."""

    values: Tensor
    squares: Tensor
    """Partial sums of the squares of each row, from before the weight."""
    eps: float


class FusedMatmuls(Protocol):
    """Matmuls that do the next step before they store their result, which saves a trip through memory."""

    def added(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, norm: Norm
    ) -> Prenormed:
        """Adds the product to the residual in place, and begins the norm of that."""

    def gated(self, inputs: Tensor | Prenormed, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns what `Kernels.gate` makes of the product."""

    def rotated(
        self,
        inputs: Tensor | Prenormed,
        weight: Tensor,
        bias: Tensor | None,
        query_heads: int,
        key_heads: int,
        by: Rotation,
        norms: tuple[Norm, Norm] | None,
    ) -> Tensor:
        """Returns what `Kernels.rotate` makes of the product."""


class Kernels:
    """The reference kernels, which run on any device. Faster kernels are subclasses."""

    name = "torch"
    recordable = False
    """True if a forward pass depends only on tables on the device, so that a CUDA graph can replay it."""
    fused_matmuls: Sequence[FusedMatmuls] = ()
    """Candidates for a trial against the library's matmul followed by its step."""
    fixed_order = False
    """True if every step, and `linear`, sums a row's terms in an order that no other row has a say in."""
    narrows_to_int8 = False
    """True if the norm and the gate can give rotated int8 rows. Otherwise w8a8's matmul narrows its own."""

    def downcast(self, rows: Tensor, dtype: torch.dtype) -> Rows:
        if dtype != FP8:
            return rows.to(dtype)
        scales = rows.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / FP8_MAX
        return ScaledRows((rows / scales).to(FP8), scales)

    def add_and_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> Rows:
        """Adds the update to the float32 residual in place, and returns its RMS norm."""
        if update is not None:
            residual += update
        return self.downcast(torch.rms_norm(residual, norm.weight.shape, norm.weight, norm.eps), dtype)

    def rotate(
        self, heads: Tensor, query_heads: int, key_heads: int, by: Rotation, norms: tuple[Norm, Norm] | None
    ) -> None:
        """Norms and rotates, in place, the queries and keys that lead [rows, all heads, width]."""
        queries, keys = heads[:, :query_heads], heads[:, query_heads : query_heads + key_heads]
        for part, norm in zip((queries, keys), norms or (None, None), strict=True):
            wide = part.float()
            if norm:
                wide = torch.rms_norm(wide, norm.weight.shape, norm.weight, norm.eps)
            first, second = wide.chunk(2, dim=-1)
            part.copy_(wide * by.cos[:, None] + torch.cat([-second, first], dim=-1) * by.sin[:, None])

    def gate(self, gate_up: Tensor, dtype: torch.dtype) -> Rows:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.downcast(functional.silu(gate.float()).mul_(up), dtype)

    def final_norm(self, states: Tensor, norm: Norm) -> Tensor:
        return torch.rms_norm(states, norm.weight.shape, norm.weight, norm.eps)

    def can_multiply(self, weight: Tensor) -> bool:
        """Tells whether `linear` has a matmul of these kernels' own for the weight."""
        return False

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return partial(functional.linear, weight=weight, bias=bias)

    def replays(self, spans: Ints) -> bool:
        """Tells whether a CUDA graph that was recorded with other spans runs these as well as can be."""
        return self.recordable

    def arrange(self, spans: Ints, group: int) -> Ints:
        """Returns the table that `attend` needs, where `group` query heads share a key head."""
        return spans

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor:
        attended = queries.new_empty(queries.shape)
        for span in map(QuerySpan._make, tables.spans.tolist()):
            seen = gather_keys(span, keys_values, cache, tables)
            for offset in range(0, span.queries, _QUERY_BLOCK):
                rows = slice(span.row + offset, span.row + min(offset + _QUERY_BLOCK, span.queries))
                attended[rows] = _attend_block(queries[rows], span.position + offset, seen, spec)
        return attended


def gather_keys(span: QuerySpan, keys_values: Tensor, cache: Tensor, tables: KeyTables) -> Tensor:
    """Returns the keys and values that a span can see, in order of position."""
    mapping = tables.slot_mappings[span.mapping : span.mapping + span.position + span.queries]
    fresh = keys_values[mapping[span.cached :]]
    return torch.cat([cache[mapping[: span.cached]], fresh]) if span.cached else fresh


def _attend_block(queries: Tensor, position: int, seen: Tensor, spec: AttentionSpec) -> Tensor:
    start, end = max(position - spec.window + 1, 0) if spec.window else 0, position + len(queries)
    key_positions = torch.arange(start, end, device=queries.device)
    distance = key_positions[position - start :, None] - key_positions
    visible = (distance >= 0) & (distance < (spec.window or end))
    queries = queries.transpose(0, 1)[None]
    keys, values = seen[start:end].permute(1, 2, 0, 3)[:, None]
    if not spec.softcap and spec.sinks is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=spec.scale, enable_gqa=True
        )[0].transpose(0, 1)
    grouped = queries[0].unflatten(0, (keys.shape[1], -1)).float()
    logits = grouped @ keys[0, :, None].float().mT * spec.scale
    if spec.softcap:
        logits = torch.tanh(logits / spec.softcap) * spec.softcap
    logits.masked_fill_(~visible, -torch.inf)
    weights = logits.softmax(-1)
    if spec.sinks is not None:
        weights *= torch.sigmoid(logits.logsumexp(-1, keepdim=True) - spec.sinks.view(len(logits), -1, 1, 1))
    return torch.matmul(weights, values[0, :, None].float()).flatten(0, 1).transpose(0, 1)

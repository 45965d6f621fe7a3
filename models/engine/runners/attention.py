"""Attention over a prefix tree and the KV cache, shared by the fused and the Hugging Face decoders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels.portable import AttentionSpec, Kernels, KeyTables
from rewardserve.models.engine.offload import scratch
from rewardserve.models.engine.prefix.packing import Pack
from rewardserve.models.engine.prefix.pool import KeyValuePool


@dataclass(frozen=True)
class HeadShape:
    """The number and width of a layer's attention heads."""

    query_heads: int
    key_heads: int
    width: int

    @staticmethod
    def of(model: Any, layer: int = 0) -> "HeadShape":
        attention, query_heads = model.layers[layer].self_attn, model.config.num_attention_heads
        return HeadShape(query_heads, query_heads // attention.num_key_value_groups, attention.head_dim)

    @property
    def group(self) -> int:
        """The number of query heads that share one key head."""
        return self.query_heads // self.key_heads


class LayerCache(NamedTuple):
    """One layer's KV cache, numbered among those of its shape."""

    shape: HeadShape
    number: int


class CacheLayout:
    """The KV caches that a model needs. In Gemma 4 they differ in shape, and later layers have none."""

    def __init__(self, model: Any) -> None:
        self.devices: list[torch.device] = [
            layer.post_attention_layernorm.weight.device for layer in model.layers
        ]
        """The device of each layer."""
        self.layers: list[LayerCache] = []
        """The cache that each layer reads."""
        self.caches: dict[HeadShape, list[torch.device]] = {}
        """The device of each cache."""
        latest: dict[tuple[str | None, torch.device], LayerCache] = {}
        for index, device in enumerate(self.devices):
            attention, shape = model.layers[index].self_attn, HeadShape.of(model, index)
            source = getattr(attention, "layer_type", None), device
            if not (getattr(attention, "is_kv_shared_layer", False) and source in latest):
                self.caches.setdefault(shape, []).append(device)
                latest[source] = LayerCache(shape, len(self.caches[shape]) - 1)
            self.layers.append(latest[source])

    @property
    def values_per_token(self) -> int:
        return sum(2 * shape.key_heads * shape.width * len(each) for shape, each in self.caches.items())


@dataclass(frozen=True)
class DevicePack:
    """A pack's tables on one device. See `Pack`."""

    token_ids: Tensor
    positions: Tensor
    slot_mappings: Tensor
    spans: Tensor
    output_rows: Tensor
    output_spans: Tensor
    keep_rows: Tensor
    keep_slots: Tensor


def host_tables(pack: Pack, kernels: Kernels, shape: HeadShape) -> dict[str, Ints]:
    tables = {field.name: getattr(pack, field.name) for field in fields(DevicePack)}
    for name in ("spans", "output_spans"):
        tables[name] = kernels.arrange(tables[name], shape.group)
    return tables


def join_tables(tables: Mapping[str, Ints]) -> Ints:
    """Joins the tables into one array, so that one copy takes them to the device."""
    return np.concatenate([table.ravel() for table in tables.values()])


def split_tables(joined: Tensor, like: Mapping[str, Ints]) -> DevicePack:
    parts = joined.split([table.size for table in like.values()])
    return DevicePack(**{name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)})


class TreeAttention:
    """Runs each layer's attention, and holds its KV cache on that layer's device."""

    def __init__(
        self,
        shape: HeadShape,
        layer_devices: Sequence[torch.device],
        kernels: Mapping[str, Kernels],
        dtype: torch.dtype,
        cached_tokens: int,
    ) -> None:
        self.shape = shape
        self.kernels = kernels
        """The kernels for each device type."""
        self.dtype = dtype
        self.spare_slot = cached_tokens
        """A slot that is never read, where fixed-size tables send what they do not need to keep."""
        size = (cached_tokens + 1, 2, shape.key_heads, shape.width)
        caches = [scratch(torch.empty(size, dtype=dtype, device=each)) for each in layer_devices]
        self.pool = KeyValuePool(caches, cached_tokens)

    def place(self, pack: Pack) -> "PlacedPack":
        on_device = {}
        for device in {cache.device for cache in self.pool.layers}:
            tables = host_tables(pack, self.kernels[device.type], self.shape)
            on_device[device] = split_tables(upload(join_tables(tables), device), tables)
        return PlacedPack(pack, on_device)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys_values: Tensor,
        placed: "PlacedPack",
        spec: AttentionSpec,
        *,
        outputs_only: bool = False,
    ) -> Tensor:
        """Attends queries [rows, heads, width] to keys and values [all rows, 2, key heads, width]."""
        cache, tables = self.pool.layers[layer], placed.on[queries.device]
        if len(tables.keep_rows):
            cache[tables.keep_slots] = keys_values[tables.keep_rows]
        if outputs_only:
            key_tables = KeyTables(placed.host.output_spans, tables.output_spans, tables.slot_mappings)
        else:
            key_tables = KeyTables(placed.host.spans, tables.spans, tables.slot_mappings)
        return self.kernels[queries.device.type].attend(queries, keys_values, cache, key_tables, spec)


@dataclass(frozen=True)
class PlacedPack:
    """A pack, with a copy of its tables on each device that holds layers."""

    host: Pack
    on: Mapping[torch.device, DevicePack]

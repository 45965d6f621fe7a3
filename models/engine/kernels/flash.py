"""Tree attention through torch's variable-length flash kernel, for GPUs on which Triton cannot run."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.kernels.portable import AttentionSpec, Kernels, KeyTables, gather_keys
from rewardserve.models.engine.prefix.packing import QuerySpan

_WIDEST_HEAD = 256
_MOST_GATHERED_KEYS = 65536  # the kernel needs a copy of each span's keys, so a long prefix is copied often


class FlashKernels(Kernels):
    """Kernels that use flash attention, and plain torch for the rest."""

    name = "variable-length flash attention"

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        if dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
            raise ValueError("it needs a 16-bit dtype and compute capability 8.0")
        from torch.nn.attention.varlen import varlen_attn

        self._attention: Any = varlen_attn
        self._shares_key_heads = "enable_gqa" in inspect.signature(varlen_attn).parameters

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor:
        if spec.softcap or spec.sinks is not None or queries.shape[2] > _WIDEST_HEAD:
            return super().attend(queries, keys_values, cache, tables, spec)
        chunks = []
        for spans in _runs(list(map(QuerySpan._make, tables.spans.tolist()))):
            gathered = torch.cat([gather_keys(span, keys_values, cache, tables) for span in spans])
            rows = slice(spans[0].row, spans[-1].row + spans[-1].queries)
            chunks.append(self._attend_run(queries[rows].contiguous(), gathered, spans, spec))
        return torch.cat(chunks)

    def _attend_run(
        self, queries: Tensor, gathered: Tensor, spans: Sequence[QuerySpan], spec: AttentionSpec
    ) -> Tensor:
        if not self._shares_key_heads:
            gathered = gathered.repeat_interleave(queries.shape[1] // gathered.shape[2], dim=2)
        counts = np.array([(0, 0), *((span.queries, span.position + span.queries) for span in spans)])
        offsets = upload(np.ascontiguousarray(counts.cumsum(0).T, np.int32), queries.device)
        attended: Tensor = self._attention(
            queries,
            *gathered.unbind(1),
            *offsets,
            *counts.max(0).tolist(),
            scale=spec.scale,
            window_size=(spec.window - 1, 0),
            **({"enable_gqa": True} if self._shares_key_heads else {}),
        )
        return attended


def _runs(spans: Sequence[QuerySpan]) -> Iterator[Sequence[QuerySpan]]:
    start = keys = 0
    for index, span in enumerate(spans):
        if keys > _MOST_GATHERED_KEYS:
            yield spans[start:index]
            start, keys = index, 0
        keys += span.position + span.queries
    yield spans[start:]

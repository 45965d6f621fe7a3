"""Gives long runs of keys to one of torch's attention kernels, and merges its results with the tiles'.

A softmax over two sets of keys is the average of the softmax over each, weighted by its sum of exponentials.
So the library takes each long span, and each long prefix that many short spans share, and the tiles the rest.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels.portable import AttentionSpec, KeyTables, gather_keys
from rewardserve.models.engine.kernels.tiles import LONG_RUN_PAIRS, TiledKernels
from rewardserve.models.engine.prefix.packing import LONG_PREFIX, QuerySpan

_FEWEST_QUERIES = 512


class Library(NamedTuple):
    """An attention kernel that also returns the log-sum-exp."""

    name: str
    call: Callable[..., Sequence[Tensor]]
    step: int = 1
    """Lengths are made multiples of this, for a kernel that stops to plan for each new shape."""


def libraries_on(device: torch.device) -> list[Library]:
    aten = torch.ops.aten
    if device.type == "cpu":
        return [Library("torch's flash attention", aten._scaled_dot_product_flash_attention_for_cpu)]

    def cudnn(*tensors: Tensor, is_causal: bool, scale: float) -> Sequence[Tensor]:
        results: Sequence[Tensor] = aten._scaled_dot_product_cudnn_attention(
            *tensors, None, True, is_causal=is_causal, scale=scale
        )
        return results

    return [
        Library("torch's flash attention", aten._scaled_dot_product_flash_attention),
        Library("cuDNN's attention", cudnn, step=512),
    ]


class _Partial(NamedTuple):
    """Attention to some of the keys."""

    attended: Tensor
    log_sums: Tensor

    def merged(self, other: "_Partial") -> "_Partial":
        share = torch.sigmoid(other.log_sums - self.log_sums)[..., None].to(self.attended.dtype)
        return _Partial(self.attended.lerp(other.attended, share), self.log_sums.logaddexp(other.log_sums))


class _Fan(NamedTuple):
    """Consecutive short spans that have the same leading keys."""

    spans: list[QuerySpan]
    keys: int

    @property
    def rows(self) -> slice:
        return slice(self.spans[0].row, self.spans[-1].row + self.spans[-1].queries)


class _Plan(NamedTuple):
    long_spans: list[QuerySpan]
    fans: list[_Fan]
    tiles: Tensor
    """They cover the short spans, without the keys of their fans."""


class LibraryAttention:
    """Attends to long runs with a library's kernel. It serves layers with no window, cap or sinks."""

    def __init__(self, library: Library, kernels: TiledKernels) -> None:
        self.name = library.name
        self.least_pairs = LONG_RUN_PAIRS
        self.fewest_queries = _FEWEST_QUERIES
        self._library = library
        self._kernels = kernels
        self._planned: tuple[Tensor, _Plan | None] | None = None

    def takes(self, spans: Ints) -> bool:
        return any(self._divide(spans))

    def attend(
        self, queries: Tensor, keys_values: Tensor, cache: Tensor, tables: KeyTables, spec: AttentionSpec
    ) -> Tensor | None:
        if spec.window or spec.softcap or spec.sinks is not None:
            return None
        if not self._planned or self._planned[0] is not tables.arranged:  # Layers share a batch's tables.
            self._planned = tables.arranged, self._plan(tables, queries.shape[1] // keys_values.shape[2])
        if not (plan := self._planned[1]):
            return None
        attended = queries.new_empty(queries.shape)
        log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        if len(plan.tiles):
            short = replace(tables, arranged=plan.tiles)
            self._kernels.attend_tiles(queries, keys_values, cache, short, spec, attended, log_sums)
        for fan in plan.fans:
            prefix = fan.spans[0]._replace(
                position=fan.keys, queries=0, cached=min(fan.spans[0].cached, fan.keys)
            )
            seen, own = (
                gather_keys(prefix, keys_values, cache, tables),
                _Partial(attended[fan.rows], log_sums[fan.rows]),
            )
            attended[fan.rows] = self._with_prefix(own, queries[fan.rows], seen, spec)
        for span in plan.long_spans:
            rows = slice(span.row, span.row + span.queries)
            seen, earlier = gather_keys(span, keys_values, cache, tables), self._round_down(span.position)
            own = self._call(queries[rows], seen[earlier:], spec, causal=True)
            attended[rows] = self._with_prefix(own, queries[rows], seen[:earlier], spec)
        return attended

    def _with_prefix(self, own: _Partial, queries: Tensor, seen: Tensor, spec: AttentionSpec) -> Tensor:
        while len(seen):
            keys = len(seen) if self._library.step == 1 else 1 << len(seen).bit_length() - 1
            own, seen = own.merged(self._call(queries, seen[:keys], spec, causal=False)), seen[keys:]
        return own.attended

    def _call(self, queries: Tensor, seen: Tensor, spec: AttentionSpec, *, causal: bool) -> _Partial:
        """In a causal call the queries belong to the last keys, and fillers make the problem square."""
        before = len(seen) - len(queries) if causal else 0
        rows = slice(before, before + len(queries))
        if (step := self._library.step) > 1:
            after = -rows.stop % step
            queries = functional.pad(queries, (0, 0, 0, 0, before, after))
            seen = functional.pad(seen, (0, 0, 0, 0, 0, 0, 0, after)) if causal else seen
        by_head = (part.transpose(0, 1)[None] for part in (queries, *seen.unbind(1)))
        attended, log_sums, *_ = self._library.call(*by_head, is_causal=causal, scale=spec.scale)
        return _Partial(attended[0].transpose(0, 1)[rows], log_sums[0].flatten(1).T[rows])

    def _round_down(self, keys: int) -> int:
        return keys - keys % self._library.step

    def _plan(self, tables: KeyTables, group: int) -> _Plan | None:
        long_spans, fans = self._divide(tables.spans)
        if not (long_spans or fans):
            return None
        skipped = {span: fan.keys for fan in fans for span in fan.spans}
        spans = map(QuerySpan._make, tables.spans.tolist())
        short = [_without_keys(span, skipped.get(span, 0)) for span in spans if not self._is_long(span)]
        tiles = self._kernels.arrange(np.array(short, np.int32).reshape(-1, len(QuerySpan._fields)), group)
        return _Plan(long_spans, fans, upload(tiles, tables.arranged.device))

    def _divide(self, table: Ints) -> tuple[list[QuerySpan], list[_Fan]]:
        _, queries, position, *_ = table.T.astype(np.int64)
        if queries @ (position + queries) <= self.least_pairs:
            return [], []
        spans = list(map(QuerySpan._make, table.tolist()))
        runs = (list(run) for is_long, run in itertools.groupby(spans, self._is_long) if not is_long)
        fans = (fan._replace(keys=self._round_down(fan.keys)) for run in runs for fan in _fans_among(run))
        return list(filter(self._is_long, spans)), [
            fan for fan in fans if self._is_worth_a_call(fan.rows.stop - fan.rows.start, fan.keys)
        ]

    def _is_long(self, span: QuerySpan) -> bool:
        return self._is_worth_a_call(span.queries, span.position + span.queries)

    def _is_worth_a_call(self, queries: int, keys: int) -> bool:
        return queries >= self.fewest_queries and queries * keys > self.least_pairs


def _fans_among(spans: Sequence[QuerySpan]) -> Iterator[_Fan]:
    fan = _Fan([spans[0]], spans[0].position)
    for span in spans[1:]:
        keys = min(fan.keys, span.common)
        if keys >= max(LONG_PREFIX, fan.keys // 2):
            fan.spans.append(span)
            fan = _Fan(fan.spans, keys)
        else:
            yield fan
            fan = _Fan([span], span.position)
    yield fan


def _without_keys(span: QuerySpan, keys: int) -> QuerySpan:
    """Returns the span as if its sequence began after its first keys."""
    return span._replace(
        position=span.position - keys, mapping=span.mapping + keys, cached=max(span.cached - keys, 0)
    )

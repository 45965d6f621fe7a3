"""Replays small batches as CUDA graphs, where launching kernels one by one takes longer than they run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.inputs import EngineInput, Ints
from rewardserve.models.engine.offload import Recording
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import Pack, build_pack
from rewardserve.models.engine.runners.attention import PlacedPack, host_tables, join_tables, split_tables
from rewardserve.models.engine.runners.fused import FusedDecoder
from rewardserve.models.engine.weights.adapters import Adapters

_ROWS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_MOST_SEQUENCES = 32
_MOST_MAPPING_ENTRIES = 32768


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    blank: dict[str, Ints]
    """Tables of the recorded sizes, filled with entries that do nothing."""
    tables: Tensor
    states: Tensor


class GraphedDecoder(Recording):
    """A fused decoder with one recorded CUDA graph for each of several batch sizes."""

    @staticmethod
    def suits(decoder: FusedDecoder, devices: Sequence[torch.device], settings: EngineSettings) -> bool:
        one_gpu = len(set(devices)) == 1 and devices[0].type == "cuda"
        plain_matmuls = settings.quantization not in ("int8", "nf4")
        return one_gpu and plain_matmuls and decoder.attention.kernels["cuda"].recordable

    def __init__(self, decoder: FusedDecoder, device: torch.device, adapters: Adapters) -> None:
        self._decoder = decoder
        self._adapters = adapters
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self.record()

    def discard(self) -> None:
        self._recordings: dict[int, _Recording] = {}

    def record(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.device(self._device):
            # Largest first, so that the others fit in the memory that it took.
            self._recordings = {rows: self._record(rows) for rows in reversed(_ROWS)}

    def __call__(self, pack: Pack) -> Tensor:
        rows = next((rows for rows in _ROWS if rows >= len(pack.token_ids)), None)
        if rows is None or self._adapters.active or self._decoder.attention.pool.is_grown:
            return self._decoder(pack)
        recording = self._recordings[rows]
        tables = self._tables(pack.padded(rows))
        if any(len(tables[name]) > len(blank) for name, blank in recording.blank.items()):
            return self._decoder(pack)
        recording.tables.copy_(_fill(recording.blank, tables).pin_memory(), non_blocking=True)
        recording.graph.replay()
        return recording.states

    def _tables(self, pack: Pack) -> dict[str, Ints]:
        attention = self._decoder.attention
        return host_tables(pack, attention.kernels["cuda"], attention.shape)

    def _record(self, rows: int) -> _Recording:
        pack = build_pack([EngineInput([0] * rows, [rows - 1])], PrefixCache(0))
        sample = self._tables(pack)
        lengths = dict.fromkeys(sample, rows) | {
            "slot_mappings": _MOST_MAPPING_ENTRIES,
            "spans": len(sample["spans"]) + _MOST_SEQUENCES,
            "output_rows": _MOST_SEQUENCES,
            "output_spans": _MOST_SEQUENCES,
        }
        blank = {name: np.zeros((lengths[name], *sample[name].shape[1:]), np.int32) for name in sample}
        blank["keep_slots"][:] = self._decoder.attention.spare_slot
        tables = _fill(blank, sample).to(self._device)
        placed = PlacedPack(pack, {self._device: split_tables(tables, blank)})
        self._decoder.run(placed)  # compiles what it needs, which cannot happen while recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            states = self._decoder.run(placed)
        return _Recording(graph, blank, tables, states)


def _fill(blank: dict[str, Ints], tables: dict[str, Ints]) -> Tensor:
    filled = {name: np.concatenate([table, blank[name][len(table) :]]) for name, table in tables.items()}
    return torch.from_numpy(join_tables(filled))

"""Replays batches as CUDA graphs, where launching kernels one by one takes longer than they run."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import EngineInput, Ints
from rewardserve.models.engine.kernels.agreement import agrees
from rewardserve.models.engine.kernels.trials import dispensable, seconds_of
from rewardserve.models.engine.offload import Recording
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import Pack, build_pack
from rewardserve.models.engine.runners.attention import PlacedPack, host_tables, join_tables, split_tables
from rewardserve.models.engine.runners.fused import STATE_TOLERANCE, FusedDecoder
from rewardserve.models.engine.weights.adapters import Adapters

logger = logging.getLogger(__name__)

_SMALL_ROWS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_LARGE_ROWS = (2560, 3072, 4096, 6144, 8192)  # and the budget itself
_MOST_SEQUENCES = 32
_MOST_MAPPING_ENTRIES = 32768
_CLEARLY_FASTER = 0.9  # A graph keeps its batch's memory for good.


@dataclass(frozen=True)
class _Recording:
    replay: Callable[[], None]
    blank: dict[str, Ints]
    """Tables of the recorded sizes, filled with entries that do nothing."""
    tables: Tensor
    states: Tensor
    recorder: "_Recorder"
    """Its stream stays taken for as long as this lives."""


class GraphedDecoder(Recording):
    """A fused decoder with one recorded CUDA graph for each of several batch sizes."""

    @staticmethod
    def suits(decoder: FusedDecoder, devices: Sequence[torch.device], settings: EngineSettings) -> bool:
        one_gpu = len(set(devices)) == 1 and devices[0].type == "cuda"
        plain_matmuls = settings.quantization not in ("int8", "nf4")
        return one_gpu and plain_matmuls and decoder.attention.kernels["cuda"].recordable

    def __init__(
        self, decoder: FusedDecoder, device: torch.device, adapters: Adapters, budget: int = 0
    ) -> None:
        """Batches of up to `budget` rows get graphs too, as far as a trial finds those faster."""
        self._decoder = decoder
        self._kernels = decoder.attention.kernels[device.type]
        self._adapters = adapters
        self._device = device
        self._fewest_rows = dict.fromkeys(_SMALL_ROWS, 0)
        """For each recorded size, the smallest batch that gains by being padded to it."""
        with dispensable("a larger graph"):
            self._try_large_graphs(budget)
        self.record()

    @property
    def most_rows(self) -> int:
        return max(self._fewest_rows)

    def discard(self) -> None:
        self._recordings: dict[int, _Recording] = {}

    def record(self) -> None:
        if self.most_rows > _SMALL_ROWS[-1]:
            with dispensable("the largest graph"):  # On waking, there may be less memory than at the start.
                self._record_all()
                return
            self._fewest_rows = dict.fromkeys(_SMALL_ROWS, 0)
        self._record_all()

    def _record_all(self) -> None:
        recorder = _Recorder(self._device)
        # Largest first, so that the others fit in the memory that it took.
        self._recordings = {rows: self._record(rows, recorder) for rows in reversed(self._fewest_rows)}

    def __call__(self, pack: Pack) -> Tensor:
        needed = len(pack.token_ids)
        rows = next((rows for rows, fewest in self._fewest_rows.items() if fewest <= needed <= rows), None)
        is_as_recorded = not (self._adapters.active or self._decoder.attention.pool.is_grown)
        if rows and is_as_recorded and self._kernels.replays(pack.spans):
            states = self._replay(self._recordings[rows], pack.padded(rows))
            if states is not None:
                return states
        return self._decoder(pack)

    def _replay(self, recording: _Recording, pack: Pack) -> Tensor | None:
        tables = self._tables(pack)
        if any(len(tables[name]) > len(blank) for name, blank in recording.blank.items()):
            return None
        recording.tables.copy_(upload(_fill(recording.blank, tables), self._device))
        recording.replay()
        return recording.states

    def _tables(self, pack: Pack) -> dict[str, Ints]:
        return host_tables(pack, self._kernels, self._decoder.attention.shape)

    def _try_large_graphs(self, budget: int) -> None:
        """Goes up in size until launching from Python keeps up with the device."""
        for rows in sorted(each for each in {*_LARGE_ROWS, budget} if _SMALL_ROWS[-1] < each <= budget):
            if (share := self._share_of_time(rows)) > _CLEARLY_FASTER:
                return
            self._fewest_rows[rows] = int(rows * share)  # Half the rows take at least half the time.

    def _share_of_time(self, rows: int) -> float:
        """Returns a replay's time over that of launching from Python, or infinity if the replay is wrong."""
        pack = self._decoder.sample_pack(rows)
        launch = partial(self._decoder, pack)
        replay = partial(self._replay, self._record(rows, _Recorder(self._device)), pack)
        expected, found = launch(), replay()
        if found is None or not agrees(found[: len(expected)], expected, STATE_TOLERANCE):
            logger.warning("a graph of %d rows is not used, as its results differ", rows)
            return math.inf
        return seconds_of(replay, self._device, 1) / seconds_of(launch, self._device, 1)

    def _record(self, rows: int, recorder: "_Recorder") -> _Recording:
        pack = build_pack([EngineInput([0] * rows, [rows - 1])], PrefixCache(0))
        sample = self._tables(pack)
        is_small = rows <= _SMALL_ROWS[-1]
        sequences = _MOST_SEQUENCES if is_small else rows // _MOST_SEQUENCES
        lengths = dict.fromkeys(sample, rows) | {
            "slot_mappings": _MOST_MAPPING_ENTRIES if is_small else 16 * rows,
            "spans": len(sample["spans"]) + sequences,
            "output_rows": sequences,
            "output_spans": sequences,
        }
        blank = {name: np.zeros((lengths[name], *sample[name].shape[1:]), np.int32) for name in sample}
        blank["keep_slots"][:] = self._decoder.attention.spare_slot
        tables = torch.from_numpy(_fill(blank, sample)).to(self._device)
        # With no spans on the host, nothing that is recorded can depend on the sample's.
        host = replace(pack, spans=pack.spans[:0], output_spans=pack.output_spans[:0])
        placed = PlacedPack(host, {self._device: split_tables(tables, blank)})
        replay, states = recorder.record(partial(self._decoder.run, placed))
        return _Recording(replay, blank, tables, states, recorder)


class _Recorder:
    """Records graphs that share their memory, on a stream that no other recorder's graphs have.

    torch deals out a few streams in turn. Graphs of one stream share a cuBLAS workspace, which torch frees
    when the first of them goes, as another model's do in a reload.
    """

    _alive: ClassVar[WeakSet["_Recorder"]] = WeakSet()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        taken = {each._stream.cuda_stream for each in self._alive}
        for _ in range(len(taken) + 1):
            self._stream: torch.cuda.Stream = torch.cuda.Stream(device)
            if self._stream.cuda_stream not in taken:
                break
        self._alive.add(self)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns the function that replays the run, and the tensor that it fills."""
        with torch.cuda.device(self._device):
            run()  # compiles what it needs, which cannot happen while recording
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph.replay, run()


def _fill(blank: dict[str, Ints], tables: dict[str, Ints]) -> Ints:
    filled = {name: np.concatenate([table, blank[name][len(table) :]]) for name, table in tables.items()}
    return join_tables(filled)

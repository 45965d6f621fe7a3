"""Builds the C++ kernels with the machine's C++ compiler, keeps the result, and calls it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from rewardserve.models.core.cache_folder import cache_folder
from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.kernels.portable import AttentionSpec, KeyTables, Norm, Rotation, Rows
from rewardserve.models.engine.kernels.tiles import TiledKernels, cut_tiles

_SOURCES = tuple(Path(__file__).with_name(name) for name in ("native.cpp", "matmul.cpp"))
_HEADER = Path(__file__).with_name("vectors.h")
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp")
_SUFFIXES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}


class NativeKernels(TiledKernels):
    """The C++ kernels for CPUs. Raises OSError or ValueError, with the reason, if they cannot be used."""

    def __init__(self, dtype: torch.dtype, *head_widths: int) -> None:
        if dtype not in _SUFFIXES:
            raise ValueError(f"they do not cover {dtype}")
        self._library = load_library(os.environ.get("CXX", "c++"))
        self._dtype = dtype
        self.fixed_order = dtype == torch.float32  # The matmul takes no other.
        self._lanes: int = self._library.lanes()
        if any(width % self._lanes for width in head_widths):
            raise ValueError(f"the head width is not a multiple of {self._lanes}")
        self.name = f"native, {32 * self._lanes}-bit vectors"

    def add_and_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> Rows:
        if residual.shape[1] % self._lanes:
            return super().add_and_norm(residual, update, norm, dtype)
        normed = torch.empty_like(residual, dtype=dtype)
        self._call("add_and_norm", residual, update, norm.weight, normed, *residual.shape, float(norm.eps))
        return normed

    def rotate(
        self, heads: Tensor, query_heads: int, key_heads: int, by: Rotation, norms: tuple[Norm, Norm] | None
    ) -> None:
        rows, _, width = heads.shape
        if width % (2 * self._lanes):
            super().rotate(heads, query_heads, key_heads, by, norms)
            return
        weights = [norm.weight for norm in norms] if norms else [None, None]
        eps = float(norms[0].eps) if norms else 0.0
        self._call("rotate", heads, *by, *weights, rows, query_heads, key_heads, width, eps)

    def gate(self, gate_up: Tensor, dtype: torch.dtype) -> Rows:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        if width % self._lanes:
            return super().gate(gate_up, dtype)
        gated = gate_up.new_empty(rows, width)
        self._call("gate", gate_up, gated, rows, width)
        return gated

    def arrange(self, spans: Ints, group: int) -> Ints:
        return cut_tiles(spans, group, self._library.tile_columns())

    def attend_tiles(
        self,
        queries: Tensor,
        keys_values: Tensor,
        cache: Tensor,
        tables: KeyTables,
        spec: AttentionSpec,
        attended: Tensor,
        log_sums: Tensor | None = None,
    ) -> None:
        sinks = None if spec.sinks is None else spec.sinks.float()
        tensors = (
            queries,
            keys_values,
            cache,
            tables.slot_mappings,
            sinks,
            attended,
            log_sums,
            tables.arranged,
        )
        sizes = (len(tables.arranged), queries.stride(0), keys_values.stride(0), queries.shape[1])
        shape = keys_values.shape[2:]
        self._call("attend", *tensors, *sizes, *shape, spec.window, float(spec.scale), float(spec.softcap))

    def can_multiply(self, weight: Tensor) -> bool:
        return weight.dtype == torch.float32 and not len(weight) % self._library.panel_outputs()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Returns a matmul on weights laid out once, in which no row's result depends on another row."""
        outputs, width = weight.shape
        panels = weight.view(-1, self._library.panel_outputs(), width).mT.contiguous()
        strip_rows = self._library.strip_rows()

        def matmul(inputs: Tensor) -> Tensor:
            rows = len(inputs)
            strips, results = inputs.new_empty(rows + strip_rows, width), inputs.new_empty(rows, outputs)
            self._call("matmul", inputs.contiguous(), strips, panels, bias, results, rows, width, outputs)
            return results

        return matmul

    def _call(self, name: str, *arguments: Tensor | int | float | None) -> None:
        function = self._library[f"{name}_{_SUFFIXES[self._dtype]}"]
        function(*map(as_c, (*arguments, torch.get_num_threads())))


def as_c(value: Tensor | int | float | None) -> ctypes.c_void_p | ctypes.c_int64 | ctypes.c_double:
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_void_p(None if value is None else value.data_ptr())


@functools.cache
def load_library(compiler: str, files: tuple[Path, ...] = _SOURCES) -> ctypes.CDLL:
    command = [*shlex.split(compiler), *_FLAGS]
    # The predefined macros name the compiler and the instruction sets, so machines can share a cache folder.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = b"".join(file.read_bytes() for file in (*files, _HEADER))
    digest = hashlib.sha256(repr(command).encode() + macros + sources).hexdigest()[:16]
    folder = cache_folder()
    library = folder / f"kernels-{digest}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library.name)
            _run([*command, "-shared", "-fPIC", *map(str, files), "-o", str(built)])
            built.replace(library)
    return ctypes.CDLL(str(library))


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise OSError(f"there is no C++ compiler named {command[0]!r} (install g++, or set CXX)") from None
    except subprocess.CalledProcessError as error:
        complaint = error.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise OSError(f"{command[0]} failed: {complaint}") from None

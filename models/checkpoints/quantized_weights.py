"""Joins each quantized weight to its scales, so that nothing can read its bytes as numbers."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rewardserve.models.checkpoints.tensors import MappedFiles, StoredTensor, name_some
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.saved_format import Block, SavedFormat
from rewardserve.models.engine.weights.quantization import widened

# Activations and the attention cache keep their precision, and symmetric weights have no zero point.
_UNUSED_SCALES = re.compile(
    r"\.((input|output|activation|q|k|v|kv)_(scale|scale_ub|zero_point)|weight_zero_point)$|_activation_scale$"
)
_FOUR_BIT_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_FOUR_BIT_TABLES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_MXFP4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@dataclass(frozen=True)
class QuantizedWeight(StoredTensor):
    """A weight that is stored in several tensors. Its `shape` and its values are the unquantized ones."""

    companions: tuple[StoredTensor, ...] = field(kw_only=True)

    def load(self) -> Tensor:
        return self.mapped(MappedFiles())

    def mapped(self, files: MappedFiles) -> Tensor:
        return self.widened(files, torch.float32)

    def widened(self, files: MappedFiles, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def as_stored(self, files: MappedFiles) -> dict[str, Tensor]:
        """Returns the stored tensors. The small ones are copies, which no later write to the file changes."""
        copies = {each.name: each.mapped(files).clone() for each in self.companions}
        return {self.name: files[self.file][self.name], **copies}

    def _values_and_factors(self, files: MappedFiles) -> tuple[Tensor, Tensor]:
        """Returns the stored values and their float32 factors, if the one companion is the scales."""
        values, scales = self.as_stored(files).values()
        # `weight_scale_inv` is a factor too. In a byte, a scale is the exponent of a power of two.
        scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        if not scales.isfinite().all():
            raise LoadError(f"the scales of {self.name} in {self.file} are not all finite")
        return values, scales


@dataclass(frozen=True)
class ScaledWeight(QuantizedWeight):
    """Bytes with a scale for each block, where a block may be a row or the whole weight."""

    block: Block = field(kw_only=True)

    def values_and_scales(self, files: MappedFiles) -> tuple[Tensor, Tensor]:
        """Returns the bytes, and float32 scales [outputs, groups of inputs]."""
        values, scales = self._values_and_factors(files)
        grid = scales.reshape(*self.shape[:-2], *_grid(self.shape, self.block))
        return values, grid.repeat_interleave(self.block[0], -2)[..., : self.shape[-2], :]

    def widened(self, files: MappedFiles, dtype: torch.dtype) -> Tensor:
        return widened(*self.values_and_scales(files), self.block[1], dtype)


@dataclass(frozen=True)
class Int8Weight(QuantizedWeight):
    """The 8 bits of bitsandbytes, with each row's largest magnitude."""

    def widened(self, files: MappedFiles, dtype: torch.dtype) -> Tensor:
        values, largest, *_ = self.as_stored(files).values()
        return widened(values, largest.float()[:, None] / 127, self.shape[1], dtype)


@dataclass(frozen=True)
class FourBitWeight(QuantizedWeight):
    """The nf4 or fp4 of bitsandbytes."""

    def widened(self, files: MappedFiles, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        tables = self.as_stored(files)
        packed = tables.pop(self.name)
        weight: Tensor = dequantize_4bit(packed, QuantState.from_dict(tables, device=packed.device))
        return weight.reshape(self.shape).to(dtype)


@dataclass(frozen=True)
class Mxfp4Experts(QuantizedWeight):
    """The experts of gpt-oss, stored as [experts, outputs, blocks, bytes] with two inputs in each byte."""

    def widened(self, files: MappedFiles, dtype: torch.dtype) -> Tensor:
        table, weight = torch.tensor(_MXFP4_VALUES), torch.empty(self.shape, dtype=dtype)
        for expert, pairs, scales in zip(weight, *self._values_and_factors(files), strict=True):
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
            expert.copy_((table[codes.int()] * scales[..., None]).flatten(1).T)
        return weight


def join_quantized(stored: dict[str, StoredTensor], saved: SavedFormat | None) -> dict[str, StoredTensor]:
    if saved is None or saved.layout == "foreign":
        return stored
    tensors, used = {}, set()
    for name, tensor in stored.items():
        weight = _READERS[saved.layout](tensor, stored, saved)
        tensors[name.removesuffix("_blocks") if weight else name] = weight or tensor
        used |= {each.name for each in weight.companions} if weight else set()
    tensors = {
        name: each for name, each in tensors.items() if not (name in used or _UNUSED_SCALES.search(name))
    }
    if bare := [name for name, each in tensors.items() if each.in_bytes and len(each.shape) > 1]:
        raise LoadError(f"{tensors[bare[0]].file} has quantized weights with no scales: {name_some(bare)}")
    return tensors


def _scaled(
    values: StoredTensor, stored: Mapping[str, StoredTensor], saved: SavedFormat
) -> ScaledWeight | None:
    scales = stored.get(f"{values.name}_scale_inv") or stored.get(f"{values.name}_scale")
    if not (scales and values.in_bytes and len(values.shape) > 1):
        return None
    *stacked, outputs, inputs = values.shape
    for block in (*saved.blocks, (1, inputs), (outputs, inputs)):
        if _without_ones(scales.shape) == _without_ones((*stacked, *_grid(values.shape, block))):
            return ScaledWeight(values.file, values.name, values.shape, companions=(scales,), block=block)
    raise LoadError(
        f"{values.file} has scales of shape {scales.shape} for {values.name}, of shape {values.shape}, "
        "which fits neither rows nor the blocks in config.json"
    )


def _mxfp4(values: StoredTensor, stored: Mapping[str, StoredTensor], _: SavedFormat) -> Mxfp4Experts | None:
    scales = stored.get(f"{values.name.removesuffix('_blocks')}_scales")
    if not (scales and values.in_bytes and len(values.shape) == 4 and scales.shape == values.shape[:-1]):
        return None
    experts, outputs, blocks, block_bytes = values.shape
    shape = experts, 2 * blocks * block_bytes, outputs
    return Mxfp4Experts(values.file, values.name, shape, companions=(scales,))


def _bitsandbytes(
    values: StoredTensor, stored: Mapping[str, StoredTensor], _: SavedFormat
) -> QuantizedWeight | None:
    def present(stem: str, endings: tuple[str, ...]) -> tuple[StoredTensor, ...]:
        return tuple(stored[stem + ending] for ending in endings if stem + ending in stored)

    if state := present(values.name, _FOUR_BIT_STATES):
        companions = (*state, *present(values.name, _FOUR_BIT_TABLES))
        return FourBitWeight(values.file, values.name, _stated_shape(state[0]), companions=companions)
    layer = values.name.removesuffix(".weight")
    largest, order = present(layer, (".SCB",)), present(layer, (".weight_format",))
    if not (values.in_bytes and largest and largest[0].shape == values.shape[:1]):
        return None
    if order and order[0].load().any():
        raise LoadError(
            f"{values.file} has {values.name} in the order of one GPU; save it with a newer bitsandbytes"
        )
    return Int8Weight(values.file, values.name, values.shape, companions=(*largest, *order))


_READERS = {"scaled": _scaled, "bitsandbytes": _bitsandbytes, "mxfp4": _mxfp4}


def _stated_shape(state: StoredTensor) -> tuple[int, ...]:
    try:
        return tuple(map(int, json.loads(state.load().numpy().tobytes())["shape"]))
    except (LookupError, TypeError, ValueError) as error:
        raise LoadError(f"{state.name} in {state.file} is corrupt: {error!r}") from error


def _grid(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]

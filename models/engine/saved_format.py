"""Tells from a config how a checkpoint's weights were quantized before they were saved."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError

_SCALED_LAYOUTS = ("float-quantized", "int-quantized", "naive-quantized")
Block = tuple[int, int]


@dataclass(frozen=True)
class SavedFormat:
    """A format of quantized weights."""

    name: str
    layout: Literal["scaled", "bitsandbytes", "mxfp4", "foreign"]
    """`scaled` is bytes times scales. Only a `foreign` format's own library can read it."""
    blocks: tuple[Block, ...] = ()
    """The (outputs, inputs) that share a scale, where that is less than a whole row."""

    @classmethod
    def declared_in(cls, config: Mapping[str, Any]) -> "SavedFormat | None":
        """Reads the contents of a config.json. Returns None for a checkpoint in floating point."""
        text = config.get("text_config")
        declared = config.get("quantization_config") or (
            isinstance(text, dict) and text.get("quantization_config")
        )
        try:
            return _parse(declared) if declared else None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise LoadError(f"the quantization_config in config.json is not understood: {error!r}") from error


def saved_format(config: Any) -> SavedFormat | None:
    """Reads a config of transformers."""
    return SavedFormat.declared_in(config.to_dict())


def with_saved_format(settings: EngineSettings, config: Any) -> EngineSettings:
    """Settles `quantization`, whose default means the weights as they were saved."""
    saved = saved_format(config)
    if saved and saved.layout == "foreign" and settings.quantization != "none":
        raise LoadError(
            f"this checkpoint was saved quantized as {saved.name}, so it cannot be given "
            f"{settings.quantization} too; leave quantization out, or give the unquantized checkpoint"
        )
    if saved and saved.layout == "bitsandbytes" and settings.quantization == "none" and saved.name != "fp4":
        return replace(settings, quantization="int8" if saved.name == "int8" else "nf4")
    return settings


def _parse(declared: Mapping[str, Any]) -> SavedFormat:
    if declared.get("load_in_8bit"):
        return SavedFormat("int8", "bitsandbytes")
    if declared.get("load_in_4bit"):
        return SavedFormat("nf4" if declared.get("bnb_4bit_quant_type") == "nf4" else "fp4", "bitsandbytes")
    method = declared["quant_method"]
    if method in ("fp8", "fbgemm_fp8"):
        block = declared.get("weight_block_size")
        return SavedFormat("fp8", "scaled", (_block(*block),) if block else ())
    if method == "mxfp4":
        return SavedFormat("mxfp4", "mxfp4")
    if method == "compressed-tensors" and (scaled := _compressed_tensors(declared)):
        return scaled
    return SavedFormat(str(getattr(method, "value", method)), "foreign")


def _compressed_tensors(declared: Mapping[str, Any]) -> SavedFormat | None:
    """Recognises symmetric bytes that are neither packed, sparse nor transformed."""
    sparse = (declared.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if declared.get("format") not in _SCALED_LAYOUTS or sparse or declared.get("transform_config"):
        return None
    schemes = [group["weights"] for group in declared["config_groups"].values() if group.get("weights")]
    if not schemes or any(
        each.get("num_bits", 8) != 8 or not each.get("symmetric", True) for each in schemes
    ):
        return None
    blocks = [_block(*each["block_structure"]) for each in schemes if each.get("strategy") == "block"]
    groups = [_block(1, each["group_size"]) for each in schemes if each.get("strategy") == "group"]
    name = "fp8" if schemes[0].get("type") == "float" else "scaled int8"
    return SavedFormat(name, "scaled", (*blocks, *groups))


def _block(outputs: int, inputs: int) -> Block:
    if min(outputs, inputs) < 1:
        raise ValueError(f"a block of {outputs} by {inputs}")
    return int(outputs), int(inputs)

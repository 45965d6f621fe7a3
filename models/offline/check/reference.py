"""The reference for `check`: any kind of model, on transformers' own layers, one input at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, cast

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError, ModelFault
from rewardserve.models.engine.backbone import Backbone, HeadLoader
from rewardserve.models.engine.inputs import Adapter, EngineInfo, EngineInput, EngineOutput, Head
from rewardserve.models.kinds import parse_settings
from rewardserve.models.kinds.base.backbone_kind import family_of
from rewardserve.models.loading import build, prepare
from rewardserve.models.model import RewardModel
from rewardserve.models.runtime.resources import Resources

_MEMORY_HEADROOM = 1.25


def load_plain(settings: Mapping[str, Any]) -> RewardModel:
    """Loads the reference. With no `dtype`, it runs in float32 if that fits, and otherwise in bfloat16."""
    prepared = prepare(parse_settings({**settings, "dtype": settings.get("dtype") or "float32"}))
    if not settings.get("dtype"):
        prepared = replace(prepared, engine=_widest_that_fits(family_of(prepared), prepared.engine))
    return build(prepared, _PlainResources())


def _widest_that_fits(family: Family, engine: EngineSettings) -> EngineSettings:
    weights = sum(prod(tensor.shape) for tensor in family.checkpoint.tensors.values())
    free = _free_bytes(engine)
    if 4 * weights * _MEMORY_HEADROOM <= free:
        return replace(engine, dtype="float32")
    if 2 * weights * _MEMORY_HEADROOM <= free:
        return replace(engine, dtype="bfloat16")
    raise LoadError(
        f"the unquantized reference needs about {2 * weights * _MEMORY_HEADROOM / 1e9:.1f} GB, and "
        f"{engine.device} has {free / 1e9:.1f} GB free; choose another place with --reference-device"
    )


def _free_bytes(engine: EngineSettings) -> int:
    if engine.device == "cpu":
        return int(psutil.virtual_memory().available)
    return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in _gpus(engine))


def _gpus(engine: EngineSettings) -> range:
    first = torch.device(engine.device).index or 0
    return range(first, first + engine.gpus)


class _PlainBackbone:
    """A backbone that replaces the engine and shares no code with it."""

    def __init__(self, family: Family, engine: EngineSettings, max_length: int) -> None:
        placement: dict[str, Any] = {"device_map": engine.device}
        if engine.gpus > 1:
            free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in _gpus(engine)}
            placement = {"device_map": "balanced", "max_memory": free}
        capped = getattr(family.config.get_text_config(), "attn_logit_softcapping", None)
        attention = {"attn_implementation": "eager"} if capped else {}  # The default can leave the cap out.
        # A checkpoint that was saved quantized is widened, unless only its own library can read it.
        self._model = family.load_model(dtype=getattr(torch, engine.dtype), **placement, **attention)
        if adapter := family.checkpoint.load_adapter():
            _merge(adapter, self._model)
        self._whole_classifier = family.whole_classifier
        self.output_device = torch.device(engine.device)
        self.info = EngineInfo(engine.device, engine.dtype, "none", "plain", max_length, deterministic=True)

    def load_head(self, load: HeadLoader) -> Head:
        return load(self.output_device)

    async def run(self, inputs: Sequence[EngineInput]) -> EngineOutput:
        return EngineOutput([self._run(item) for item in inputs], computed_tokens=sum(map(len, inputs)))

    def close(self) -> None:
        del self._model

    @torch.inference_mode()
    def _run(self, item: EngineInput) -> NDArray[np.float32] | ModelFault:
        arrays = {"input_ids": item.token_ids.tolist(), "token_type_ids": item.token_type_ids}
        output = self._model(
            **{name: torch.tensor([ids], device=self._model.device) for name, ids in arrays.items() if ids},
            **{name: value.to(self._model.device) for name, value in (item.model_kwargs or {}).items()},
        )
        states = output.logits if self._whole_classifier else output.last_hidden_state[0]
        next_ids = torch.tensor(np.append(item.token_ids[1:], -1)[item.positions], device=self.output_device)
        values = item.head(states[item.positions.tolist()].to(self.output_device, torch.float32), next_ids)
        if not values.isfinite().all():
            return ModelFault("non_finite", "plain transformers gave a value that is not a finite number")
        return values.cpu().numpy()


def _merge(adapter: Adapter, model: torch.nn.Module) -> None:
    weights = dict(model.named_parameters())
    for name, (down, up) in adapter.layers.items():
        weight = weights.get(f"{name}.weight")
        if weight is None or weight.shape != (len(up), down.shape[1]):
            raise LoadError(f"the adapter's weights for {name} fit no linear layer of its base model")
        weight.data += (up @ down).to(weight)


class _PlainResources(Resources):
    def acquire(self, family: Family, engine: EngineSettings, max_length: int) -> Backbone:
        return _PlainBackbone(family, engine, max_length)

    def release(self, backbone: Backbone) -> None:
        cast(_PlainBackbone, backbone).close()

"""Reads an input that is the beginning of another from that one's pass, whatever the backend or its cache."""

from collections.abc import Sequence

import numpy as np

from rewardserve.models.core.errors import ModelFault
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.inputs import EngineInput, HeadOutput
from rewardserve.models.runtime.call import Call


async def run_nested(
    backbone: Backbone, inputs: Sequence[EngineInput], call: Call
) -> list[HeadOutput | ModelFault]:
    """Does `call.run` for inputs with one head, on a model whose states never depend on later tokens."""
    nests = _nests(inputs)
    outputs = await call.run(backbone, [_merged([inputs[at] for at in nest]) for nest in nests])
    results: dict[int, HeadOutput | ModelFault] = {}
    for nest, output in zip(nests, outputs, strict=True):
        if isinstance(output, ModelFault):
            results[nest[0]] = output
        else:
            ends = np.cumsum([len(inputs[at].positions) for at in nest])
            results.update(zip(nest, np.split(output, ends[:-1]), strict=True))
    # The beginning of an input that failed may be sound, and may be another pair's.
    again = [at for at in range(len(inputs)) if at not in results]
    results.update(zip(again, await call.run(backbone, [inputs[at] for at in again]), strict=True))
    return [results[at] for at in range(len(inputs))]


def _nests(inputs: Sequence[EngineInput]) -> list[list[int]]:
    """Groups the inputs' indices, so that each group's first input begins with all its others."""
    nests: list[list[int]] = []
    for at in sorted(range(len(inputs)), key=lambda at: inputs[at].key, reverse=True):
        if nests and inputs[nests[-1][0]].key.startswith(inputs[at].key):
            nests[-1].append(at)
        else:
            nests.append([at])
    return nests


def _merged(nest: Sequence[EngineInput]) -> EngineInput:
    positions = np.concatenate([each.positions for each in nest])
    return EngineInput(nest[0].token_ids, positions, nest[0].head, reusable=nest[0].reusable)

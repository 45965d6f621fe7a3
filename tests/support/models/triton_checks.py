"""Checks of the GPU kernels that need no GPU. Run as `python -m tests.support.models.triton_checks NAME`.

`interpreted` needs TRITON_INTERPRET=1, and `compiled` needs it unset.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.engine.kernels import trials
from rewardserve.models.engine.kernels.library_attention import LibraryAttention, libraries_on
from rewardserve.models.engine.kernels.portable import AttentionSpec, KeyTables, Norm, Rotation
from rewardserve.models.engine.kernels.triton_launch import FixedOrderTritonKernels, TritonKernels
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import build_pack
from rewardserve.models.engine.runners import fused
from rewardserve.models.engine.runners.attention import HeadShape, TreeAttention
from rewardserve.models.engine.runners.invariance import is_batch_invariant
from rewardserve.models.engine.runners.tree import TreeRunner
from rewardserve.models.engine.weights.adapters import Adapters
from rewardserve.models.engine.weights.projections import Projector
from tests.support.models import kernels as checks
from tests.support.models.decoders import VOCABULARY, group, plain_states, tiny_decoder

CPU, FLOAT = torch.device("cpu"), torch.float32
SHAPE = HeadShape(2, 1, 16)


def _dot_term_by_term(_builder, a, b, sums, *_):
    """Sums every row alike, as a GPU does. The interpreter's own dot is NumPy's, whose bits vary by row."""
    total = sums.data.copy()
    for column, row in zip(a.data.T.astype(total.dtype), b.data.astype(total.dtype), strict=True):
        total += column[:, None] * row
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def interpreted():
    interpreter.InterpreterBuilder.create_dot = _dot_term_by_term
    usual, fixed = TritonKernels(CPU, FLOAT, 24), FixedOrderTritonKernels(CPU, FLOAT, 16)
    fixed.confirm(CPU, FLOAT, 16)
    checks.check_row_steps(usual, CPU, FLOAT)
    for rule in ("causal", "capped", "sinks"):
        checks.check_attention(usual, CPU, FLOAT, checks.RULES[rule], HeadShape(2, 1, 24), longest_branch=90)
    checks.check_attention(fixed, CPU, FLOAT, checks.RULES["window"], SHAPE, longest_branch=60)
    for rule in ("causal", "window"):
        checks.check_fixed_order_attention(fixed, CPU, FLOAT, checks.RULES[rule], SHAPE, length=120)
    checks.check_matmul(fixed, CPU, FLOAT, rows=600)

    narrow = TritonKernels(CPU, torch.float16, 16)
    for matmuls in narrow.fused_matmuls[:2]:
        checks.check_fused_matmuls(matmuls, CPU, torch.float16)
    checks.check_long_runs(narrow, LibraryAttention(*libraries_on(CPU), narrow), CPU, torch.float16, SHAPE)
    checks.check_long_runs(narrow, narrow.own_long_runs()[0], CPU, torch.float16, SHAPE, stem=500)
    _check_whole_models(usual, fixed, narrow.fused_matmuls[:1])


def _check_whole_models(usual, fixed, fused_matmuls):
    runner, _ = _tiny_runner(fixed)
    assert is_batch_invariant(runner, VOCABULARY, 44)

    usual.fused_matmuls, fused._FEWEST_ROWS_TO_FUSE = fused_matmuls, 1
    trials.seconds_of = lambda trial, *_: 1 if trial.args[-1] is None else 0.5
    runner, expected = _tiny_runner(usual)
    assert runner.decoder.try_fused_matmuls(8) == ["rotation", "gate", "norm"]
    norms, add_and_norm = [], usual.add_and_norm
    usual.add_and_norm = lambda *given: norms.append(given) or add_and_norm(*given)
    usual.rotate = usual.gate = None
    np.testing.assert_allclose(np.concatenate(runner.start(group(9, 2, 3)).outputs()), expected, atol=1e-4)
    assert len(norms) == 1  # The first has no matmul before it.


def _tiny_runner(kernels):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    model = tiny_decoder("qwen3", num_attention_heads=2, num_key_value_heads=1, **sizes)
    expected, by_device = plain_states(model, group(9, 2, 3)), {"cpu": kernels, "cuda": kernels}
    projector = Projector(EngineSettings("cuda", "float32"), by_device, Adapters(model), kernels.fixed_order)
    decoder = fused.FusedDecoder(model, TreeAttention(SHAPE, [CPU] * 2, by_device, FLOAT, 100), projector)
    assert projector.fixed_order == kernels.fixed_order
    return TreeRunner(decoder, PrefixCache(100), 1000, heads_apart=kernels.fixed_order), expected


def compiled(capability="90"):
    """Compiles the kernels to machine code for a GPU, at the sizes of Qwen3-0.6B, and launches none."""
    target, built, run = GPUTarget("cuda", int(capability), 32), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = lambda *given, **named: built.append(run(*given, **named | {"warmup": True}))
    dtype = torch.bfloat16
    usual, fixed = TritonKernels(CPU, dtype, 128), FixedOrderTritonKernels(CPU, dtype, 128)
    rows, weight, norm = (
        torch.zeros(4, 1024, dtype=dtype),
        torch.zeros(4096, 1024, dtype=dtype),
        Norm(torch.ones(128), 1e-6),
    )
    begun = usual.fused_matmuls[0].added(
        rows, weight[:1024], None, rows.float(), Norm(torch.ones(1024), 1e-6)
    )
    usual.fused_matmuls[0].gated(begun, weight, None)
    usual.fused_matmuls[0].rotated(rows, weight, None, 16, 8, Rotation(*torch.zeros(2, 4, 128)), (norm, norm))

    pack = build_pack(group(2100, 1), PrefixCache(0))
    tables = KeyTables(pack.spans, *map(torch.from_numpy, (usual.arrange(pack.spans, 2), pack.slot_mappings)))
    heads = torch.zeros(2110, 2, 16, 128, dtype=dtype)
    problem = (heads[:, 0], heads[:, 1].unflatten(1, (2, 8)), heads, tables, AttentionSpec(0.1))
    fixed.attend(*problem)
    fixed.linear(weight, None)(rows)
    usual.own_long_runs()[0].attend(*problem)
    usual.attend_tiles(*problem[:4], AttentionSpec(0.1, sinks=torch.zeros(16)), heads, torch.zeros(2110, 16))
    assert {"linear", "added", "gated", "rotated", "attend"} <= {kernel.name for kernel in built}
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 227 * 1024 for kernel in built)
    multiplying = [kernel.asm["ptx"] for kernel in built if kernel.name != "gate"]
    assert not any("ld.global.b16" in code for code in multiplying), "a kernel loads one value at a time"
    return built


if __name__ == "__main__":
    {"interpreted": interpreted, "compiled": compiled}[sys.argv[1]]()

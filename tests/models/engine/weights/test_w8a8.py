import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rewardserve.models import load
from rewardserve.models.engine.kernels.int8 import choice
from rewardserve.models.engine.kernels.int8.native import NativeInt8Matmul
from rewardserve.models.engine.kernels.int8.portable import Int8Matmul, LibraryInt8Matmul
from rewardserve.models.engine.kernels.int8.rotation import narrow_inputs, narrow_weight, restore_inputs
from rewardserve.models.engine.kernels.portable import Kernels
from rewardserve.models.engine.weights import quantization
from rewardserve.models.offline.check import measure
from rewardserve.models.offline.check.samples import built_in_examples
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.decoders import (
    backbone_of,
    group,
    plain_states,
    random_tree,
    run_on,
    tiny_decoder,
    variant,
    with_random_adapter,
)
from tests.support.models.heads import PAIRS
from tests.support.models.int8 import SHAPES, check_matmul, check_rows, with_outliers

CPU = torch.device("cpu")
MATMULS = [Int8Matmul, LibraryInt8Matmul, NativeInt8Matmul]


def distance(backbone, model, sequences):
    states, exact = np.concatenate(run_on(backbone, sequences).outputs), plain_states(model, sequences)
    return np.linalg.norm(states - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("rows", "width", "outputs"), SHAPES)
@pytest.mark.parametrize("matmul", MATMULS)
def test_a_matmul_sums_the_rotated_bytes_exactly(matmul, rows, width, outputs):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        check_matmul(matmul(), "cpu", dtype, rows, width, outputs)


@pytest.mark.parametrize("width", [1, 100, 576, 1536])
def test_rows_are_rotated_and_can_be_restored(width):
    rows = with_outliers(5, width)
    check_rows(narrow_inputs(rows), rows)
    restored = restore_inputs(narrow_inputs(rows), width)
    assert (restored - rows).norm() < 0.02 * rows.norm()


def test_the_rotation_saves_small_inputs_that_lie_beside_a_large_one():
    rows, weight = torch.randn(2, 64, 1024, generator=torch.Generator().manual_seed(0))
    rows[:, 7], weight[:, 7] = 300, 0
    step = rows.abs().amax(1, keepdim=True) / 127
    unrotated, exact = (rows / step).round() * step @ weight.T, rows @ weight.T
    rotated = NativeInt8Matmul()(rows, narrow_weight(weight), None, torch.float32)
    assert (rotated - exact).norm() < 0.3 * (unrotated - exact).norm()


@pytest.mark.parametrize("matmul", MATMULS)
def test_no_row_changes_another_and_a_bad_row_stays_bad(matmul):
    rows, weight = with_outliers(40, 200), narrow_weight(with_outliers(30, 200))
    alone = matmul()(rows[17:18], weight, None, torch.float32)
    rows[16], rows[18, 150], rows[19, 3], rows[20] = 1e6, torch.nan, torch.inf, 0
    together = matmul()(rows, weight, None, torch.float32)
    assert torch.equal(together[17:18], alone)
    assert not together[18:20].isfinite().any()
    assert not together[20].any()


def test_a_matmul_that_saturates_is_not_used(monkeypatch, caplog):
    class Saturating(Int8Matmul):
        def _sums(self, rows, weight):
            pairs = ((rows.int()[:, None] + 128) * weight.int()).unflatten(-1, (-1, 2)).sum(-1)
            return pairs.clamp(-(2**15), 2**15 - 1).sum(-1) - 128 * weight.sum(1)

    assert type(choice.choose_matmul.__wrapped__(CPU, 512)) is NativeInt8Matmul
    monkeypatch.setattr(choice, "NativeInt8Matmul", Saturating)
    assert type(choice.choose_matmul.__wrapped__(CPU, 512)) is Int8Matmul
    assert "its sums are wrong" in caplog.text


@pytest.mark.parametrize(
    ("model", "path"),
    [
        (lambda: variant("llama-biased"), "fused"),
        (lambda: tiny_decoder("qwen3", hidden_size=100, intermediate_size=171), "fused"),
        (lambda: variant("gemma2"), "packed"),
    ],
)
def test_states_are_near_and_other_inputs_do_not_move_them(model, path):
    model, own = model(), group(70, 3)
    backbone = backbone_of(model, quantization="w8a8", prefix_cache_mb=0)
    assert backbone.info.path == path
    assert backbone.info.kernels["products"].startswith("int8, native")
    assert 1e-3 < distance(backbone, model, random_tree(0)) < 0.05
    if path == "fused":
        alone = run_on(backbone, own[1:2]).outputs[0]
        for seed in range(3):
            assert run_on(backbone, own + random_tree(seed)).outputs[1].tobytes() == alone.tobytes()


class AsOnAGpu(Kernels):
    narrows_to_int8 = True

    def __init__(self, monkeypatch):
        self.narrowed = 0
        monkeypatch.setattr(NativeInt8Matmul, "narrows_as_kernels_do", True)
        monkeypatch.setattr("rewardserve.models.engine.backends.choose_kernels", lambda *_, **__: self)

    def downcast(self, rows, dtype):
        self.narrowed += dtype == torch.int8
        return narrow_inputs(rows) if dtype == torch.int8 else super().downcast(rows, dtype)


@pytest.mark.parametrize("bad_width", [None, 256])
def test_a_kernel_that_is_wrong_at_one_width_narrows_nothing_and_the_tree_stays(monkeypatch, bad_width):
    class WrongAtOneWidth(NativeInt8Matmul):
        def __call__(self, inputs, weight, *more):
            return super().__call__(inputs, weight, *more) * (
                1.01 if weight.values.shape[1] == bad_width else 1
            )

    kernels, model = AsOnAGpu(monkeypatch), tiny_decoder("llama")
    monkeypatch.setattr(choice, "NativeInt8Matmul", WrongAtOneWidth)
    monkeypatch.setattr(quantization, "choose_matmul", functools.cache(choice.choose_matmul.__wrapped__))
    info = backbone_of(model, quantization="w8a8").info
    assert info.path == "fused"
    assert (Int8Matmul.name in info.kernels["products"]) == (not kernels.narrowed) == bool(bad_width)


@pytest.mark.parametrize("narrowed_by_the_norm", [False, True])
def test_an_adapter_reads_the_inputs_unrotated(monkeypatch, narrowed_by_the_norm):
    if narrowed_by_the_norm:
        AsOnAGpu(monkeypatch)
    model = tiny_decoder("llama", intermediate_size=200)
    adapter, merged = with_random_adapter(model, 0)
    backbone = backbone_of(model, quantization="w8a8").under(adapter)
    assert backbone.info.path == "fused"
    assert distance(backbone, merged, random_tree(0)) < 0.06 < 0.3 < distance(backbone, model, random_tree(0))


def test_an_encoder_runs_it_too(tmp_path):
    with load(save_classifier(tmp_path, "bert"), quantization="w8a8") as model:
        errors = np.abs(np.subtract(model.score(PAIRS).scores, reference_scores(tmp_path, PAIRS)))
    assert 1e-5 < errors.max() < 0.05


def test_check_measures_it_and_it_has_a_fingerprint_of_its_own(tmp_path):
    settings, examples = {"path": save_classifier(tmp_path)}, built_in_examples()[:4]
    plain = measure.run_here(settings, examples, {}, plain=True)
    narrow = measure.run_here({**settings, "quantization": "w8a8"}, examples, {}, plain=False)
    assert narrow.description == "float32 with w8a8 on cpu, fused backend"
    assert narrow.fingerprint != plain.fingerprint
    assert 1e-4 < np.abs(np.subtract(narrow.scores, plain.scores)).max() < 0.1


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the compiled kernels")
def test_the_gpu_kernels_give_the_right_values_in_the_interpreter():
    checks = "from tests.support.models.int8 import check_triton; check_triton('cpu', 'float32')"
    run = subprocess.run(
        [sys.executable, "-c", checks],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr

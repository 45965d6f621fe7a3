"""The GPU kernels in Triton's interpreter, which has to be chosen before Triton is imported."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

CHECKS = """
import torch
from rewardserve.models.engine.kernels.triton_launch import TritonKernels
from tests.support.models.kernels import RULES, check_attention, check_row_steps
from rewardserve.models.engine.runners.attention import HeadShape

kernels = TritonKernels(torch.device("cpu"), torch.float32, 24)
check_row_steps(kernels, "cpu", torch.float32)
for rule in ("causal", "capped", "sinks"):
    check_attention(kernels, "cpu", torch.float32, RULES[rule], HeadShape(2, 1, 24), longest_branch=90)
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the compiled kernels")
def test_the_gpu_kernels_give_the_right_values_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[3]
    run = subprocess.run(
        [sys.executable, "-c", CHECKS], cwd=root, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr

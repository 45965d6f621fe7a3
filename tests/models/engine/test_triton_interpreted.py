"""The GPU kernels with no GPU. Triton's interpreter has to be chosen before Triton is imported."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the compiled kernels"),
]


def check(name, interpret):
    command = [sys.executable, "-m", "tests.support.models.triton_checks", name]
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def test_the_gpu_kernels_give_the_right_values_in_the_interpreter():
    check("interpreted", "1")


def test_the_gpu_kernels_compile_for_hopper():
    check("compiled", "0")

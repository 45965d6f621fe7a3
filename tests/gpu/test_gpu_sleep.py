import gc

import pytest
import torch

from rewardserve.models import load
from tests.support.models.checkpoints import save_classifier

MIB = 2**20
PAIRS = [("What is 2 + 2?", response) for response in ("4", "It is four. " * 30)]
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "head_dim": 128}
"""About 230 MiB in bfloat16."""


@pytest.fixture
def reserved_since_the_start():
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    return lambda: torch.cuda.memory_reserved() - before


@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", "none"), ("llama", "nf4"), ("gemma2", "none"), ("bert", "none")]
)
def test_sleep_frees_the_gpu_and_wake_gives_the_same_scores(
    tmp_path, reserved_since_the_start, family, quantization
):
    save_classifier(tmp_path, family, **SIZES)
    with load(
        tmp_path, device="cuda", dtype="bfloat16", quantization=quantization, prefix_cache_mb=512
    ) as model:
        before = model.score(PAIRS)
        for _ in range(2):
            model.sleep()
            assert reserved_since_the_start() < 160 * MIB  # cuBLAS's workspaces stay.
            # It takes the old addresses, so a CUDA graph that was not recorded again would read NaNs.
            trainer = torch.full((256 * MIB,), torch.nan, device="cuda")
            model.wake()
            after = model.score(PAIRS)
            assert (after.scores, after.fingerprint) == (before.scores, before.fingerprint)
            assert trainer.isnan().all()
            del trainer


def test_full_batches_stay_within_the_bound(tmp_path, reserved_since_the_start):
    save_classifier(tmp_path, **SIZES)
    with load(tmp_path, device="cuda", dtype="bfloat16", gpu_memory_mb=2048) as model:
        model.score([(f"why {at} " * 100, "it is " * 100) for at in range(256)])
        assert reserved_since_the_start() < (2048 - 512) * MIB  # CUDA's context takes the rest.

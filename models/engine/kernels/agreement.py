"""Tells whether a faster kernel gave the usual kernel's result, but for rounding."""

from functools import partial

import torch
from torch import Tensor


def agrees(found: Tensor, expected: Tensor, tolerance: float | None = None) -> bool:
    """Compares each row's distance with its length. The default tolerance suits one kernel in that dtype."""
    tolerance = tolerance or (1e-4 if expected.dtype == torch.float32 else 0.03)
    length = partial(torch.linalg.vector_norm, dim=1, dtype=torch.float32)
    return bool((length((found - expected).flatten(1)) <= tolerance * length(expected.flatten(1))).all())

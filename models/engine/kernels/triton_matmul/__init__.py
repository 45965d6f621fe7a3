"""Our own matmuls for GPUs: one with a fixed order of summation, and two that also do the step after them."""

"""Our own matmuls for GPUs: one with a fixed order of summation, and others that also do the next step."""

"""What the trainers' adapters have in common."""

import hashlib
import json
from typing import Any


def group_of(prompt: object) -> str:
    """A name for a prompt's rollouts that is the same in every process."""
    return hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).hexdigest()[:16]


def as_json(value: Any) -> Any:
    """Without the NumPy arrays and scalars in which trainers keep a data set's rows."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value

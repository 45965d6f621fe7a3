"""What the trainers' adapters have in common."""

import hashlib

from rewardserve.clients.encoding import canonical


def group_of(prompt: object) -> str:
    """A name for a prompt's rollouts that is the same in every process."""
    return hashlib.sha256(canonical(prompt).encode()).hexdigest()[:16]

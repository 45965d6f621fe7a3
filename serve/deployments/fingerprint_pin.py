"""Makes a deployment's replicas give one fingerprint, however far apart they start.

The first replica to load records what it resolved in the cluster's store. The others load exactly that, and
refuse to start if their fingerprints differ.
"""

import pickle
from collections.abc import Mapping, Sequence

from rewardserve.serve.config.trainers import TrainerSettings
from rewardserve.serve.deployments.ray_compat import ClusterStore, get_replica_context
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.errors import StartError


class FingerprintPin:
    """Gives a starting replica the pinned `spec`, and then checks what the replica has loaded."""

    def __init__(self, spec: DeploymentSpec, names: Sequence[str]) -> None:
        """`names` are the models that this replica resolves itself, if it is the first."""
        self._store, self._key = ClusterStore(), _key(spec.version)
        stored = self._store.get(self._key)
        self.spec: DeploymentSpec = pickle.loads(stored)[0] if stored else spec.resolved_for(names)

    def confirm(self, fingerprints: Mapping[str, str]) -> None:
        """Pins these fingerprints, or raises StartError if another replica has pinned different ones."""
        _, pinned = pickle.loads(_pin(self._key, pickle.dumps((self.spec, dict(fingerprints)))))
        for name, fingerprint in pinned.items():
            if fingerprints[name] != fingerprint:
                raise StartError(
                    f"{name} has fingerprint {fingerprints[name]} in this replica, but the service's is "
                    f"{fingerprint}; all replicas must see the same files, so to change a model, reload it "
                    "or delete the application and deploy it again"
                )


def pinned_fingerprints(version: str) -> dict[str, str] | None:
    """Returns the fingerprints of a version in this deployment, if any of its replicas has loaded it."""
    stored = ClusterStore().get(_key(version))
    return pickle.loads(stored)[1] if stored else None


def confirm_policy(settings: TrainerSettings, fingerprint: str) -> None:
    """Refuses a policy tokenizer that is not what the same settings gave the first replica."""
    key = f"policy/{settings.policy_tokenizer}@{settings.policy_revision}/{settings.policy_prompts}"
    if (pinned := _pin(key, fingerprint.encode()).decode()) != fingerprint:
        raise StartError(
            f"policy_tokenizer {settings.policy_tokenizer} has digest {fingerprint} in this replica, but the "
            f"service's is {pinned}; pin it with policy_revision, or delete the application and "
            "deploy it again"
        )


def _key(version: str) -> str:
    return f"pin/{get_replica_context().deployment}/{version}"


def _pin(key: str, value: bytes) -> bytes:
    """Returns the first value that any replica has offered for the key."""
    store = ClusterStore()
    store.put_if_absent(key, value)
    return store.get(key) or value

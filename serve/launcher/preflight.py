"""Resolves the deployment spec in a process of its own.

Its imports then overlap Ray's start, a download can be interrupted, and
the command that waits on the server holds neither torch nor a CUDA context.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rewardserve.models.catalog import Catalog
from rewardserve.models.core.errors import RewardError
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.errors import StartError

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _main; _main()"
"""It takes this process's path, as `-m` would let a file in the working folder shadow a library."""


@contextmanager
def resolving(catalog: Catalog) -> Iterator[Callable[[], DeploymentSpec]]:
    """Starts the work, and gives a function that waits for its result."""
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def result() -> DeploymentSpec:
        output, _ = process.communicate()
        if process.returncode:
            raise StartError(f"the process that checks the models died with status {process.returncode}")
        outcome: DeploymentSpec | RewardError = pickle.loads(output)
        if isinstance(outcome, RewardError):
            raise outcome
        return outcome

    with process:
        try:
            assert process.stdin is not None
            process.stdin.write(pickle.dumps(catalog))
            process.stdin.flush()
            yield result
        finally:
            process.kill()


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # This process is brief, and collecting slows its imports.
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # Whatever a library prints must not end up in the result.
        outcome: DeploymentSpec | RewardError
        try:
            outcome = DeploymentSpec.resolve(pickle.load(sys.stdin.buffer))
        except RewardError as error:
            outcome = error
        pickle.dump(outcome, results)
    os._exit(0)  # Unloading torch in an orderly way would delay the start.

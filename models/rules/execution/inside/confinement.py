"""The first step of every program in the sandbox: it takes on its limits, and says that it has started."""

import ctypes
import os
import resource

STARTED = b"started\n"

_PR_SET_DUMPABLE = 4


def confine(user: int | None, limits: dict[str, tuple[int, int]]) -> None:
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, name), limit)
    # Without this, one process of a user may trace another, and read its memory and descriptors.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)):
        raise OSError("the tests' process could not be protected from tracing")

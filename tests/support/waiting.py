"""Waits on a condition, with a limit that only a hang would reach."""

import time


def wait_until(condition, explain=lambda: "", *, seconds=300, pause=0.25):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out. {explain()}"
        time.sleep(pause)
    return value

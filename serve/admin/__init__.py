"""Reload, sleep and wake across all of a server's processes. It knows nothing of HTTP or Ray."""

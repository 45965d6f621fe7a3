"""One file a verifiable reward. A subclass of `Rule` that declares a `name` is found by itself.

Worker processes import this whole folder, so nothing in it may import a heavy library at its top.
"""

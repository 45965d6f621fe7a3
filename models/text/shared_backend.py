"""Lets models with the same tokenizer share what is slow to derive from its vocabulary."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

T = TypeVar("T")


class BackendCopy(NamedTuple):
    """A copy of a tokenizer's backend that neither pads nor truncates, and that nothing changes."""

    backend: Tokenizer
    digest: str
    highest_id: int


def share(backend: Tokenizer) -> Tokenizer:
    """Marks a backend that several tokenizers hold. From now on nothing may change it."""
    vars(backend)["derivations"] = {}
    return backend


def unchanging_copy(backend: Tokenizer) -> BackendCopy:
    return derived(backend, _copy)


def stop_adding_special_tokens(tokenizer: Any) -> None:
    """Stops one tokenizer from framing a text, and leaves any others that share its backend as they are."""
    if hasattr(tokenizer.backend_tokenizer, "derivations"):
        tokenizer._tokenizer = derived(tokenizer.backend_tokenizer, _unframed)
    else:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="$A")


def derived(backend: Tokenizer, derive: Callable[[Tokenizer], T]) -> T:
    """Returns `derive(backend)`, which for a shared backend is computed only once."""
    known: dict[object, T] = getattr(backend, "derivations", {})
    if derive not in known:
        known[derive] = derive(backend)
    return known[derive]


def _copy(backend: Tokenizer) -> BackendCopy:
    copy = Tokenizer.from_str(backend.to_str())
    copy.no_padding()
    copy.no_truncation()
    share(copy)
    return BackendCopy(
        copy, hashlib.sha256(copy.to_str().encode()).hexdigest(), max(copy.get_vocab().values())
    )


def _unframed(backend: Tokenizer) -> Tokenizer:
    copy = Tokenizer.from_str(backend.to_str())
    copy.post_processor = TemplateProcessing(single="$A")
    return share(copy)

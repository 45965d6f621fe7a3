"""Estimates a request's tokens from its size, and divides a large request into chunks."""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence

from rewardserve.models.core.groups import places_by_key
from rewardserve.models.core.pairs import Pair, last_turn_start
from rewardserve.models.runtime.chunks import Chunk

BYTES_A_TOKEN = 4
ITEM_TOKENS = 16
"""A chat template adds about this many tokens."""
IMAGE_TOKENS = 1024
"""An image counts as this many tokens, since its file's size says little of its pixels."""
_MOST_COMPARISONS = 16
"""A model that compares candidates reads each of a long list about this often."""
_UNSCORED = frozenset({"metadata", "id", "group"})
_OPENING = 256
"""This many characters at the start of a templated text stand for its prompt."""
_OPENING_IDS = _OPENING // BYTES_A_TOKEN


def of_items(items: Sequence[object], shared: Mapping[str, object] | None, scored_alone: bool) -> list[int]:
    """Estimates the tokens that each item costs, with the `shared` fields that go with every one."""
    common = _content_tokens(shared or {})
    repeats = 1 if scored_alone else min(len(items), _MOST_COMPARISONS)
    return [(common + estimate(item)) * repeats for item in items]


def estimate(item: object) -> int:
    """Estimates the tokens of a pair or a candidate, which need not be valid."""
    return ITEM_TOKENS + _content_tokens(item)


def _content_tokens(item: object) -> int:
    fields = _fields(item)
    unseen = [value for name, value in fields.items() if name not in _UNSCORED and name != "token_ids"]
    ids = fields.get("token_ids")
    size = BYTES_A_TOKEN * len(ids) if isinstance(ids, list | tuple) else 0
    while unseen:
        value = unseen.pop()
        if isinstance(value, str):
            size += len(value) if value.isascii() else len(value.encode(errors="replace"))
        elif isinstance(value, dict) and value.get("type") == "image_url":
            size += IMAGE_TOKENS * BYTES_A_TOKEN
        elif isinstance(value, dict | list | tuple):
            unseen.extend(value.values() if isinstance(value, dict) else value)
            size += BYTES_A_TOKEN * len(value)
    return size // BYTES_A_TOKEN


def divide(items: Sequence[object], tokens: Sequence[int], most: int) -> list[Chunk]:
    """Makes chunks of about `most` tokens. Items with one group or prompt stay together if they fit."""
    units: list[list[int]] = []
    for group in places_by_key(map(_group_of, items)):
        units += [group] if sum(tokens[at] for at in group) <= most else [[at] for at in group]
    return _packed(units, tokens, most)


def prompt_key(items: Sequence[object]) -> int | None:
    """Hashes the prompt that all the items answer, alike in every process. Returns None if they differ."""
    prompts = map(_prompt_of, items)
    first = next(prompts, None)
    if first is None or any(prompt != first for prompt in prompts):
        return None
    return zlib.crc32(first.encode(errors="replace"))


def _packed(units: Iterable[list[int]], tokens: Sequence[int], most: int) -> list[Chunk]:
    chunks, indices, filled = list[Chunk](), list[int](), 0
    for unit in units:
        size = sum(tokens[at] for at in unit)
        if indices and filled + size > most:
            chunks.append(Chunk(indices, filled))
            indices, filled = [], 0
        indices += unit
        filled += size
    return [*chunks, Chunk(indices, filled)]


def _group_of(item: object) -> Hashable:
    if isinstance(group := _fields(item).get("group"), str | int):
        return "group", group
    return _prompt_of(item)


def _prompt_of(item: object) -> str:
    """Returns an item's prompt. Templated text and ids show none, so their group or their start is used."""
    fields = _fields(item)
    if isinstance(text := fields.get("text"), str):
        return text[:_OPENING] if fields.get("group") is None else repr(fields["group"])
    if isinstance(ids := fields.get("token_ids"), list | tuple):
        return repr(ids[:_OPENING_IDS] if fields.get("group") is None else fields["group"])
    messages = fields.get("messages")
    prompt = messages[: last_turn_start(messages)] if isinstance(messages, list) else fields.get("prompt")
    return prompt if isinstance(prompt, str) else repr(prompt)


def _fields(item: object) -> Mapping[str, object]:
    if isinstance(item, dict):
        return item
    if isinstance(item, Pair):
        return vars(item)
    if isinstance(item, list | tuple) and len(item) == 2:
        return {"prompt": item[0], "response": item[1]}
    return {"response": item}

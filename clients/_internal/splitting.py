"""Cuts a call's pairs into requests. A group stays whole, so the server computes its prompt once.

For a model that grades a group's responses against each other, it has to.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rewardserve.clients._encoding import EncodedPair

Indices = list[int]
"""The pairs of one request, as positions in the call."""


class Size(NamedTuple):
    """A request's size, or a limit on it."""

    pairs: int
    bytes: int

    def within(self, limit: "Size") -> bool:
        return self.pairs <= limit.pairs and self.bytes <= limit.bytes


def size_of(pairs: Sequence[EncodedPair], part: Sequence[int]) -> Size:
    return Size(len(part), sum([len(pairs[index].text) for index in part]) + len(part))


def split(pairs: Sequence[EncodedPair], target: Size, limit: Size) -> list[Indices]:
    """Fills each request up to `target`. A group may exceed that, and is cut only if it exceeds `limit`."""
    target = Size(min(target.pairs, limit.pairs), min(target.bytes, limit.bytes))
    everything = range(len(pairs))
    if size_of(pairs, everything).within(target):
        return [list(everything)]
    parts: list[Indices] = []
    filled = 0
    for group in _groups(pairs, everything):
        size = size_of(pairs, group)
        chunks = [(group, size)] if size.within(limit) else [([at], size_of(pairs, [at])) for at in group]
        for chunk, (count, length) in chunks:
            if not parts or not Size(len(parts[-1]) + count, filled + length).within(target):
                parts.append([])
                filled = 0
            parts[-1] += chunk
            filled += length
    return parts


def halves(pairs: Sequence[EncodedPair], part: Indices) -> list[Indices]:
    """Cuts a request in two, between groups unless there is only one."""
    groups = _groups(pairs, part)
    chunks = groups if len(groups) > 1 else [[index] for index in part]
    middle = len(chunks) // 2
    return [[index for chunk in half for index in chunk] for half in (chunks[:middle], chunks[middle:])]


def is_relative(details: object) -> bool:
    """Tells from an item's further details whether it was graded against its group, also by a member."""
    if not isinstance(details, Mapping):
        return False
    members = details.get("member_details")
    return "group_size" in details or (isinstance(members, dict) and any(map(is_relative, members.values())))


def _groups(pairs: Sequence[EncodedPair], indices: Iterable[int]) -> list[Indices]:
    groups: dict[int, Indices] = {}
    for index in indices:
        groups.setdefault(pairs[index].group, []).append(index)
    return list(groups.values())

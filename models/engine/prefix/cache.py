"""Tracks which prefixes keep their keys and values between batches, and in which slots of the KV cache."""

import sys
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from rewardserve.models.engine.inputs import Ints
from rewardserve.models.engine.prefix.index import BYTES_PER_TOKEN, PrefixIndex
from rewardserve.models.engine.prefix.pieces import Hold

NO_SLOTS: Ints = np.empty(0, np.int32)
_MOST_PREFIXES = 4096  # bounds the bookkeeping, as prefixes that share slots each list them all


class _Prefix(NamedTuple):
    key: bytes
    slots: Ints


_EMPTY = _Prefix(b"", NO_SLOTS)


class PrefixCache:
    """Gives prefixes reference-counted slots of one token each, and evicts the least recently used.

    A held prefix is never evicted. If those need more than `capacity` slots, `size` grows until `shrink`.
    """

    def __init__(self, capacity: int, most_held: int = sys.maxsize) -> None:
        self.capacity = capacity
        self.most_held = max(most_held, capacity)
        """The most tokens that memory allows all holds together."""
        self.size = self._committed_size = capacity
        self.holds: dict[Hold, _Prefix] = {}
        self.clear()

    def clear(self) -> None:
        """Forgets all but what was held at the last `commit`."""
        self.size = self._committed_size
        self._index = PrefixIndex()
        self._prefixes: OrderedDict[bytes, Ints] = OrderedDict()
        self._references = np.zeros(self.size, np.int32)
        self._pinned: list[Ints] = []
        self._pins = 0
        self._uncommitted: list[tuple[Hold, _Prefix]] = []
        for key, slots in self.holds.values():
            self._index.add(key)
            self._references[slots] += 1
        self._list_free_slots()
        self._mark_held()

    def shrink(self) -> None:
        """Goes back to `capacity` slots, and keeps as much of each prefix as lies in them."""
        assert not self.holds
        prefixes, self._committed_size = self._prefixes, self.capacity
        self.clear()
        for key, slots in prefixes.items():
            if fitting := int(np.append(slots >= self.capacity, True).argmax()):
                self.remember(key[: fitting * BYTES_PER_TOKEN], slots[:fitting])
        self._list_free_slots()

    def known_tokens(self, key: bytes) -> int:
        return self._index.longest_match(key)[0]

    def pin(self, key: bytes, tokens: int) -> Ints:
        """Returns the slots of a known prefix, which nothing overwrites until `unpin_all`."""
        match = self._index.longest_match(key)[1]
        if match not in self._prefixes:
            return self._pin(next(held.slots for held in self.holds.values() if held.key == match)[:tokens])
        self._prefixes.move_to_end(match)
        return self._pin(self._prefixes[match][:tokens])

    def allocate(self, count: int) -> Ints:
        """Returns up to `count` pinned slots, evicting old prefixes to free them."""
        count = min(count, self.capacity)
        surely_available = self.size - self._pins - self._reserved_tokens()
        if count > surely_available:  # Counting exactly goes through every slot.
            count = min(count, self.size - int(np.count_nonzero(self._is_pinned | self._is_held)))
        while len(self._free) < count:
            self._evict_oldest()
        return self._take_free(count)

    def allocate_all(self, count: int) -> Ints:
        """Returns exactly `count` pinned slots for a hold, growing if it has to."""
        while len(self._free) < count and self._prefixes:
            self._evict_oldest()
        if len(self._free) < count:
            self._grow(max(count - len(self._free), min(self._reserved_tokens(), self.most_held) - self.size))
        return self._take_free(count)

    def remember(self, key: bytes, slots: Ints) -> None:
        if key in self._prefixes:
            return
        self._references[slots] += 1
        self._prefixes[key] = slots
        self._index.add(key)
        if len(self._prefixes) > _MOST_PREFIXES:
            self._evict_oldest()

    def unpin_all(self) -> None:
        for slots in self._pinned:
            self._is_pinned[slots] = False
            self._release(slots)
        self._pinned.clear()
        self._pins = 0

    def reserve(self, hold: Hold) -> bool:
        """Opens a hold if the open ones leave room for all that it may come to hold.

        Past `capacity`, one hold is allowed for each power of two in length. So a long sequence does not have
        to wait for a far longer one, and yet all together take less than three times the longest.
        """
        crowded = any(each.tokens.bit_length() == hold.tokens.bit_length() for each in self.holds)
        room = self.capacity if crowded else self.most_held
        if self.holds and self._reserved_tokens() + hold.tokens > room:
            return False
        self.holds[hold] = _EMPTY
        self._index.add(_EMPTY.key)
        return True

    def hold(self, hold: Hold, key: bytes, slots: Ints) -> None:
        """Gives a hold a new prefix from the next `commit`, by which time its slots have been written."""
        self._references[slots] += 1
        self._uncommitted.append((hold, _Prefix(key, slots)))

    def commit(self) -> None:
        self._committed_size = self.size
        while self._uncommitted:
            hold, prefix = self._uncommitted.pop()
            self._drop(self.holds[hold])
            self.holds[hold] = prefix
            self._index.add(prefix.key)
            self._mark_held()

    def release(self, hold: Hold) -> None:
        """Closes a hold. Its prefix stays known, as the most recently used."""
        prefix = self.holds.pop(hold)
        if prefix.key:
            self.remember(*prefix)
        self._drop(prefix)
        self._mark_held()

    def _reserved_tokens(self) -> int:
        return sum(hold.tokens for hold in self.holds)

    def _list_free_slots(self) -> None:
        self._free: list[int] = np.flatnonzero(self._references == 0)[::-1].tolist()
        self._is_pinned = np.zeros(self.size, np.bool_)

    def _mark_held(self) -> None:
        self._is_held = np.zeros(self.size, np.bool_)
        for _, slots in self.holds.values():
            self._is_held[slots] = True

    def _grow(self, slots: int) -> None:
        self._free[:0] = range(self.size + slots - 1, self.size - 1, -1)
        self._references = np.pad(self._references, (0, slots))
        self._is_pinned = np.pad(self._is_pinned, (0, slots))
        self._is_held = np.pad(self._is_held, (0, slots))
        self.size += slots

    def _take_free(self, count: int) -> Ints:
        if not count:
            return NO_SLOTS
        slots = np.array(self._free[: -count - 1 : -1], np.int32)
        del self._free[-count:]
        return self._pin(slots)

    def _pin(self, slots: Ints) -> Ints:
        self._references[slots] += 1
        self._is_pinned[slots] = True
        self._pinned.append(slots)
        self._pins += len(slots)
        return slots

    def _evict_oldest(self) -> None:
        self._drop(_Prefix(*self._prefixes.popitem(last=False)))

    def _drop(self, prefix: _Prefix) -> None:
        self._index.remove(prefix.key)
        self._release(prefix.slots)

    def _release(self, slots: Ints) -> None:
        self._references[slots] -= 1
        self._free += slots[self._references[slots] == 0][::-1].tolist()

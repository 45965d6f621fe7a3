"""Packs a batch as a prefix tree, with one row for each token that has to be computed.

Each sequence has a slot mapping, which gives for every position the cache slot or the row that holds its key
and value. Attention follows the mapping, so a shared prefix is never copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rewardserve.models.engine.inputs import EngineInput, Ints
from rewardserve.models.engine.prefix.cache import NO_SLOTS, PrefixCache
from rewardserve.models.engine.prefix.index import BYTES_PER_TOKEN, PrefixIndex, common_tokens
from rewardserve.models.engine.prefix.pieces import Hold, Piece

LONG_PREFIX = 256
_FEWEST_TOKENS_WORTH_KEEPING = 8


class QuerySpan(NamedTuple):
    """Consecutive queries of one sequence. The query at position p attends to `mapping[: p + 1]`."""

    row: int
    queries: int
    position: int
    """The position of the first query."""
    mapping: int
    """The offset of the sequence's slot mapping in `Pack.slot_mappings`."""
    cached: int
    """The number of leading entries of the mapping that are cache slots. The rest are rows of this batch."""
    common: int = 0
    """The leading keys that it shares with the span before it. Under `LONG_PREFIX`, it may say 0."""


@dataclass(frozen=True)
class Pack:
    """The tables that describe one batch as a prefix tree."""

    token_ids: Ints
    positions: Ints
    slot_mappings: Ints
    spans: Ints
    """Rows of `QuerySpan` fields that cover every row."""
    output_rows: Ints
    """The rows whose final states are wanted, ascending. The last layer finishes only these."""
    output_spans: Ints
    """Spans over `output_rows`: their `row` is an index into it."""
    outputs: Ints
    """An index into `output_rows` for every wanted position of every sequence, in the order given."""
    keep_rows: Ints
    keep_slots: Ints
    """The cache slots that take the keys and values of `keep_rows`."""
    computed: list[int]
    """The number of rows that each sequence added."""
    cached_tokens: int

    def padded(self, rows: int) -> "Pack":
        """Returns the same work, followed by a filler sequence that brings it to `rows` rows."""
        start = len(self.token_ids)
        if rows == start:
            return self
        filler = np.arange(rows - start, dtype=np.int32)
        span = np.array([QuerySpan(start, len(filler), 0, len(self.slot_mappings), 0)], np.int32)
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, np.zeros_like(filler)]),
            positions=np.concatenate([self.positions, np.zeros_like(filler)]),
            slot_mappings=np.concatenate([self.slot_mappings, start + filler]),
            spans=np.concatenate([self.spans, span]),
        )


class TreeBudget:
    """Fills a batch up to a budget of computed tokens, so that shared and cached tokens are free."""

    def __init__(self, cache: PrefixCache, budget: int) -> None:
        self._cache = cache
        self._remaining = budget
        self._sibling_budget = 0
        self._taken = PrefixIndex()
        self._starts: dict[bytes, tuple[int, int]] = {}
        """For each sequence taken, how much of it is cached, and the first position that it reads."""

    def admit(self, sequence: EngineInput) -> bool:
        in_batch, match = self._taken.longest_match(sequence.key)
        from_cache = usable_from_cache(sequence, self._cache)
        cached, first_read = self._starts.get(match, (0, 0))
        if sequence.first_read < cached or first_read < from_cache:  # One reads where the other has no rows.
            in_batch = min(in_batch, max(from_cache, min(first_read, sequence.first_read)))
        cost = max(len(sequence) - max(in_batch, from_cache), len(sequence.positions) - 1)
        if not self._starts:
            # A prompt that is too long even to be split cannot be kept, so its responses may join it.
            self._sibling_budget = cost if cost > self._remaining else 0
            self._remaining = max(self._remaining - cost, 0)
        elif cost <= self._remaining:
            self._remaining -= cost
        elif cost <= min(in_batch, self._sibling_budget):
            self._sibling_budget -= cost
        else:
            return False
        self._taken.add(sequence.key)
        self._starts[sequence.key] = from_cache, sequence.first_read
        return True


def usable_from_cache(sequence: EngineInput, cache: PrefixCache) -> int:
    """Counts the cached tokens before the first wanted position, as the cache has no final states."""
    return min(cache.known_tokens(sequence.key), sequence.first_read)


@dataclass(frozen=True)
class _Branch:
    sequence: EngineInput
    mapping: Ints
    cached: int
    shared: int
    """The number of leading tokens that this branch does not compute itself."""


def build_pack(sequences: Sequence[EngineInput], cache: PrefixCache) -> Pack:
    """Packs the sequences and updates the cache, to be committed if the pack runs, and else cleared."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].key)
    branches = _grow_branches([sequences[index] for index in order], cache)
    in_given_order = [branches[place] for place in np.argsort(order)]
    adding = [branch for branch in branches if branch.shared < len(branch.sequence)]
    spans = _spans_of(adding)
    wanted = np.concatenate([branch.mapping[branch.sequence.positions] for branch in in_given_order])
    output_rows, outputs = np.unique(wanted, return_inverse=True)
    token_ids = np.concatenate([branch.sequence.token_ids[branch.shared :] for branch in adding])
    slot_of_row = _keep_prefixes(branches, len(token_ids), cache)
    keep_rows = np.flatnonzero(slot_of_row >= 0).astype(np.int32)
    return Pack(
        token_ids=token_ids,
        positions=np.concatenate([np.arange(b.shared, len(b.sequence), dtype=np.int32) for b in adding]),
        slot_mappings=np.concatenate([branch.mapping for branch in adding]),
        spans=spans,
        output_rows=output_rows,
        output_spans=_spans_over(output_rows, spans),
        outputs=outputs.astype(np.int32),
        keep_rows=keep_rows,
        keep_slots=slot_of_row[keep_rows],
        computed=[len(branch.sequence) - branch.shared for branch in in_given_order],
        cached_tokens=sum(max(branch.cached - branch.sequence.covered, 0) for branch in branches),
    )


def _grow_branches(in_order: Sequence[EngineInput], cache: PrefixCache) -> list[_Branch]:
    branches: list[_Branch] = []
    next_row = 0
    for sequence in in_order:
        stem, cached = _longest_stem(sequence, branches, cache)
        own_rows = np.arange(next_row, next_row + len(sequence) - len(stem), dtype=np.int32)
        branches.append(_Branch(sequence, np.concatenate([stem, own_rows]), cached, len(stem)))
        next_row += len(own_rows)
    return branches


def _longest_stem(sequence: EngineInput, earlier: Sequence[_Branch], cache: PrefixCache) -> tuple[Ints, int]:
    """Returns the start of the slot mapping that exists already, and how much of that is cached."""
    stem, cached = NO_SLOTS, 0
    for branch in reversed(earlier):
        shared = common_tokens(branch.sequence.key, sequence.key)
        if shared <= len(stem):
            break
        # A position that is read needs a row, and a branch that is further back may have one.
        usable = min(shared, sequence.first_read) if sequence.first_read < branch.cached else shared
        if usable > len(stem):
            stem, cached = branch.mapping[:usable], min(branch.cached, usable)
        if usable == shared:
            break
    from_cache = usable_from_cache(sequence, cache)
    return (cache.pin(sequence.key, from_cache), from_cache) if from_cache > len(stem) else (stem, cached)


def _spans_of(branches: Sequence[_Branch]) -> Ints:
    spans = []
    mapping_start = 0
    for previous, branch in zip([None, *branches], branches, strict=False):
        common = _common_keys(previous, branch) if previous and branch.shared >= LONG_PREFIX else 0
        row, queries = int(branch.mapping[branch.shared]), len(branch.sequence) - branch.shared
        spans.append(QuerySpan(row, queries, branch.shared, mapping_start, branch.cached, common))
        mapping_start += len(branch.mapping)
    return np.array(spans, np.int32)


def _common_keys(previous: _Branch, branch: _Branch) -> int:
    most = branch.shared if previous.cached == branch.cached else min(previous.cached, branch.cached)
    return common_tokens(previous.mapping[:most].tobytes(), branch.mapping[:most].tobytes())


def _spans_over(rows: Ints, spans: Ints) -> Ints:
    """Returns one span for each run of consecutive `rows` that lies within one of `spans`."""
    first_row, _, position, mapping, cached, _ = spans.T
    owner = np.searchsorted(first_row, rows, side="right") - 1
    continues = (np.diff(rows) == 1) & (np.diff(owner) == 0)
    starts = np.flatnonzero(np.concatenate([[True], ~continues]))
    owner = owner[starts]
    lengths = np.diff(starts, append=len(rows))
    positions = position[owner] + rows[starts] - first_row[owner]
    fields = [starts, lengths, positions, mapping[owner], cached[owner], np.zeros_like(starts)]
    return np.stack(fields, axis=1).astype(np.int32)


def _keep_prefixes(branches: Sequence[_Branch], rows: int, cache: PrefixCache) -> Ints:
    """Enters the reusable prefixes in the cache. Returns each row's slot, or -1."""
    slot_of_row = np.full(rows, -1, np.int32)
    for branch in branches:
        if isinstance(branch.sequence, Piece) and branch.sequence.hold:
            _hold_prefix(branch.sequence, branch.sequence.hold, branch, slot_of_row, cache)
    for branch in branches:
        reusable_rows = branch.mapping[branch.cached : branch.sequence.reusable]
        new_rows = reusable_rows[slot_of_row[reusable_rows] < 0]
        if len(new_rows) < _FEWEST_TOKENS_WORTH_KEEPING or not len(slots := cache.allocate(len(new_rows))):
            continue
        slot_of_row[new_rows[: len(slots)]] = slots
        kept_rows = reusable_rows[slot_of_row[reusable_rows] >= 0]
        prefix = np.concatenate([branch.mapping[: branch.cached], slot_of_row[kept_rows]])
        cache.remember(branch.sequence.key[: len(prefix) * BYTES_PER_TOKEN], prefix)
    cache.unpin_all()
    return slot_of_row


def _hold_prefix(piece: Piece, hold: Hold, branch: _Branch, slot_of_row: Ints, cache: PrefixCache) -> None:
    if hold not in cache.holds:  # It was released when an earlier run of this piece failed.
        return
    if not piece.is_last and common_tokens(cache.holds[hold].key, piece.split.key) >= len(piece):
        return  # It runs again only to be read, and the next piece can skip to the end of what is held.
    kept = branch.mapping[: piece.reusable]
    rows = kept[branch.cached :]
    new_rows = rows[slot_of_row[rows] < 0]
    slot_of_row[new_rows] = cache.allocate_all(len(new_rows))
    slots = np.concatenate([kept[: branch.cached], slot_of_row[rows]])
    cache.hold(hold, piece.key[: len(slots) * BYTES_PER_TOKEN], slots)

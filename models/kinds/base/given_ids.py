"""Checks a caller's token ids against the model that is to read them."""

from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from rewardserve.models.checkpoints.families.base import HeadFamily, last_unpadded
from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text import TextEncoder
from rewardserve.models.text.batching import PackedIds


class GivenIds:
    """Finds what would make the score of given ids differ from that of the text that they stand for.

    `skipped_id` is the token that the kind skips at the end of an input, to find where to read the score.
    """

    def __init__(self, family: HeadFamily, encoder: TextEncoder, skipped_id: int | None) -> None:
        self._tokenizer, self._encoder, self._skipped_id = family.tokenizer, encoder, skipped_id
        self._pad_ids = {pad for pad in (family.pad_id, family.tokenizer.pad_token_id) if pad is not None}
        embedded = getattr(family.config.get_text_config(), "vocab_size", None) or encoder.highest_id + 1
        self._size = min(embedded, encoder.highest_id + 1)

    def check(self, ids: PackedIds) -> list[str]:
        """Returns warnings about the ids, or raises ItemError."""
        if max(ids) >= self._size:
            at = next(at for at, each in enumerate(ids) if each >= self._size)
            problem = f"token_ids[{at}] is {ids[at]}, and this model's ids go from 0 to {self._size - 1}"
            raise ItemError("unknown_token", f"{problem}; send text if your tokenizer is another")
        if ids[0] in self._pad_ids and _repeats(ids, ids[0]) > self._usual_opening.count(ids[0]):
            problem = f"token_ids begins with the pad token {self._name(ids[0])}, which the model would read"
            raise ItemError("invalid_pair", f"{problem}; remove the padding")
        read = ids[: last_unpadded(ids, self._skipped_id) + 1]
        warnings = [
            f"token_ids has the pad token {self._name(pad)} where the model reads it; remove any padding"
            for pad in self._pad_ids
            if pad in read and (pad not in self._usual_ids or read[-2:].tolist() == [pad, pad])
        ]
        if self._usual_ending is not None and self._usual_ending != read[-1]:
            warnings.append(
                f"token_ids ends with {self._name(read[-1])}, but this model's own inputs end with "
                f"{self._name(self._usual_ending)}, so its score is less sure"
            )
        return warnings

    @cached_property
    def _samples(self) -> list[PackedIds]:
        """The ids of two pairs that differ in every text, or none if the model cannot write them."""
        with suppress(ItemError):
            pairs = [Pair.parse({"prompt": text, "response": text, "reference": text}) for text in "a1"]
            return [self._encoder.encode(pair, Options()).packed_ids for pair in pairs]
        return []

    @cached_property
    def _usual_opening(self) -> list[int]:
        return self._samples[0][:2].tolist() if self._samples else [self._tokenizer.bos_token_id]

    @cached_property
    def _usual_ids(self) -> set[int]:
        return {self._tokenizer.eos_token_id}.union(*self._samples)

    @cached_property
    def _usual_ending(self) -> int | None:
        endings = {ids[last_unpadded(ids, self._skipped_id)] for ids in self._samples}
        return endings.pop() if len(endings) == 1 else None

    def _name(self, token_id: int) -> str:
        return repr(self._encoder.decode([token_id]))


def _repeats(ids: PackedIds, token_id: int) -> int:
    return len(list(takewhile(token_id.__eq__, ids)))

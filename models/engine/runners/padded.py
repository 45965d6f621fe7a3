"""The `padded` backend: transformers' own forward pass, over sequences padded on the right."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel

from rewardserve.models.core.groups import places_by_key
from rewardserve.models.engine.architectures import longrope_threshold
from rewardserve.models.engine.hardware import upload
from rewardserve.models.engine.inputs import EngineInput, Ints
from rewardserve.models.engine.kernels.portable import SHAPE_FREE_ATTENTION
from rewardserve.models.engine.runners.base import StartedBatch
from rewardserve.models.engine.runners.heads import apply_heads

_MOST_PADDING = 0.2  # as a share of a forward pass's tokens
_SMALL_BATCH_TOKENS = {"cpu": 64, "cuda": 4096}  # below this, another call costs more than padding does
_PASSES_PER_BATCH = 4  # a CPU batch fills several forward passes, to have something to sort by length


def identity_of(sequence: EngineInput) -> Hashable:
    """Returns a value that is equal for inputs whose states are equal."""
    return sequence.key, tuple(sequence.token_type_ids or ()), id(sequence.model_kwargs)


class _LengthBudget:
    def __init__(self, budget: int) -> None:
        self._remaining = budget
        self._seen: set[Hashable] = set()

    def admit(self, sequence: EngineInput) -> bool:
        if identity_of(sequence) in self._seen:
            return True
        if self._seen and len(sequence) > self._remaining:
            return False
        self._remaining -= len(sequence)
        self._seen.add(identity_of(sequence))
        return True


@dataclass(frozen=True)
class PaddedRunner:
    """Sorts a batch by length, and runs it in forward passes that waste little on padding."""

    model: PreTrainedModel
    whole_classifier: bool
    budget: int
    output_device: torch.device
    may_pad: bool = True

    @torch.inference_mode()
    def padding_leaks(self) -> bool:
        """Tests whether the padding's tokens change a result, as they do in XLNet and FNet."""
        config = self.model.config.get_text_config()
        end = getattr(config, "eos_token_id", None)
        ends = [end] if isinstance(end, int) else []  # BART and T5 read at this token
        sequences = [EngineInput([*range(5, 5 + length), *ends], [0]) for length in (3, 8)]
        usual, other = (self._states(sequences, filler)[0, : len(sequences[0])] for filler in (None, 17))
        return not torch.allclose(usual, other, atol=1e-4)

    def new_budget(self) -> _LengthBudget:
        return _LengthBudget(self.budget * (_PASSES_PER_BATCH if self.output_device.type == "cpu" else 1))

    def recover(self) -> None:
        torch.cuda.empty_cache()

    @sdpa_kernel(SHAPE_FREE_ATTENTION)
    @torch.inference_mode()
    def start(self, sequences: Sequence[EngineInput]) -> StartedBatch:
        wanted, computed = self.read(sequences)
        states = torch.cat(wanted)
        return apply_heads(sequences, states, np.arange(len(states), dtype=np.int32), computed)

    def read(self, sequences: Sequence[EngineInput]) -> tuple[list[Tensor], list[int]]:
        """Returns each sequence's wanted states, and the tokens that were computed for it."""
        copies = places_by_key(map(identity_of, sequences))
        groups = sorted(copies, key=lambda group: -len(sequences[group[0]]))

        wanted: dict[int, Tensor] = {}
        computed = [0] * len(sequences)
        while groups:
            size = self._pass_size([sequences[group[0]] for group in groups])
            together, groups = groups[:size], groups[size:]
            states = self._states([sequences[group[0]] for group in together]).to(self.output_device)
            for row, group in zip(states, together, strict=True):
                computed[group[0]] = len(sequences[group[0]])
                wanted.update({index: row[upload(sequences[index].positions, row.device)] for index in group})
        return [wanted[index] for index in range(len(sequences))], computed

    def rows_in_pass(self, longest_first: Sequence[int]) -> int:
        """Counts how many of these lengths to pad to the first of them."""
        real = 0
        for count, length in enumerate(longest_first):
            real += length
            padded = longest_first[0] * (count + 1)
            wasteful = padded > max(real / (1 - _MOST_PADDING), _SMALL_BATCH_TOKENS[self.output_device.type])
            if count and (padded > self.budget or wasteful):
                return count
        return len(longest_first)

    def _pass_size(self, longest_first: Sequence[EngineInput]) -> int:
        if longest_first[0].model_kwargs or self._runs_alone(len(longest_first[0])):
            return 1
        return self.rows_in_pass([*map(len, takewhile(lambda each: not each.model_kwargs, longest_first))])

    def _runs_alone(self, length: int) -> bool:
        # With longrope the longest sequence of a forward pass decides the frequencies for all of them.
        return not self.may_pad or length > (longrope_threshold(self.model.config) or length)

    def _states(self, sequences: Sequence[EngineInput], filler: int | None = None) -> Tensor:
        """Returns [sequences, positions, width]. A whole classifier's one position holds its logits."""
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        inputs = {
            "input_ids": self._stack([each.token_ids for each in sequences], filler or max(pad_id or 0, 0)),
            "attention_mask": self._stack([np.ones(len(each), np.int32) for each in sequences], 0),
        }
        if sequences[0].token_type_ids is not None:
            types = [np.array(each.token_type_ids, np.int32) for each in sequences]
            inputs["token_type_ids"] = self._stack(types, 0)
        inputs |= {
            name: value.to(self.model.device) for name, value in (sequences[0].model_kwargs or {}).items()
        }
        if self.whole_classifier:
            logits: Tensor = self.model(**inputs).logits
            return logits[:, None]
        states: Tensor = self.model(**inputs, use_cache=False).last_hidden_state
        return states

    def _stack(self, rows: Sequence[Ints], filler: int) -> Tensor:
        table = np.full((len(rows), max(map(len, rows))), filler, np.int32)
        for target, row in zip(table, rows, strict=True):
            target[: len(row)] = row
        return upload(table, self.model.device).long()

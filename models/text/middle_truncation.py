"""Shortens a trajectory in the middle, so that its task and its outcome both stay.

Long tool results are cut to one common length first. If that is not enough, the oldest steps go. A step is
an assistant's message with all that answers it, so no call is parted from its result.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text.formats.base import Written
from rewardserve.models.text.limit import Limit
from rewardserve.models.text.tokenizer import SafeTokenizer

_SHORTEST_RESULT = 80
"""Steps are dropped before a tool result is left with fewer characters than this."""


class MiddleTruncator:
    """Cuts the middle of one pair, or evenly of the candidates that one question shows.

    Set `quoted` if `write` quotes the responses apart from the prompt, so that each marks its own cut.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        write: Callable[[Sequence[Pair]], Written],
        safe_tokenizer: SafeTokenizer,
        limit: Limit,
        *,
        quoted: bool = False,
    ) -> None:
        self._trajectories = [_Trajectory(pair, quoted) for pair in pairs]
        self._write, self._safe_tokenizer, self._limit = write, safe_tokenizer, limit
        self._response_steps = max(len(each.response_steps) for each in self._trajectories)
        self._steps = len(self._trajectories[0].prompt_steps) + self._response_steps
        messages = (message for pair in pairs for message in (*pair.prompt, *pair.response))
        self._longest = max((len(one["content"]) for one in messages if one["role"] == "tool"), default=0)

    def cut(self) -> Written | None:
        """Returns the pairs written to fit, or None if what must be kept is too long."""
        steps, characters = self._steps, _SHORTEST_RESULT
        if not self._fits(steps, characters):
            if not self.would_do():
                return None
            steps = _most(lambda kept: self._fits(kept, _SHORTEST_RESULT), 0, steps - 1)
            characters = characters if steps else 0
        characters = _most(lambda kept: self._fits(steps, kept), characters, self._longest)
        return self._written(steps, characters)

    def would_do(self) -> bool:
        """Tests whether cutting the middle can make the pairs fit."""
        return bool(self._steps or self._longest) and self._fits(0, 0)

    def shortfall(self) -> str:
        """Says why `cut` found no way."""
        tokens = self._limit.count(self._written(0, 0).marked, self._safe_tokenizer)
        return f"cannot cut enough, as it keeps the system message, task and last turn: about {tokens} tokens"

    def _fits(self, steps: int, characters: int) -> bool:
        return (
            self._limit.count(self._written(steps, characters).marked, self._safe_tokenizer)
            <= self._limit.tokens
        )

    def _written(self, steps: int, characters: int) -> Written:
        """Writes the newest `steps` steps, with tool results of about so many `characters` at most."""
        of_prompt = max(0, steps - self._response_steps)
        return self._write([each.shortened(of_prompt, steps, characters) for each in self._trajectories])


class _Trajectory:
    """A pair's messages, divided into the opening, the steps that may go, and the last turn."""

    def __init__(self, pair: Pair, quoted: bool) -> None:
        self._pair, self._quoted = pair, quoted
        self._messages = (*pair.prompt, *pair.response)
        roles = ["system" if one["role"] == "developer" else one["role"] for one in self._messages]
        *starts, self._last_turn = (at for at, role in enumerate(roles) if role == "assistant")
        task = max((roles.index(role) for role in ("system", "user") if role in roles), default=0)
        bounds = [*(at for at in starts if at > task), self._last_turn]
        self._opening = bounds[0]
        steps = [*map(range, bounds, bounds[1:])]
        self.prompt_steps = [step for step in steps if step.start < len(pair.prompt)]
        self.response_steps = steps[len(self.prompt_steps) :]

    def shortened(self, prompt_steps: int, response_steps: int, characters: int) -> Pair:
        """Keeps at most so many of the prompt's newest steps, and of the response's."""

        def messages(*spans: range) -> list[Message]:
            return [_shortened(self._messages[at], characters) for at in chain(*spans)]

        prompt_gone = max(0, len(self.prompt_steps) - prompt_steps)
        response_gone = max(0, len(self.response_steps) - response_steps)
        opening = messages(range(self._opening))
        if gone := prompt_gone + (0 if self._quoted else response_gone):
            opening[-1] = {**opening[-1], "content": f"{opening[-1]['content']}\n\n{_mark(gone, 'step')}"}
        if self._quoted and response_gone:
            note = [{"role": "note", "content": _mark(response_gone, "step")}]
        else:
            note = []
        split = len(self._pair.prompt)
        last_turn = range(self._last_turn, len(self._messages))
        return replace(
            self._pair,
            prompt=(*opening[:split], *messages(*self.prompt_steps[prompt_gone:])),
            response=(*opening[split:], *note, *messages(*self.response_steps[response_gone:], last_turn)),
        )


def _shortened(message: Message, characters: int) -> Message:
    """Keeps both ends of a long tool result, as a log's outcome comes last."""
    if message["role"] != "tool":
        return message
    content = message["content"]
    gone, start = len(content) - characters, characters // 2
    if gone <= len(mark := _mark(gone, "character")):
        return message
    return {**message, "content": f"{content[:start]}{mark}{content[start + gone :]}"}


def _mark(count: int, unit: str) -> str:
    return f"[... {count} {unit}{'s' * (count != 1)} cut ...]"


def _most(fits: Callable[[int], bool], least: int, most: int) -> int:
    """Finds the largest number that fits, or else `least`. It grows from below, so no attempt is vast."""
    while least < most and fits(tried := min(2 * least + 1, most)):
        least = tried
    untried = range(least + 1, min(2 * least + 1, most))
    return least + bisect_left(untried, True, key=lambda number: not fits(number))

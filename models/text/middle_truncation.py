"""Shortens a trajectory in the middle, so that its task and its outcome both stay.

Long observations are cut to one common length first. They are the tool results, and the user's messages
after the task. If that is not enough, the oldest steps go. A step is an assistant's message with all that
answers it, so no call is parted from its result. What the user said last stays even if its step goes.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text.formats.base import Written
from rewardserve.models.text.formats.vision import has_image
from rewardserve.models.text.limit import Limit
from rewardserve.models.text.tokenizer import SafeTokenizer

_SHORTEST_RESULT = 80
_SHORTEST_USER_MESSAGE = 500
"""Steps are dropped before a message is left with fewer characters than these."""


@dataclass(frozen=True)
class _Lengths:
    """About how many characters are kept of a tool result, a user's message, and the user's latest."""

    result: int = 0
    user: int = 0
    latest: int = 0

    def at_least(self, characters: int) -> "_Lengths":
        return _Lengths(*(max(each, characters) for each in (self.result, self.user, self.latest)))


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
        self._longest = max(each.longest_observation for each in self._trajectories)

    def cut(self) -> Written | None:
        """Returns the pairs written to fit, or None if what must be kept is too long."""
        latest = max(_SHORTEST_USER_MESSAGE, self._limit.tokens // 2)  # Half the room, in dense text.
        steps, least = self._steps, _Lengths(_SHORTEST_RESULT, _SHORTEST_USER_MESSAGE, latest)
        if not self._fits(steps, least):
            if not self.would_do():
                return None
            steps = _most(lambda kept: self._fits(kept, least), 0, steps - 1)
            least = least if self._fits(steps, least) else _Lengths()
        characters = _most(lambda kept: self._fits(steps, least.at_least(kept)), least.result, self._longest)
        return self._written(steps, least.at_least(characters))

    def would_do(self) -> bool:
        """Tests whether cutting the middle can make the pairs fit."""
        return bool(self._steps or self._longest) and self._fits(0, _Lengths())

    def shortfall(self) -> str:
        """Says why `cut` found no way."""
        tokens = self._tokens(0, _Lengths())
        return f"cannot cut enough, as it keeps the system message, task and last turn: about {tokens} tokens"

    def _fits(self, steps: int, lengths: _Lengths) -> bool:
        return self._tokens(steps, lengths) <= self._limit.tokens

    def _tokens(self, steps: int, lengths: _Lengths) -> int:
        return self._limit.count(self._written(steps, lengths).marked, self._safe_tokenizer)

    def _written(self, steps: int, lengths: _Lengths) -> Written:
        """Writes the newest `steps` steps."""
        of_prompt = max(0, steps - self._response_steps)
        return self._write([each.shortened(of_prompt, steps, lengths) for each in self._trajectories])


class _Trajectory:
    """A pair's messages, divided into the opening, the steps that may go, and the last turn."""

    def __init__(self, pair: Pair, quoted: bool) -> None:
        self._pair, self._quoted = pair, quoted
        self._messages = (*pair.prompt, *pair.response)
        roles = [message["role"] for message in self._messages]
        *starts, self._last_turn = (at for at, role in enumerate(roles) if role == "assistant")
        task = roles.index("user") if "user" in roles else 0
        bounds = [*(at for at in starts if at > task), self._last_turn]
        self._opening = bounds[0]
        steps = [*map(range, bounds, bounds[1:])]
        self.prompt_steps = [step for step in steps if step.start < len(pair.prompt)]
        self.response_steps = steps[len(self.prompt_steps) :]
        # The prompt's latest counts too, as the task comes there when examples or a chat precede it.
        self._latest = {*self._latest_users(self.prompt_steps), *self._latest_users(self.response_steps)}
        self._observations = {
            at
            for at, role in enumerate(roles)
            if role == "tool" or (role == "user" and at > self._opening and not has_image(self._messages[at]))
        }
        self.longest_observation = max(
            (len(self._messages[at]["content"]) for at in self._observations), default=0
        )

    def shortened(self, prompt_steps: int, response_steps: int, lengths: _Lengths) -> Pair:
        """Keeps at most so many of the prompt's newest steps, and of the response's."""

        def messages(*spans: range) -> list[Message]:
            return [self._message(at, lengths) for at in chain(*spans)]

        prompt_gone, prompt_kept = _parted(self.prompt_steps, prompt_steps)
        response_gone, response_kept = _parted(self.response_steps, response_steps)
        opening = messages(range(self._opening))
        notes = self._in_place_of(response_gone if self._quoted else (), lengths)
        # Many templates want the user and the assistant to take turns, so these join the task's message.
        if joining := self._in_place_of(chain(prompt_gone, () if self._quoted else response_gone), lengths):
            content = "\n\n".join(message["content"] for message in (opening[-1], *joining))
            opening[-1] = {**opening[-1], "content": content}
        split, last_turn = len(self._pair.prompt), range(self._last_turn, len(self._messages))
        return replace(
            self._pair,
            prompt=(*opening[:split], *messages(*prompt_kept)),
            response=(*opening[split:], *notes, *messages(*response_kept, last_turn)),
        )

    def _latest_users(self, steps: Sequence[range]) -> list[int]:
        """Finds the user's messages in the last of these steps that has any."""
        users = ([at for at in step if self._messages[at]["role"] == "user"] for step in reversed(steps))
        return next(filter(None, users), [])

    def _in_place_of(self, steps: Iterable[range], lengths: _Lengths) -> list[Message]:
        """Gives the user's latest messages in these dropped steps, with a note for each gap around them."""
        messages: list[Message] = []
        gap = 0
        for step in steps:
            gap += 1
            if latest := [self._message(at, lengths) for at in step if at in self._latest]:
                messages += [_note(gap), *latest]
                gap = 0
        return [*messages, _note(gap)] if gap else messages

    def _message(self, at: int, lengths: _Lengths) -> Message:
        message = self._messages[at]
        if at not in self._observations:
            return message
        if message["role"] == "tool":
            return _with_both_ends(message, lengths.result)
        return _with_both_ends(message, lengths.latest if at in self._latest else lengths.user)


def _parted(steps: Sequence[range], kept: int) -> tuple[Sequence[range], Sequence[range]]:
    gone = max(0, len(steps) - kept)
    return steps[:gone], steps[gone:]


def _with_both_ends(message: Message, characters: int) -> Message:
    """Keeps the start and the end of a long message, as a log's outcome comes last."""
    content = message["content"]
    gone, start = len(content) - characters, characters // 2
    if gone <= len(mark := _mark(gone, "character")):
        return message
    return {**message, "content": f"{content[:start]}{mark}{content[start + gone :]}"}


def _note(steps: int) -> Message:
    return {"role": "note", "content": _mark(steps, "step")}


def _mark(count: int, unit: str) -> str:
    return f"[... {count} {unit}{'s' * (count != 1)} cut ...]"


def _most(fits: Callable[[int], bool], least: int, most: int) -> int:
    """Finds the largest number that fits, or else `least`. It grows from below, so no attempt is vast."""
    while least < most and fits(tried := min(2 * least + 1, most)):
        least = tried
    untried = range(least + 1, min(2 * least + 1, most))
    return least + bisect_left(untried, True, key=lambda number: not fits(number))

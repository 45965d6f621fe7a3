"""The prompt format of a model that was trained in Qwen3's mode without thinking."""

from dataclasses import replace
from typing import Any

from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.text import reasoning
from rewardserve.models.text.dropped import dropped
from rewardserve.models.text.formats.base import Written
from rewardserve.models.text.formats.chat import ChatFormat
from rewardserve.models.text.tokenizer import SafeTokenizer


class NoThinkingFormat(ChatFormat):
    """Strips reasoning, and ends the last user turn with the switch that turns thinking off.

    Qwen3's template then writes the empty think block itself.
    """

    def __init__(self, safe_tokenizer: SafeTokenizer, switch: str) -> None:
        super().__init__(safe_tokenizer)
        self._switch = switch

    def write(self, pair: Pair, options: Options) -> Written:
        bare, warnings = (pair, []) if options.reasoning == "strip" else reasoning.stripped(pair)
        if bare.response != pair.response:
            warnings.append(dropped("reasoning was stripped, as this model was trained without it", options))
        written = super().write(self._switched(bare), options)
        return replace(written, warnings=(*warnings, *written.warnings))

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "no_thinking": self._switch}

    def _switched(self, pair: Pair) -> Pair:
        prompt = list(pair.prompt)
        for at in [at for at, message in enumerate(prompt) if message["role"] == "user"][-1:]:
            content = prompt[at]["content"].removesuffix(self._switch)
            prompt[at] = {**prompt[at], "content": content + self._switch}
        return replace(pair, prompt=tuple(prompt))

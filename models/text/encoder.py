"""From a pair to the token ids that are scored."""

from dataclasses import dataclass
from typing import Any

from rewardserve.models.errors import ItemError
from rewardserve.models.options import Options
from rewardserve.models.pairs import Pair


@dataclass(frozen=True)
class Encoded:
    token_ids: list[int]
    text: str
    prompt_tokens: int
    truncated_tokens: int
    warnings: list[str]
    token_type_ids: list[int] | None = None


class TextEncoder:
    def __init__(self, tokenizer: Any, max_length: int, text_pair: bool) -> None:
        self._tokenizer = tokenizer
        self.max_length = max_length
        self._text_pair = text_pair

    def encode(self, pair: Pair, options: Options) -> Encoded:
        types = None
        if self._text_pair and pair.text is None:
            stock = self._tokenizer([pair.prompt[-1]["content"]], [pair.response[-1]["content"]])
            ids, types = stock["input_ids"][0], stock.get("token_type_ids", [None])[0]
            text = self._tokenizer.decode(ids)
        else:
            messages = [*pair.prompt, *pair.response]
            text = pair.text or self._tokenizer.apply_chat_template(messages, tokenize=False)
            ids = self._tokenizer.encode(text, add_special_tokens=False)
        if len(ids) > self.max_length:
            raise ItemError("too_long", f"the input has {len(ids)} tokens; the limit is {self.max_length}")
        return Encoded(ids, text, len(ids), 0, [], types)

    def identity(self) -> dict[str, Any]:
        return {"template": self._tokenizer.chat_template, "max_length": self.max_length}


def make_encoder(tokenizer: Any, *, max_length: int, text_pair: bool) -> TextEncoder:
    return TextEncoder(tokenizer, max_length, text_pair)

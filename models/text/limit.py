"""Limits an input's length, and tells that one is far too long without tokenizing all of it."""

from dataclasses import dataclass

from rewardserve.models.core.errors import ItemError
from rewardserve.models.text.marked_text import MarkedText
from rewardserve.models.text.tokenizer import SafeTokenizer

DEFAULT_CHARACTERS = 2**20
_CHARACTERS_PER_TOKEN = 64
"""Raises the default for a long context. Only runs of spaces or dashes make tokens as long as this."""
_ALWAYS_COUNTED_CHARACTERS = 65_536


@dataclass(frozen=True)
class Limit:
    """The most tokens that an input may have, and the most characters that are ever tokenized at once."""

    tokens: int
    characters: int

    @classmethod
    def of(cls, tokens: int, characters: int | None = None) -> "Limit":
        return cls(tokens, characters or max(DEFAULT_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens))

    @property
    def first_window(self) -> int:
        """The characters of a vast text that are tokenized at first."""
        return min(max(16 * self.tokens, _ALWAYS_COUNTED_CHARACTERS), self.characters)

    def count(self, marked: MarkedText, safe_tokenizer: SafeTokenizer) -> int:
        """Counts a text's tokens, which is exact unless they are far over the limit."""
        return self.estimate_if_vast(marked, safe_tokenizer) or len(safe_tokenizer.encode(marked))

    def estimate_if_vast(self, marked: MarkedText, safe_tokenizer: SafeTokenizer) -> int | None:
        """Estimates a text's tokens if its beginning alone is far over the limit. Otherwise returns None."""
        size = self.first_window
        while size < len(marked.text):
            if (tokens := len(safe_tokenizer.encode(marked.between(0, size)))) > 2 * self.tokens:
                return tokens * len(marked.text) // size
            size = self.widened(size, marked.text)
        return None

    def widened(self, size: int, text: str) -> int:
        """Doubles a window on a text that held too few tokens. Raises ItemError past the character limit."""
        if size >= self.characters:
            check_characters("the input", len(text), self.characters)
        return min(2 * size, self.characters)


def check_characters(what: str, characters: int, most: int | None) -> None:
    if characters > (most := most or DEFAULT_CHARACTERS):
        raise ItemError(
            "too_long",
            f"{what} has {characters} characters, over the limit of {most} (max_characters), "
            "and truncation cannot cut it",
        )

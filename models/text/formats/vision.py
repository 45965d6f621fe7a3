"""The prompt format of a vision-language model."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from rewardserve.models.core.pairs import Message, Pair
from rewardserve.models.text.formats.chat import ChatFormat, _Rendering
from rewardserve.models.text.templates.chat_template import ChatTemplate, Tools, nonce
from rewardserve.models.text.tokenizer import SafeTokenizer

_MARKER = nonce()
_IMAGE_PLACEHOLDER = re.compile(rf"{_MARKER}([0-9]{{9}})")
"""The placeholder for an image in a message's content, which says how many tokens it takes."""


def with_image_placeholders(pair: Pair, token_counts: Sequence[int]) -> Pair:
    """Rewrites a pair for `VisionFormat`, given how many tokens each of its images takes."""
    counts, prompt = iter(token_counts), []
    for message in pair.prompt:
        content, start = "", 0
        for image in message.get("images", ()):
            content += f"{message['content'][start : image.offset]}{_MARKER}{next(counts):09}"
            start = image.offset
        rest = {key: value for key, value in message.items() if key != "images"}
        prompt.append({**rest, "content": content + message["content"][start:]})
    return replace(pair, prompt=tuple(prompt))


def has_image(message: Message) -> bool:
    """Tests whether a message's content holds an image's placeholder."""
    return _MARKER in message["content"]


class VisionFormat(ChatFormat):
    """Writes each image of a chat as the run of tokens that its features will replace."""

    def __init__(self, safe_tokenizer: SafeTokenizer, image_token_id: int) -> None:
        super().__init__(safe_tokenizer)
        self._token = safe_tokenizer.spell([image_token_id]).text
        self._image_template = _ImageTemplate(safe_tokenizer, self._token)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "image_token": self._token}

    def _render(
        self, messages: Sequence[Message], pair: Pair, trust: bool, verbatim: Collection[int] = ()
    ) -> _Rendering:
        """Traces what the template drops with the placeholders left in as text, then renders the images."""
        traced = super()._render(messages, pair, trust, verbatim)
        if not any(map(has_image, messages)):
            return traced
        render = self._image_template.render
        marked = render(messages, pair.tools, trust=trust, may_splice=True, verbatim=verbatim)
        return _Rendering(marked, traced.kept, traced.dropped)


class _ImageTemplate(ChatTemplate):
    def __init__(self, safe_tokenizer: SafeTokenizer, token: str) -> None:
        self._token = token
        super().__init__(safe_tokenizer)

    def _apply(self, messages: list[Message], tools: Tools, in_parts: bool) -> str:
        counts = [int(count) for one in messages for count in _IMAGE_PLACEHOLDER.findall(one["content"])]
        parted = [
            {**one, "content": _parts(one["content"])} if in_parts or _MARKER in one["content"] else one
            for one in messages
        ]
        first, *rest = super()._apply(parted, tools, False).split(self._token)
        if len(rest) != len(counts):
            raise ValueError(f"it wrote {len(rest)} image tokens for {len(counts)} images")
        return first + "".join(self._token * count + text for count, text in zip(counts, rest, strict=True))


def _parts(content: str) -> list[dict[str, str]]:
    parts = _IMAGE_PLACEHOLDER.split(content)
    return [
        {"type": "image"} if at % 2 else {"type": "text", "text": part}
        for at, part in enumerate(parts)
        if part or len(parts) == 1
    ]

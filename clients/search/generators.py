"""What a search's generator returns, and a generator that calls an OpenAI-compatible server."""

import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import httpx
from typing_extensions import Self

from rewardserve.clients._encoding import TurnsLike
from rewardserve.clients._internal import failures
from rewardserve.clients.errors import APIError, ClientError, ConnectionFailed, InvalidReply

_ATTEMPTS = 4
_RESERVED_FIELDS = ("messages", "prompt", "stream", "n")
_NATURAL_ENDS = ("stop", "eos", "eos_token", "stop_sequence")
"""The values of `finish_reason` by which servers say that a response is complete."""


@dataclass(frozen=True)
class Generated:
    """A response or one step of it, with the reason that the response ended there."""

    text: str
    finish_reason: Literal["stop", "length"] | None = "stop"
    """`stop` if the response is complete, `length` if it was cut off, and None if more steps follow."""

    def __post_init__(self) -> None:
        if self.finish_reason not in ("stop", "length", None):
            raise ValueError(f"finish_reason must be 'stop', 'length' or None, not {self.finish_reason!r}")


class OpenAIGenerator:
    """Samples responses, or their next steps, from an OpenAI-compatible server. Threads can share it."""

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        separator: str = "\n\n",
        template: Callable[[TurnsLike], str] | None = None,
        timeout: float = 600.0,
        **fields: Any,
    ) -> None:
        """Creates a generator. It connects on first use.

        Args:
            url: The API's base, such as http://127.0.0.1:8001/v1.
            model: The server's name for the model.
            api_key: The server's key.
            separator: The text that ends a step.
            template: Writes a prompt in the model's format, up to the start of the response. With it,
                `/completions` is used. Without it, steps need a server that has `continue_final_message`.
            timeout: The seconds of silence after which a request fails.
            fields: Further fields of each request, such as `temperature` and `max_tokens`. A `seed` goes up
                by one for each request, so that samples differ.
        """
        if reserved := [name for name in _RESERVED_FIELDS if name in fields]:
            raise TypeError(f"the generator sets {reserved[0]} itself")
        if not separator:
            raise ValueError("separator must not be empty")
        self._http = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=timeout,
            limits=httpx.Limits(max_connections=None),
        )
        self._api_key = api_key
        self._separator = separator
        self._template = template
        self._fields = {"model": model, "stream": True, **fields}
        self._seeds = None if fields.get("seed") is None else itertools.count(fields["seed"])

    def __call__(self, prompt: TurnsLike, steps: Sequence[str] | None = None) -> Generated:
        """Samples a whole response, or the step that follows `steps` if they are given."""
        path, body = self._request(prompt, "".join(step + self._separator for step in steps or ()))
        separator = None if steps is None else self._separator
        for failed in range(1, _ATTEMPTS):
            try:
                return self._stream(path, body, separator)
            except ClientError as error:
                if not (error.retryable if isinstance(error, APIError) else failures.is_transient(error)):
                    raise
            time.sleep(failures.pause(failed, None))
        return self._stream(path, body, separator)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, prompt: TurnsLike, written: str) -> tuple[str, dict[str, Any]]:
        body = self._fields if self._seeds is None else {**self._fields, "seed": next(self._seeds)}
        if self._template:
            # Unlike chat, this route stops after 16 tokens unless it is told otherwise.
            return "completions", {"max_tokens": 1024, **body, "prompt": self._template(prompt) + written}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*map(dict, prompt)]
        if written:
            messages.append({"role": "assistant", "content": written})
            body = {**body, "continue_final_message": True, "add_generation_prompt": False}
        return "chat/completions", {**body, "messages": messages}

    def _stream(self, path: str, body: dict[str, Any], separator: str | None) -> Generated:
        try:
            with self._http.stream("POST", path, json=body) as response:
                if not response.is_success:
                    response.read()
                    raise failures.api_error(response, self._api_key)
                return _read_until(separator, _deltas(_lines(response)))
        except httpx.RequestError as error:
            raise ConnectionFailed(f"no reply from the generator: {error!r}") from error


def _read_until(separator: str | None, deltas: Iterable[tuple[str, str | None]]) -> Generated:
    """Reads a response, or its first step. The server stops generating when the connection closes.

    The API's own `stop` is no use here, as it reports the end of a step and of the response alike.
    """
    text = ""
    for delta, finish_reason in deltas:
        text += delta
        if separator:
            text = _without_blank_steps(text, separator)
            step, found, rest = text.partition(separator)
            if found and (rest.strip() or not finish_reason):
                return Generated(step, None)
        if finish_reason:
            text = text.removesuffix(separator or "")
            return Generated(text, "stop" if finish_reason in _NATURAL_ENDS else "length")
    raise InvalidReply("the generator's stream ended with no finish_reason")


def _without_blank_steps(text: str, separator: str) -> str:
    """Removes what precedes a step, such as the separator that we sent and a template trimmed."""
    while True:
        step, found, rest = (text := text.lstrip("\n")).partition(separator)
        if not found or step.strip():
            return text
        text = rest


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Splits at newlines only. httpx also splits at characters that JSON may hold, such as U+2028."""
    unfinished = b""
    for chunk in response.iter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines


def _deltas(lines: Iterable[bytes]) -> Iterator[tuple[str, str | None]]:
    """Gives the text and the `finish_reason` of each event in a stream."""
    for line in lines:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        try:
            for choice in json.loads(data)["choices"]:
                text = choice["text"] if "text" in choice else (choice.get("delta") or {}).get("content")
                yield text or "", choice.get("finish_reason")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InvalidReply(f"the generator sent {data[:200].decode(errors='replace')}") from None

"""Writes the requests of an OpenAI-compatible API, and reads its replies."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx

from rewardserve.models.generation.base import Completion, GenerationSettings, SampleRequest
from rewardserve.models.generation.retry_after import seconds_asked

_PASSING = (408, 409, 429)
_PERHAPS_ABOUT_THE_INPUT = (400, 403, 422, 451)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_NORMAL_ENDS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_FILTERED_ENDS = ("content_filter", "safety", "recitation", "prohibited_content", "blocklist", "guardrail")
_SERVER_FAILURES = ("error", "abort", "insufficient_system_resource")
_OUT_OF_TOKENS = "max_tokens or model output limit was reached"
"""OpenAI's reasoning models say this, with status 400, where others return a reply that was cut off."""
_ABOUT_LENGTH_OR_CONTENT = re.compile(
    r"context.(length|window|size)|too.(long|large)|content.(filter|policy|management)", re.IGNORECASE
)
_ABOUT_CONTENT = re.compile(r"content.?(filter|policy|management)|flagged", re.IGNORECASE)
_CRASH_ON_ONE_INPUT = re.compile(
    r"exceeds the available context|maximum context length|content.?(filter|policy)"
    r"|failed to parse input|model produced invalid content",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RequestFormat:
    """The fields in which one endpoint takes the settings."""

    settings: GenerationSettings
    stop_ids: Sequence[int]
    limit_field: str = "max_tokens"
    takes_temperature: bool = True

    def route_and_body(self, request: SampleRequest) -> tuple[str, dict[str, Any]]:
        settings, extra = self.settings, self.settings.extra_body or {}
        limit_field = "max_completion_tokens" if extra.get("max_completion_tokens") else self.limit_field
        has_ids = isinstance(request.prompt[0], int)
        body = {
            "model": settings.endpoint_model,
            "prompt" if has_ids else "messages": request.prompt,
            limit_field: request.max_new_tokens,
            "temperature": settings.effective_temperature if self.takes_temperature else None,
            "seed": request.seed,
            # These two are extensions of vLLM and SGLang, which other servers may refuse.
            "repetition_penalty": settings.repetition_penalty if settings.repetition_penalty != 1 else None,
            "stop_token_ids": self.stop_ids or None,
            **extra,
        }
        given = {name: value for name, value in body.items() if value is not None}
        return "completions" if has_ids else "chat/completions", given

    def adapted_to(self, refusal: str) -> "RequestFormat":
        """Returns the format that a refusal asks for, as OpenAI's reasoning models do, or else this one."""
        if "max_completion_tokens" in refusal and self.limit_field == "max_tokens":
            return replace(self, limit_field="max_completion_tokens")
        if "temperature" in refusal and self.settings.temperature is None:
            return replace(self, takes_temperature=False)
        return self


@dataclass(frozen=True)
class Reply:
    """What came of sending a request once."""

    status: int | None
    """The status, or the one in the body, where a gateway that has sent 200 puts it. None if nothing came."""
    text: str = ""
    """The body of a reply that has no sample, or the reason that no reply came."""
    completion: Completion | None = None
    retry_after: float | None = None
    needs_operator: bool = False
    """True for a status that trying again will not change."""
    timed_out: bool = False

    @classmethod
    def of(cls, response: httpx.Response) -> "Reply":
        status = response.status_code
        needs_operator = status not in (200, *_PASSING) and status < 500
        if status == 200:
            with suppress(*_MALFORMED):
                body = response.json()
                with suppress(*_MALFORMED):
                    if completion := _completion(body):
                        return cls(status, completion=completion)
                status = code if 400 <= (code := int(body["error"]["code"])) < 600 else status
        elif status == 400 and _OUT_OF_TOKENS in response.text:
            return cls(status, completion=Completion("", False, 0, 0))
        return cls(status, response.text, None, seconds_asked(response.headers), needs_operator)

    @property
    def is_answer(self) -> bool:
        """True if it has a sample or may be about the input, and so is not worth sending again."""
        return bool(self.completion) or self.status in _PERHAPS_ABOUT_THE_INPUT or self.blames_the_input

    @property
    def crashed_on_the_input(self) -> bool:
        """True for a server error that names a cause in the input, or in what the model wrote about it."""
        return self.status == 500 and bool(_CRASH_ON_ONE_INPUT.search(self.text))

    @property
    def blames_the_input(self) -> bool:
        """True for a refusal that says that the input is too long, or that its content is not allowed."""
        if self.status == 429:  # No wait helps a request that alone is over OpenAI's tokens a minute.
            return "Request too large" in self.text
        if self.status in (400, 422):
            return bool(_ABOUT_LENGTH_OR_CONTENT.search(self.text))
        return self.status == 413

    @property
    def is_filtered(self) -> bool:
        return bool(_ABOUT_CONTENT.search(self.text))


def _completion(body: Any) -> Completion | None:
    """Returns the sample in a reply, or None if its server failed part of the way."""
    choice, usage = body["choices"][0], body.get("usage") or {}
    end = str(choice.get("finish_reason")).lower()
    if end in _SERVER_FAILURES:
        return None
    was_stopped = end.startswith(("length", "refusal", *_FILTERED_ENDS))  # Gemini then sends no message.
    message = choice.get("message") or {"content": choice.get("text") if was_stopped else choice["text"]}
    text, refusal = _joined(message.get("content"), "text"), _refusal(message)
    prompt_tokens, new_tokens = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    sample = Completion(text, end in _NORMAL_ENDS and not refusal, prompt_tokens, new_tokens)
    if refusal or end == "refusal":
        return replace(sample, why_unfinished=f"was refused by the model: {refusal or text!r:.200}")
    if end not in (*_NORMAL_ENDS, "length"):
        how = "stopped by the endpoint's content filter" if end.startswith(_FILTERED_ENDS) else "cut off"
        return replace(sample, why_unfinished=f"was {how}, with the finish_reason {end!r:.40}")
    return replace(sample, first_token=_first_token(choice))


def _first_token(choice: Any) -> list[tuple[str, float]]:
    with suppress(*_MALFORMED):
        likeliest = choice["logprobs"]["content"][0]["top_logprobs"]
        return [(str(one["token"]), float(one["logprob"])) for one in likeliest if one["logprob"] is not None]
    return []


def _refusal(message: Any) -> str:
    parts = message.get("content") if isinstance(message.get("content"), list) else None
    return _joined(message.get("refusal") or parts, "refusal")


def _joined(content: Any, part_type: str) -> str:
    """Joins a content's parts of one type. Parts of other types, such as `thinking`, are left out."""
    if isinstance(content, list):
        content = "".join(part[part_type] for part in content if part.get("type", "text") == part_type)
    text: str = (content or "").encode(errors="replace").decode()
    return text

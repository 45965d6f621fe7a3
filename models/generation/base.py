"""The settings and interface that local and remote text generation have in common."""

import asyncio
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.pairs import Message
from rewardserve.models.core.records import Count, Must, NonNegative, Positive, Record
from rewardserve.models.runtime.call import Call

Prompt = list[int] | list[Message]
"""Token ids to carry on from or, for an endpoint only, messages to reply to."""

CUT_OFF = "was cut off at max_new_tokens"

_VOTING_TEMPERATURE = 0.7
_DECIDE_NO_SCORE = ("api_key_env", "endpoint_timeout", "endpoint_concurrency")
_SET_BY_GENERATOR = ("model", "messages", "prompt", "stream", "n")


def _is_bare_url(value: str) -> bool:
    try:
        url = urlsplit(value)
        extras = "@" in url.netloc or url.query or url.fragment
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and not extras
    except ValueError:
        return False


def _is_json(value: object) -> bool:
    try:
        return bool(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return False


# Settings are shown to callers, so these two must hold no secret.
_BARE_URL = Must(
    "an http or https URL with no user, password or query (api_key_env names the variable for a key)",
    _is_bare_url,
    secret=True,
)
_VARIABLE_NAME = Must(
    "the name of an environment variable, not the key itself",
    re.compile(r"[A-Za-z_]\w*").fullmatch,
    secret=True,
)
_Url = Annotated[str, _BARE_URL]


@dataclass(frozen=True)
class EndpointSettings(Record):
    """The settings of a kind that can ask a model behind an API."""

    endpoint: _Url | Annotated[Sequence[_Url], Must("a list of them", len)] | None = None
    """The base URL of an OpenAI-compatible API, or a list of them. Without one, local weights answer."""
    endpoint_model: str | None = None
    """The model's name at the endpoint."""
    api_key_env: Annotated[str, _VARIABLE_NAME] | None = None
    """The name of the environment variable that holds the endpoint's key."""
    endpoint_timeout: Positive = 120.0
    """The seconds that each attempt at the endpoint may take, and the longest `Retry-After` to wait out."""
    endpoint_concurrency: Count = 16
    """The most requests that each front end has in flight at the endpoint, over all its URLs."""
    extra_body: Annotated[Mapping[str, Any], Must("keys and JSON values", _is_json)] | None = None
    """More fields for each request to the endpoint, such as `reasoning_effort`. A null leaves a field out."""

    def validate(self) -> None:
        if self.endpoint is None and (self.endpoint_model or self.api_key_env or self.extra_body):
            raise LoadError("endpoint_model, extra_body and api_key_env need an endpoint")
        if taken := [name for name in self.extra_body or () if name in _SET_BY_GENERATOR]:
            raise LoadError(f"extra_body cannot set {taken[0]}")
        if self.endpoint is not None and self.endpoint_model is None:
            raise LoadError("endpoint_model must be the endpoint's model name, not None")

    @property
    def urls(self) -> list[str]:
        return [self.endpoint] if isinstance(self.endpoint, str) else sorted(set(self.endpoint or ()))

    def deciding_scores(self) -> dict[str, Any]:
        """Returns the settings that can change a score. The order of the URLs cannot."""
        settings = {name: value for name, value in asdict(self).items() if name not in _DECIDE_NO_SCORE}
        if not self.extra_body:
            del settings["extra_body"]
        return {**settings, "endpoint": self.urls[0] if len(self.urls) == 1 else self.urls or None}


@dataclass(frozen=True)
class GenerationSettings(EndpointSettings):
    """The settings of a kind that generates text."""

    max_new_tokens: Count = 512
    """The most tokens that the model may write in one sample."""
    samples: Count = 1
    """How many samples are drawn for each question."""
    temperature: NonNegative | None = None
    """By default it is 0 for one sample and 0.7 for several. The checkpoint's own setting is ignored."""
    repetition_penalty: Positive = 1.0
    """Above 1, it discourages the model from repeating tokens."""
    seed: int = 0
    """Seeds the sampling, together with each prompt."""

    def validate(self) -> None:
        super().validate()
        if self.samples > 1 and not self.effective_temperature:
            raise LoadError("at temperature 0 all samples are the same; raise it, or set samples to 1")

    @property
    def effective_temperature(self) -> float:
        if self.temperature is None:
            return _VOTING_TEMPERATURE if self.samples > 1 else 0.0
        return self.temperature

    def identity(self, device: str) -> dict[str, Any]:
        """Returns what goes into the fingerprint. Each type of device draws other numbers from one seed."""
        samples_here = self.effective_temperature > 0 and self.endpoint is None
        return {
            "settings": self.deciding_scores(),
            "sampled_on": device.partition(":")[0] if samples_here else None,
        }


@dataclass(frozen=True)
class SampleRequest:
    """One sample to generate."""

    prompt: Prompt
    max_new_tokens: int
    seed: int


@dataclass(frozen=True)
class Completion:
    """One generated sample. It is not `finished` if it was cut off."""

    text: str
    finished: bool
    prompt_tokens: int
    new_tokens: int
    why_unfinished: str = CUT_OFF
    verbatim: str | None = None
    """The text with its special tokens, where they are known. Some models mark their reasoning with them."""
    first_token: Sequence[tuple[str, float]] = ()
    """The likeliest first tokens with their log-probabilities, if an endpoint gave them."""
    is_shared: bool = False
    """True if it was generated for an identical request, and so cost nothing more."""


SampleResult = Completion | ItemError


class Generator(ABC):
    """Generates text for prompts. Many threads and event loops may share one."""

    probe_tokens = 1
    """How much a probe has it write. A whole verdict would be slow, and may fairly be unreadable."""

    def __init__(self, settings: GenerationSettings) -> None:
        self.settings = settings

    async def generate(
        self, prompts: Sequence[Prompt], call: Call, max_new_tokens: int | None = None
    ) -> list[list[Completion] | ItemError]:
        """Returns each prompt's samples, or the first failure among them. Cancelling stops the work.

        Raises UnavailableError for an outage, and drops the rest of the work.
        """
        samples = self.settings.samples
        requests = [
            one for prompt in prompts for one in self.requests(prompt, range(samples), max_new_tokens)
        ]
        outcomes = await self.sample(requests, call)
        return [all_or_first_error(outcomes[at : at + samples]) for at in range(0, len(outcomes), samples)]

    def requests(
        self, prompt: Prompt, samples: Iterable[int], max_new_tokens: int | None = None
    ) -> list[SampleRequest]:
        """Makes the requests for a prompt's samples of these numbers."""
        # Seeded by the prompt, so that an item's samples do not depend on its neighbours or its place.
        seed = int(digest_of([self.settings.seed, prompt])[:7], 16)
        most = max_new_tokens or self.settings.max_new_tokens
        return [SampleRequest(prompt, most, seed + sample) for sample in samples]

    async def sample(self, requests: Sequence[SampleRequest], call: Call) -> list[SampleResult]:
        """Runs the requests, and adds their cost to the call."""
        started = time.perf_counter()
        futures = [*map(asyncio.wrap_future, self.submit(requests))]
        try:
            outcomes = await asyncio.gather(*futures)
        finally:
            for future in futures:
                future.cancel()
        call.inference_seconds += time.perf_counter() - started
        for outcome in outcomes:
            if isinstance(outcome, Completion):
                call.tokens += outcome.prompt_tokens
                call.computed_tokens += 0 if outcome.is_shared else outcome.prompt_tokens + outcome.new_tokens
        return outcomes

    @abstractmethod
    def submit(self, requests: Sequence[SampleRequest]) -> list[Future[SampleResult]]:
        """Queues the requests, and returns at once. Cancelling a future stops its request."""

    @abstractmethod
    def close(self) -> None:
        """Finishes accepted work, and stops."""


def all_or_first_error(outcomes: Sequence[SampleResult]) -> list[Completion] | ItemError:
    error = next((outcome for outcome in outcomes if isinstance(outcome, ItemError)), None)
    return error or [outcome for outcome in outcomes if isinstance(outcome, Completion)]

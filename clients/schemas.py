"""The bodies of requests and replies, shared by the server and the clients."""

import hashlib
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, SkipValidation

from rewardserve.clients import _encoding, arrays

Truncation = Literal["error", "prompt_start", "response_end", "middle"]
SpecialTokens = Literal["text", "parse"]
Reasoning = Literal["template", "keep", "strip"]
OnDropped = Literal["warn", "error"]
Weighting = Literal["sum", "softmax", "count"]
OnError = Literal["fail"] | FiniteFloat | None

MAX_RUN_CHARACTERS = 128

Message = dict[str, Any]
Turns = str | list[Message]


class _RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class RequestOptions(_RequestBody):
    """A request's options, in its body or query string. One left out comes from the model's `defaults`."""

    model: str | None = Field(None, description="The model's name.")
    truncation: Truncation | None = Field(None, description="What to cut from an input that is too long.")
    special_tokens: SpecialTokens | None = Field(None, description="How to read special tokens in content.")
    reasoning: Reasoning | None = Field(None, description="What to do with text in thinking tags.")
    on_error: OnError = Field("fail", description="Fail the request, or give bad items null or this number.")
    on_dropped: OnDropped | None = Field(None, description="What to do if the template drops content.")
    per_turn: bool | None = Field(None, description="Also give a score for each assistant turn.")
    expect_fingerprint: str | None = Field(None, description="Refuse if the model's fingerprint differs.")
    aggregate: str | None = Field(None, description="How to combine the scores of steps.")
    weights: dict[str, FiniteFloat] | None = Field(None, description="A weight for each objective.")
    profile: str | None = Field(None, description="A set of weights that the settings name.")
    per_token: bool | None = Field(None, description="Also give a value for each token.")
    run: str | None = Field(
        None, min_length=1, max_length=MAX_RUN_CHARACTERS, description="The training run to monitor."
    )
    step: int | None = Field(None, ge=0, lt=2**53, description="The run's current step.")


class Options(TypedDict, total=False):
    """`RequestOptions` as keyword arguments of the clients. An option is added to both classes."""

    model: str
    truncation: Truncation
    special_tokens: SpecialTokens
    reasoning: Reasoning
    on_error: OnError
    on_dropped: OnDropped
    per_turn: bool
    expect_fingerprint: str
    aggregate: str
    weights: dict[str, float]
    profile: str
    per_token: bool
    run: str
    step: int


# What a pair holds is only described here. The model checks each pair by itself, so that
# `on_error` covers a malformed one and an error can list them all.
class SharedFields(_RequestBody):
    """The pair fields that all candidates of a ranking or comparison can have in common."""

    prompt: SkipValidation[Turns | None] = None
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    id: SkipValidation[str | int | None] = None
    metadata: Any = None
    reference: Any = None
    principle: SkipValidation[str | None] = None
    context: SkipValidation[str | None] = None
    rubric: SkipValidation[list[str | dict[str, Any]] | None] = None
    task: SkipValidation[str | None] = None
    finished: SkipValidation[bool | None] = None
    group: SkipValidation[str | int | None] = None


class Pair(SharedFields):
    """One item to score: `prompt` with `response` or `steps`, or `messages`, `text` or `token_ids`."""

    response: SkipValidation[Turns | None] = None
    steps: SkipValidation[list[str] | None] = None
    messages: SkipValidation[list[Message] | None] = None
    text: SkipValidation[str | None] = None
    token_ids: SkipValidation[list[int] | None] = None
    logprob: SkipValidation[float | None] = None
    reference_logprob: SkipValidation[float | None] = None


Candidate = SkipValidation[str | Pair]


def group_of(prompt: object) -> str:
    """Gives a `group` for a prompt's rollouts that is the same in every process."""
    return hashlib.sha256(_encoding.canonical(prompt).encode()).hexdigest()[:16]


class ScoreRequest(RequestOptions, Pair):
    """The body of `/score` and `/render`: one pair's fields, or a list of `pairs`."""

    pairs: list[SkipValidation[Pair]] | None = None


class RerankRequest(RequestOptions, SharedFields):
    """The body of `/rerank`: a prompt and the candidate responses to rank."""

    prompt: SkipValidation[Turns]
    responses: list[Candidate]
    top_n: Annotated[int, Field(ge=1)] | None = None
    vote: Weighting | None = Field(None, description="Also vote among final answers, weighted in this way.")


class CompareRequest(RequestOptions, SharedFields):
    """The body of `/compare`: a prompt and two candidate responses."""

    prompt: SkipValidation[Turns]
    a: Candidate
    b: Candidate


class _Reply(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Usage(_Reply):
    """The tokens in all inputs, and how many were computed. A shared prefix is computed only once."""

    tokens: int
    computed_tokens: int


class Reason(_Reply):
    """The cause of a failure: a stable `code` for programs, and a `message` for people."""

    code: str
    message: str


class Details(_Reply):
    """One item's token counts, warnings and error. Fields that the model's kind adds are attributes too."""

    model_config = ConfigDict(extra="allow")

    tokens: int = 0
    truncated_tokens: int = 0
    warnings: list[str] = Field(default_factory=list)
    error: Reason | None = None


class ModelReply(_Reply):
    """The fields that every scoring reply has. `fingerprint` identifies the model and its settings."""

    model: str
    fingerprint: str
    usage: Usage


class ScoreReply(ModelReply):
    """Scores and their details, in input order. Only a failed item under `on_error=None` has no score."""

    scores: list[FiniteFloat | None]
    details: list[Details]

    def to_numpy(self, *, missing: float | None = None, dtype: Any = "float64") -> Any:
        """Gives the scores as an array. A None is an error unless `missing`, such as NaN, replaces it."""
        return arrays.to_numpy(self.scores, missing, dtype)

    def to_torch(self, *, missing: float | None = None, dtype: Any = None, device: Any = None) -> Any:
        """Gives the scores as a tensor, by default of float32. `missing` works as in `to_numpy`."""
        return arrays.to_torch(self.scores, missing, dtype, device)


class Ranked(Details):
    """One candidate in a ranking. `index` is its position among the responses that were sent."""

    index: int
    score: FiniteFloat | None


class Vote(_Reply):
    """One final answer, with its share of the vote and the indices of the candidates that gave it."""

    answer: str
    share: FiniteFloat
    indices: list[int]


class RerankReply(ModelReply):
    """The candidates, best first, and the votes for their final answers if a vote was asked for."""

    results: list[Ranked]
    votes: list[Vote] | None = None


class CompareReply(ModelReply):
    """The probability that candidate `a` is preferred to candidate `b`."""

    prob_a: Annotated[float, Field(ge=0, le=1)]
    details: list[Details]


class RenderedInput(Details):
    """One pair as the model would see it, after templating and truncation."""

    text: str
    token_ids: list[int]


class RenderReply(ModelReply):
    """The pairs as the model would see them, in input order."""

    inputs: list[RenderedInput]


class ModelInfo(_Reply):
    """One served model. The rest of its description is in further attributes."""

    model_config = ConfigDict(extra="allow")

    name: str
    fingerprint: str
    notes: list[str] = Field(default_factory=list)


class ServerLimits(_Reply):
    """The largest request that the server accepts, and the size of its queue."""

    max_body_bytes: int
    max_pairs: int
    max_queued_tokens: int


class ModelsReply(_Reply):
    """The served models. `default` names the one that scores a request with no `model`."""

    default: str | None
    models: list[ModelInfo]
    limits: ServerLimits | None = None
    replicas: int | None = Field(None, description="How many replicas are up.")
    asleep: bool = Field(False, description="True from `/admin/sleep` until `/admin/wake`.")


class SleepReply(_Reply):
    """The server's state once it has gone to sleep or woken."""

    asleep: bool
    gpu_bytes: int = Field(description="The GPU memory that all its processes reserve, besides CUDA's own.")


class ReloadReply(SleepReply):
    """The models that are served after a reload, and how they differ from those before it."""

    fingerprints: dict[str, str]
    added: list[str]
    changed: list[str]
    removed: list[str]
    needs_restart: list[str] = Field(description="Changed `server` settings, which are not yet in force.")
    notes: list[str] = Field(description="Trouble in a process that the reload could not undo.")


class FailedItem(Reason):
    """The cause of one item's failure, with the item's position in the input."""

    index: int


class Failure(Reason):
    """The cause of a request's failure, whether a retry may succeed, and the items at fault."""

    retryable: bool
    items: list[FailedItem]


class ErrorReply(_Reply):
    """The body of every error response."""

    error: Failure

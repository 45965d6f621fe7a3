"""The bodies of requests and replies, shared by the server and the clients."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, SkipValidation

from rewardserve.clients import arrays

Truncation = Literal["error", "prompt_start", "response_end"]
SpecialTokens = Literal["text", "parse"]
Reasoning = Literal["template", "keep", "strip"]
Weighting = Literal["sum", "softmax", "count"]
OnError = Literal["fail"] | FiniteFloat | None

MAX_RUN_CHARACTERS = 128

Message = dict[str, Any]
Turns = str | list[Message]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class RequestOptions(_Request):
    """Each may also go in the query string. One that is left out comes from the model's `defaults`."""

    model: str | None = Field(None, description="The model's name.")
    truncation: Truncation | None = Field(None, description="What to cut from an input that is too long.")
    special_tokens: SpecialTokens | None = Field(None, description="How to read control tokens in content.")
    reasoning: Reasoning | None = Field(None, description="What to do with text in thinking tags.")
    on_error: OnError = Field("fail", description="Fail the request, or give bad items null or this number.")
    expect_fingerprint: str | None = Field(None, description="Refuse if the model's fingerprint differs.")
    aggregate: str | None = Field(None, description="How to combine the scores of steps.")
    weights: dict[str, FiniteFloat] | None = Field(None, description="A weight for each objective.")
    profile: str | None = Field(None, description="A set of weights that the settings name.")
    per_token: bool | None = Field(None, description="Also give a value for each token.")
    run: str | None = Field(
        None, min_length=1, max_length=MAX_RUN_CHARACTERS, description="The training run to monitor."
    )
    step: int | None = Field(None, ge=0, lt=2**53, description="The run's current step.")


# What a pair holds is only described here. The model checks each pair by itself, so that
# `on_error` covers a malformed one and an error can list them all.
class SharedFields(_Request):
    """What all candidates of a ranking or comparison can have in common."""

    prompt: SkipValidation[Turns | None] = None
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    id: SkipValidation[str | int | None] = None
    metadata: Any = None
    reference: Any = None
    principle: SkipValidation[str | None] = None
    context: SkipValidation[str | None] = None
    task: SkipValidation[str | None] = None
    finished: SkipValidation[bool | None] = None
    group: SkipValidation[str | int | None] = None


class Pair(SharedFields):
    """`prompt` with `response` or `steps`; or `messages`; or `text` that is already templated."""

    response: SkipValidation[Turns | None] = None
    steps: SkipValidation[list[str] | None] = None
    messages: SkipValidation[list[Message] | None] = None
    text: SkipValidation[str | None] = None
    logprob: SkipValidation[float | None] = None
    reference_logprob: SkipValidation[float | None] = None


Candidate = SkipValidation[str | Pair]


class ScoreRequest(RequestOptions, Pair):
    """One pair's fields, or `pairs`."""

    pairs: list[SkipValidation[Pair]] | None = None


class RerankRequest(RequestOptions, SharedFields):
    prompt: SkipValidation[Turns]
    responses: list[Candidate]
    top_n: Annotated[int, Field(ge=1)] | None = None
    vote: Weighting | None = Field(None, description="Also vote among final answers, weighted in this way.")


class CompareRequest(RequestOptions, SharedFields):
    prompt: SkipValidation[Turns]
    a: Candidate
    b: Candidate


class _Reply(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Usage(_Reply):
    tokens: int
    computed_tokens: int


class Reason(_Reply):
    code: str
    message: str


class Details(_Reply):
    """What is known of one item. Fields that the model's kind adds are attributes too."""

    model_config = ConfigDict(extra="allow")

    tokens: int = 0
    truncated_tokens: int = 0
    warnings: list[str] = Field(default_factory=list)
    error: Reason | None = None


class ModelReply(_Reply):
    model: str
    fingerprint: str
    usage: Usage


class ScoreReply(ModelReply):
    scores: list[FiniteFloat | None]
    details: list[Details]

    def to_numpy(self, *, missing: float | None = None, dtype: Any = "float64") -> Any:
        """The scores as an array. A None is an error unless `missing` names its stand-in, such as NaN."""
        return arrays.to_numpy(self.scores, missing, dtype)

    def to_torch(self, *, missing: float | None = None, dtype: Any = None, device: Any = None) -> Any:
        """As `to_numpy`, but a tensor, by default of float32."""
        return arrays.to_torch(self.scores, missing, dtype, device)


class Ranked(Details):
    index: int
    score: FiniteFloat | None


class Vote(_Reply):
    answer: str
    share: FiniteFloat
    indices: list[int]


class RerankReply(ModelReply):
    results: list[Ranked]
    votes: list[Vote] | None = None


class CompareReply(ModelReply):
    prob_a: Annotated[float, Field(ge=0, le=1)]
    details: list[Details]


class RenderedInput(Details):
    text: str
    token_ids: list[int]


class RenderReply(ModelReply):
    inputs: list[RenderedInput]


class ModelInfo(_Reply):
    """One served model. The rest of its description is in further attributes."""

    model_config = ConfigDict(extra="allow")

    name: str
    fingerprint: str
    notes: list[str] = Field(default_factory=list)


class ServerLimits(_Reply):
    max_body_bytes: int
    max_pairs: int
    max_queued_tokens: int


class ModelsReply(_Reply):
    default: str | None
    models: list[ModelInfo]
    limits: ServerLimits | None = None
    replicas: int | None = Field(None, description="How many are up.")


class FailedItem(Reason):
    index: int


class Failure(Reason):
    retryable: bool
    items: list[FailedItem]


class ErrorReply(_Reply):
    error: Failure

"""vLLM's routes for classification, pooling, scoring and reranking."""

import time
import uuid
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import AliasChoices, Field, StrictStr

from rewardserve.models.core.pooling import Chat, Cut, Pooling, PoolingInput, Positions, QueryAndDocument
from rewardserve.serve.api.json_io import json_response, service_of
from rewardserve.serve.api.peers import forms
from rewardserve.serve.api.peers.forms import Floats, Form, PeerBody, Texts, TokenIds, refusal
from rewardserve.serve.errors import HTTPError, ServiceError

_CHAT_FIELDS = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class _Common(PeerBody):
    use_activation: bool = Field(
        True, validation_alias=AliasChoices("use_activation", "activation", "softmax")
    )
    """The other two are its names in earlier releases of vLLM."""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    user: str | None = None
    """It has no effect in vLLM either."""
    priority: Literal[0] = 0
    padding: Literal["do_not_pad"] = "do_not_pad"

    def cut(self) -> Cut | None:
        if (tokens := self.truncate_prompt_tokens) is None:
            return None
        side = self.truncation_side
        return Cut(None if tokens == -1 else tokens, side or "right", keeps_special_tokens=side is None)

    def outputs(self, result: Pooling) -> list[Floats]:
        """Activates the logits as the checkpoint's config says, which by default is to probabilities."""
        head = result.head
        saved = "" if head.problem_type else (head.activation or "").rpartition(".")[2]
        if not self.use_activation or head.problem_type == "regression" or saved == "Identity":
            return forms.exact_logits(result, "use_activation")
        if head.problem_type == "multi_label_classification" or saved == "Sigmoid":
            return [*map(forms.sigmoid, forms.exact_logits(result, "problem_type"))]
        if saved:
            raise ServiceError(
                "unsupported", f"the activation {saved} is not supported; set use_activation to false"
            )
        return [*map(forms.probabilities, forms.logits_of(result))]

    def listing(self, prefix: str, result: Pooling, data: list[dict[str, Any]]) -> dict[str, Any]:
        unused = {"completion_tokens": 0, "prompt_tokens_details": None, "completion_tokens_details": None}
        return {
            "id": f"{prefix}-{self.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": result.model,
            "data": [{"index": index, **each} for index, each in enumerate(data)],
            "usage": {**_usage(result), **unused},
        }


class ClassifyBody(_Common):
    """The body of `/classify`: an `input`, or the `messages` of one conversation."""

    input: Texts | TokenIds | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def to_inputs(self) -> list[PoolingInput]:
        adds = self.messages is None if self.add_special_tokens is None else self.add_special_tokens
        return [PoolingInput(each, adds, self.cut(), self.positions()) for each in self._contents()]

    def positions(self) -> Positions:
        return "last"

    def to_reply(self, result: Pooling) -> object:
        labels = result.head.labels
        data = [
            {"label": labels[int(each.argmax())], "probs": each.tolist(), "num_classes": len(each)}
            for each in self.outputs(result)
        ]
        return self.listing("classify", result, data)

    def _contents(self) -> list[Any]:
        if (self.input is None) == (self.messages is None):
            raise refusal("send either `input` or `messages`")
        if self.messages is None:
            if for_chat := [name for name in _CHAT_FIELDS if getattr(self, name)]:
                raise refusal(f"`{for_chat[0]}` goes with `messages`, not with `input`")
            return forms.contents_of(self.input)
        flags = {name: getattr(self, name) for name in _CHAT_FIELDS[:2]}
        return [Chat(self.messages, {**self.chat_template_kwargs, **flags})]


class PoolingBody(ClassifyBody):
    """The body of `/pooling`, which can also ask for an output at each token."""

    task: Literal["classify", "token_classify"] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def positions(self) -> Positions:
        return "usual" if self.task is None else "last" if self.task == "classify" else "each"

    def to_reply(self, result: Pooling) -> object:
        outputs = (forms.encoded(each, self.encoding_format) for each in self.outputs(result))
        return self.listing("pooling", result, [{"object": "pooling", "data": each} for each in outputs])


class _Pairs(_Common):
    max_tokens_per_query: Literal[0] = 0
    max_tokens_per_doc: Literal[0] = 0

    def paired(self, queries: Texts, documents: Texts) -> list[PoolingInput]:
        firsts, seconds = _listed(queries), _listed(documents)
        if len(firsts) not in (1, len(seconds)):
            raise refusal(f"{len(firsts)} queries cannot be paired with {len(seconds)} documents")
        pairs = zip(firsts * len(seconds) if len(firsts) == 1 else firsts, seconds, strict=True)
        return [PoolingInput(QueryAndDocument(*pair), cut=self.cut()) for pair in pairs]

    def scores(self, result: Pooling) -> list[float]:
        return forms.only_label(result, self.outputs(result))


class ScoreBody(_Pairs):
    """vLLM's body for `/score`: one query for all the documents, or one for each."""

    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))

    def to_inputs(self) -> list[PoolingInput]:
        return self.paired(self.queries, self.documents)

    def to_reply(self, result: Pooling) -> object:
        return self.listing(
            "score", result, [{"object": "score", "score": each} for each in self.scores(result)]
        )


class RerankBody(_Pairs):
    """vLLM's body for `/rerank`. A `top_n` of 0 means all."""

    query: StrictStr
    documents: Texts
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: Literal[True] = True
    """Clients of Cohere's and Jina's APIs send it, and vLLM always returns them."""

    def to_inputs(self) -> list[PoolingInput]:
        return self.paired(self.query, self.documents)

    def to_reply(self, result: Pooling) -> object:
        scores, texts = self.scores(result), _listed(self.documents)
        results = [
            {"index": at, "document": {"text": texts[at], "multi_modal": None}, "relevance_score": scores[at]}
            for at in forms.best_first(scores)[: self.top_n or None]
        ]
        return {
            "id": f"score-{self.request_id}",
            "model": result.model,
            "usage": _usage(result),
            "results": results,
        }


async def list_models(request: Request) -> Response:
    descriptions = (model.describe() for model in service_of(request).models.values())
    data = [
        {
            "id": each["name"],
            "object": "model",
            "created": int(time.time()),
            "owned_by": "rewardserve",
            "root": each.get("path"),
            "parent": None,
            "max_model_len": each.get("max_length"),
            "permission": [],
        }
        for each in descriptions
    ]
    return json_response({"object": "list", "data": data})


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _usage(result: Pooling) -> dict[str, int]:
    return {"prompt_tokens": result.usage.tokens, "total_tokens": result.usage.tokens}


def _restate(error: HTTPError) -> tuple[int, object]:
    status, fields = forms.openai_error(error)
    return status, {"error": fields}


FORMS = (
    Form(ClassifyBody, ["/classify"], ["input", "messages"], _restate),
    Form(PoolingBody, ["/pooling"], ["input", "messages"], _restate),
    Form(ScoreBody, ["/score", "/v1/score"], ["queries", "text_1", "data_1"], _restate),
    Form(RerankBody, ["/rerank", "/v1/rerank", "/v2/rerank"], ["documents"], _restate),
)

"""SGLang's routes for reward models. Both give the head's raw outputs, as an `embedding`."""

import uuid
from typing import Any, Literal

from rewardserve.models.core.pooling import Pooling, PoolingInput
from rewardserve.serve.api.peers import forms
from rewardserve.serve.api.peers.forms import Form, PeerBody, Texts, TokenIds, refusal
from rewardserve.serve.errors import HTTPError


class _Common(PeerBody):
    any_model = "default"


class ClassifyBody(_Common):
    """SGLang's body for `/classify`. The reply is a list only if the input was."""

    text: Texts | None = None
    input_ids: TokenIds | None = None
    rid: str | list[str] | None = None

    def to_inputs(self) -> list[PoolingInput]:
        if (self.text is None) == (self.input_ids is None):
            raise refusal("send either `text` or `input_ids`")
        contents = forms.contents_of(self._given)
        if isinstance(self.rid, list) and len(self.rid) != len(contents):
            raise refusal(f"`rid` has {len(self.rid)} ids for {len(contents)} inputs")
        return [PoolingInput(each) for each in contents]

    def to_reply(self, result: Pooling) -> object:
        replies = [
            {
                "embedding": logits.tolist(),
                "meta_info": {"id": self._id(at), "prompt_tokens": each.details["tokens"]},
            }
            for at, (each, logits) in enumerate(
                zip(result.outputs, forms.exact_logits(result, "this route"), strict=True)
            )
        ]
        return replies[0] if forms.is_one_input(self._given) else replies

    @property
    def _given(self) -> Any:
        return self.input_ids if self.text is None else self.text

    def _id(self, index: int) -> str:
        if isinstance(self.rid, str):
            return self.rid if forms.is_one_input(self._given) else f"{self.rid}_{index}"
        return self.rid[index] if self.rid else uuid.uuid4().hex


class EmbeddingsBody(_Common):
    """The body of `/v1/embeddings`, from whose reply verl takes the last number as the reward."""

    input: Texts | TokenIds
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None

    def to_inputs(self) -> list[PoolingInput]:
        return [PoolingInput(each) for each in forms.contents_of(self.input)]

    def to_reply(self, result: Pooling) -> object:
        data = [
            {"embedding": forms.encoded(each, self.encoding_format), "index": index, "object": "embedding"}
            for index, each in enumerate(forms.exact_logits(result, "this route"))
        ]
        usage = {
            "prompt_tokens": result.usage.tokens,
            "total_tokens": result.usage.tokens,
            "completion_tokens": 0,
        }
        return {"data": data, "model": result.model, "object": "list", "usage": usage}


def _native_error(error: HTTPError) -> tuple[int, object]:
    status, _ = forms.openai_error(error)
    return status, {"error": {"message": error.message}}


def _openai_error(error: HTTPError) -> tuple[int, object]:
    status, fields = forms.openai_error(error)
    return status, {"object": "error", **fields}


FORMS = (
    Form(ClassifyBody, ["/classify"], ["text", "input_ids"], _native_error, methods=("POST", "PUT")),
    Form(EmbeddingsBody, ["/v1/embeddings"], ["input"], _openai_error),
)

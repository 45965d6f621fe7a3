"""The routes of Text Embeddings Inference for classifiers and rerankers."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictStr

from rewardserve.models.core.pooling import Cut, Pooling, PoolingInput
from rewardserve.serve.api.peers import forms
from rewardserve.serve.api.peers.forms import Floats, Form, ListOf, PeerBody
from rewardserve.serve.errors import HTTPError

_Sequence = Annotated[ListOf[StrictStr], Field(min_length=1, max_length=2)]


class _Common(PeerBody):
    raw_scores: bool = False
    truncate: bool = True
    """TEI's `--auto-truncate` is on by default."""
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"

    def input_of(self, *texts: str) -> PoolingInput:
        cut = Cut(None, "left" if self.truncation_direction.lower() == "left" else "right")
        return PoolingInput(
            texts[0] if len(texts) == 1 else (texts[0], texts[1]), cut=cut if self.truncate else None
        )

    def outputs(self, result: Pooling) -> list[Floats]:
        if self.raw_scores:
            return forms.exact_logits(result, "raw_scores")
        return [*map(forms.probabilities, forms.logits_of(result))]


class PredictBody(_Common):
    """The body of `/predict`. A flat list of two texts is one pair, and a batch is a list of lists."""

    inputs: StrictStr | _Sequence | ListOf[_Sequence]

    def to_inputs(self) -> list[PoolingInput]:
        given: Any = [self.inputs] if isinstance(self.inputs, str) else self.inputs
        return [self.input_of(*texts) for texts in (given if self._is_batch else [given])]

    def to_reply(self, result: Pooling) -> object:
        predictions = [
            [{"score": float(scores[at]), "label": result.head.labels[at]} for at in forms.best_first(scores)]
            for scores in self.outputs(result)
        ]
        return predictions if self._is_batch else predictions[0]

    @property
    def _is_batch(self) -> bool:
        return isinstance(self.inputs, list) and all(isinstance(each, list) for each in self.inputs)


class RerankBody(_Common):
    """TEI's body for `/rerank`."""

    query: StrictStr
    texts: ListOf[StrictStr]
    return_text: bool = False

    def to_inputs(self) -> list[PoolingInput]:
        return [self.input_of(self.query, text) for text in self.texts]

    def to_reply(self, result: Pooling) -> object:
        scores = forms.only_label(result, self.outputs(result))
        return [
            {"index": at, **({"text": self.texts[at]} if self.return_text else {}), "score": scores[at]}
            for at in forms.best_first(scores)
        ]


def _restate(error: HTTPError) -> tuple[int, object]:
    kind = "Overloaded" if error.status == 503 else "Validation" if error.status < 500 else "Backend"
    return error.status, {"error": error.message, "error_type": kind}


FORMS = (
    Form(PredictBody, ["/predict"], ["inputs"], _restate),
    Form(RerankBody, ["/rerank"], ["texts"], _restate),
)

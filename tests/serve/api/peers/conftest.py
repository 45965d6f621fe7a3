from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewardserve.models import load
from tests.support.models.checkpoints import save_classifier
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.serve.server import app_client


def reference(folder):
    """Plain transformers, read at the very last token as the peers do."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    if model.config.model_type == "llama":
        model.config.pad_token_id = None

    @torch.no_grad()
    def logits(*texts, ids=None, **arguments):
        inputs = (
            {"input_ids": torch.tensor([ids])} if ids else tokenizer(*texts, return_tensors="pt", **arguments)
        )
        return model(**inputs).logits[0]

    return SimpleNamespace(tokenizer=tokenizer, model=model, logits=logits)


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """The settings of `decoder` would all change its scores, and must have no effect on a peer's route."""
    save = tmp_path_factory.mktemp
    folders = {
        "decoder": save_classifier(save("decoder"), tokenizer=chat_tokenizer("llama3")),
        "encoder": save_classifier(save("encoder"), "bert"),
        "labels": save_classifier(save("labels"), "bert", labels=3),
    }
    settings = {
        "decoder": {
            "add_special_tokens": False,
            "activation": "sigmoid",
            "transforms": [{"clip": {"max": 0.1}}],
        },
        "encoder": {},
        "labels": {"label": 1},
    }
    models = [load(folder, name=name, max_length=64, **settings[name]) for name, folder in folders.items()]
    models.append(load(name="checker", kind="rule", rule="exact"))
    yield SimpleNamespace(
        http=app_client(*models, default="decoder"),
        **{name: reference(folder) for name, folder in folders.items()},
    )
    for model in models:
        model.close()


@pytest.fixture
def post(served):
    def post(path, status=200, **body):
        reply = served.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    return post

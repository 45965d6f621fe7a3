import base64
from unittest.mock import ANY

import numpy as np
import pytest


def test_classify_gives_raw_outputs_and_a_list_only_for_a_list(served, post):
    ids = served.decoder.tokenizer("the sky").input_ids
    expected = {
        "embedding": pytest.approx(served.decoder.logits(ids=ids).tolist(), abs=1e-4),
        "meta_info": {"id": ANY, "prompt_tokens": len(ids)},
    }
    assert (
        post("/classify", text="the sky") == post("/classify", input_ids=ids) | {"meta_info": ANY} == expected
    )
    assert post("/classify", text=["the sky"] * 2, model="decoder") == [expected] * 2
    assert served.http.put("/classify", json={"input_ids": [ids], "rid": ["mine"]}).json() == [expected]
    assert post("/classify", text="a", rid="mine")["meta_info"]["id"] == "mine"


def test_verl_reads_a_reward_from_the_last_number_of_an_embedding(served, post):
    expected = pytest.approx(served.decoder.logits("the sky").tolist(), abs=1e-4)
    reply = post("/v1/embeddings", model="default", input="the sky")
    assert reply == {
        "data": [{"embedding": expected, "index": 0, "object": "embedding"}],
        "model": "decoder",
        "object": "list",
        "usage": ANY,
    }
    (packed,) = post("/v1/embeddings", input=["the sky"], encoding_format="base64")["data"]
    assert np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist() == expected


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/classify", {"text": "a", "lora_path": "x"}, "lora_path"),
        ("/classify", {"text": "a", "input_ids": [1]}, "either"),
        ("/classify", {"text": ["a"], "rid": ["1", "2"]}, "rid"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(post, path, body, cause):
    assert cause in post(path, 400, **body)["error"]["message"]


def test_an_error_of_the_embeddings_route_is_flat(post):
    error = post("/v1/embeddings", 400, input="a", dimensions=1)
    assert "dimensions" in error.pop("message")
    assert error == {"object": "error", "type": "BadRequestError", "param": None, "code": 400}

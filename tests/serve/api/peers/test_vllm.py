import base64
import json
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from tokenizers import processors

from rewardserve.models import load
from tests.serve.api.peers.conftest import reference
from tests.support.models.adapters import save_adapter
from tests.support.models.checkpoints import save_classifier
from tests.support.models.process_models import qwen_scores_of_ids, save_qwen_prm
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.serve.server import app_client, metric

CHAT = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "the sky is blue"}]
TEXTS = ["the sky is blue", "no", "yes it is a word"]


def close(values):
    return pytest.approx(np.asarray(values), abs=1e-4)


def test_classify_has_vllms_shape_activation_and_special_tokens(served, post):
    tokens = sum(len(served.decoder.tokenizer(text).input_ids) for text in TEXTS)
    assert post("/classify", input=TEXTS, request_id="7", user="me", chat_template=None) == {
        "id": "classify-7",
        "object": "list",
        "created": ANY,
        "model": "decoder",
        "data": [
            {
                "index": at,
                "label": "LABEL_0",
                "probs": close(served.decoder.logits(text).sigmoid()),
                "num_classes": 1,
            }
            for at, text in enumerate(TEXTS)
        ],
        "usage": {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "completion_tokens": 0,
            "prompt_tokens_details": None,
            "completion_tokens_details": None,
        },
    }


@pytest.mark.parametrize("switch", ["use_activation", "activation", "softmax"])
def test_verls_request_gets_the_logit_of_the_very_last_token(served, post, switch):
    tokenizer = served.decoder.tokenizer
    text = f"{tokenizer.bos_token}no{tokenizer.pad_token}"
    reply = post("/classify", model="decoder", input=text, **{switch: False})
    assert tokenizer(text).input_ids[:2] == [tokenizer.bos_token_id] * 2
    assert reply["data"][-1]["probs"] == close(served.decoder.logits(text))


@pytest.mark.parametrize("flags", [{}, {"add_generation_prompt": True}, {"continue_final_message": True}])
@pytest.mark.parametrize("adds", [None, True])
def test_messages_are_templated_and_get_no_special_tokens_unless_asked(served, post, flags, adds):
    text = served.decoder.tokenizer.apply_chat_template(CHAT, tokenize=False, **flags)
    (item,) = post("/classify", messages=CHAT, use_activation=False, add_special_tokens=adds, **flags)["data"]
    assert item["probs"] == close(served.decoder.logits(text, add_special_tokens=bool(adds)))


def test_ids_are_taken_as_they_are(served, post):
    for given, expected in (([5, 6], [[5, 6]]), ([[5, 6], [7]], [[5, 6], [7]])):
        data = post("/classify", input=given, use_activation=False)["data"]
        assert [each["probs"] for each in data] == [close(served.decoder.logits(ids=ids)) for ids in expected]


def test_several_labels_get_a_softmax_and_the_likeliest_is_named(served, post):
    expected = served.labels.logits("no").softmax(0)
    (item,) = post("/classify", model="labels", input="no")["data"]
    assert item == {
        "index": 0,
        "label": f"LABEL_{expected.argmax()}",
        "probs": close(expected),
        "num_classes": 3,
    }


@pytest.mark.parametrize(
    ("config", "activate"),
    [
        ({"problem_type": "regression"}, torch.clone),
        ({"problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, torch.sigmoid),
    ],
)
def test_the_checkpoints_config_chooses_the_activation(served, tmp_path, config, activate):
    saved = save_classifier(tmp_path, "bert", labels=3) / "config.json"
    saved.write_text(json.dumps({**json.loads(saved.read_text()), **config}))
    with load(tmp_path, label=0) as model:
        (item,) = app_client(model).post("/classify", json={"input": "no"}).json()["data"]
    assert item["probs"] == close(activate(served.labels.logits("no")))


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_truncation_keeps_the_special_tokens_unless_a_side_is_named(served, post, side):
    tokenizer, text = served.encoder.tokenizer, TEXTS[2]
    whole = tokenizer(text).input_ids
    ids = {
        None: tokenizer(text, truncation=True, max_length=4).input_ids,
        "left": whole[-4:],
        "right": whole[:4],
    }
    reply = post("/classify", model="encoder", input=text, truncate_prompt_tokens=4, truncation_side=side)
    assert reply["data"][0]["probs"] == close(served.encoder.logits(ids=ids[side]).sigmoid())
    assert post("/classify", input="no " * 99, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 64


def test_pooling_gives_one_output_or_one_for_each_token(served, post):
    ids, model = [5, 6, 7], served.decoder.model
    with torch.no_grad():
        expected = model.score(model.model(torch.tensor([ids])).last_hidden_state[0]).sigmoid()
    assert post("/pooling", input=ids)["data"] == [
        {"index": 0, "object": "pooling", "data": close(expected[-1])}
    ]
    assert np.array(post("/pooling", input=ids, task="token_classify")["data"][0]["data"]) == close(expected)
    packed = post("/pooling", input=ids, encoding_format="base64")["data"][0]["data"]
    assert np.frombuffer(base64.b64decode(packed), "<f4") == close(expected[-1])


def test_a_process_model_is_pooled_at_its_step_markers(tmp_path):
    with load(save_qwen_prm(tmp_path)) as model:
        http = app_client(model)
        ids = model.render([{"prompt": "why", "steps": ["a", "it is"]}]).inputs[0].token_ids
        (item,) = http.post("/pooling", json={"input": ids}).json()["data"]
        assert np.array(item["data"]) == close(
            [[1 - each, each] for each in qwen_scores_of_ids(tmp_path, ids)]
        )
        assert "use_activation" in http.post("/pooling", json={"input": ids, "use_activation": False}).text
        assert "has no <extra_0>" in http.post("/pooling", json={"input": "no"}).text
        assert "not end in <extra_0>" in http.post("/classify", json={"input": "no"}).text


@pytest.mark.parametrize("model", ["decoder", "encoder"])
@pytest.mark.parametrize(
    "names", [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]
)
def test_score_reads_text_pairs_with_no_chat_template(served, post, model, names):
    logits = getattr(served, model).logits
    for queries, firsts in (("why", ["why"] * 3), (TEXTS[::-1], TEXTS[::-1])):
        reply = post("/score", model=model, **dict(zip(names, (queries, TEXTS), strict=True)))
        assert reply["data"] == [
            {"index": at, "object": "score", "score": pytest.approx(logits(*pair).sigmoid().item(), abs=1e-4)}
            for at, pair in enumerate(zip(firsts, TEXTS, strict=True))
        ]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(served, post, path):
    scores = [served.encoder.logits("why", text).sigmoid().item() for text in TEXTS]
    reply = post(path, model="encoder", query="why", documents=TEXTS, top_n=2, return_documents=True)
    assert reply.keys() == {"id", "model", "usage", "results"}
    assert reply["results"] == [
        {
            "index": at,
            "document": {"text": TEXTS[at], "multi_modal": None},
            "relevance_score": close(scores[at]),
        }
        for at in np.argsort(scores)[::-1][:2]
    ]


def pair_logit(model, query, document):
    body = {"queries": query, "documents": document, "use_activation": False}
    return [app_client(model).post("/score", json=body).json()["data"][0]["score"]]


def test_an_empty_document_leaves_the_query_alone(served, post):
    (item,) = post("/score", model="encoder", queries="why", documents="", use_activation=False)["data"]
    assert [item["score"]] == close(served.encoder.logits("why", ""))


def test_a_roberta_pair_has_two_separators(tmp_path):
    tokenizer = chat_tokenizer(chat_template=None, cls_token="<|im_start|>", sep_token="<|im_end|>")
    sep, cls = tokenizer.sep_token_id, tokenizer.cls_token_id
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(
        (tokenizer.sep_token, sep), (tokenizer.cls_token, cls)
    )
    why, no = tokenizer.convert_tokens_to_ids(["why", "no"])
    with load(save_classifier(tmp_path, "roberta", tokenizer=tokenizer, type_vocab_size=1)) as model:
        expected = reference(tmp_path).logits(ids=[cls, why, sep, sep, no, sep])
        assert pair_logit(model, "why", "no") == close(expected)


@pytest.mark.parametrize("name", ["use_sep_token", "use_pad_token"])
def test_the_config_can_join_a_pair_with_nothing(served, tmp_path, name):
    with load(save_classifier(tmp_path, "bert", **{name: False})) as model:
        assert pair_logit(model, "why ", "no") == close(served.encoder.logits("why no"))


def test_a_chosen_template_writes_the_query_and_the_document(tmp_path):
    template = tmp_path / "rerank.jinja"
    template.write_text("{% for one in messages %}{{ one.role }}={{ one.content }};{% endfor %}")
    with load(folder := save_classifier(tmp_path / "model"), chat_template=str(template)) as model:
        assert pair_logit(model, "why", "no") == close(reference(folder).logits("query=why;document=no;"))


def test_an_adapter_scores_as_in_peft(tmp_path):
    peft = save_adapter(tmp_path / "adapter", save_classifier(tmp_path / "base"))
    with load(tmp_path / "adapter") as model:
        reply = app_client(model).post("/classify", json={"input": [5, 6, 7]}).json()
    assert reply["data"][0]["probs"] == close(peft(torch.tensor([[5, 6, 7]])).logits[0].sigmoid())


def test_the_models_are_listed(served):
    listed = served.http.get("/v1/models").json()
    assert [(each["id"], each["max_model_len"]) for each in listed["data"]] == [
        ("decoder", 64),
        ("encoder", 64),
        ("labels", 64),
        ("checker", None),
    ]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/classify", {"input": "a", "cache_salt": "s"}, "cache_salt"),
        ("/classify", {"input": "a", "priority": 1}, "priority"),
        ("/classify", {"input": "a", "padding": "max_length"}, "padding"),
        ("/classify", {"input": "a", "add_generation_prompt": True}, "add_generation_prompt"),
        ("/classify", {"input": "a", "use_activation": True, "softmax": False}, "softmax"),
        ("/classify", {"messages": CHAT, "chat_template": "x"}, "chat_template"),
        ("/classify", {"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        (
            "/classify",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}]},
            "one text",
        ),
        ("/classify", {"messages": CHAT, "model": "encoder"}, "no chat template"),
        ("/classify", {"messages": CHAT, "input": "a"}, "either"),
        ("/classify", {}, "either"),
        ("/classify", {"input": []}, "empty"),
        ("/classify", {"input": "", "add_special_tokens": False}, "no tokens"),
        ("/classify", {"input": [True]}, "input"),
        ("/classify", {"input": [0.5] * 2000}, "input: "),
        ("/classify", {"input": "no " * 10**6}, "over the limit of 64"),
        ("/classify", {"input": [-1]}, "token_ids"),
        ("/classify", {"input": [[1], [512]]}, "vocabulary of 512"),
        ("/classify", {"input": "no " * 99}, "over the limit of 64"),
        ("/classify", {"input": "a", "model": "checker"}, "no head"),
        ("/classify?truncation=response_end", {"input": "a"}, "truncation"),
        ("/pooling", {"input": "a", "task": "embed"}, "task"),
        ("/pooling", {"input": "a", "dimensions": 8}, "dimensions"),
        ("/pooling", {"input": "a", "task": "token_classify", "model": "encoder"}, "only as a whole"),
        ("/score", {"queries": ["a", "a"], "documents": TEXTS}, "2 queries"),
        ("/score", {"queries": "a", "documents": "a", "instruction": "b"}, "instruction"),
        ("/score", {"queries": "a", "documents": "a", "model": "labels"}, "one label"),
        ("/rerank", {"query": "a", "documents": TEXTS, "max_tokens_per_doc": 2}, "max_tokens_per_doc"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_in_vllms_form(post, path, body, cause):
    error = post(path, 400, **body)["error"]
    assert cause in error.pop("message")
    assert error == {"type": "BadRequestError", "param": None, "code": 400}


def test_a_body_with_our_own_fields_stays_ours(post):
    assert (
        post("/rerank", 422, prompt="a", responses=["a"], documents=["a"])["error"]["code"]
        == "invalid_request"
    )


def test_the_key_limits_and_metrics_are_the_servers(tmp_path):
    with load(save_classifier(tmp_path), name="m") as model:
        http = app_client(model, api_key="k" * 16, max_pairs=3)
        assert http.post("/classify", json={"input": "a"}).status_code == 401
        assert http.get("/v1/models").status_code == 401
        http.headers["authorization"] = f"Bearer {'k' * 16}"
        assert http.post("/classify", json={"input": ["a"] * 4}).status_code == 413
        assert http.post("/classify?expect_fingerprint=old", json={"input": "a"}).status_code == 409
        assert http.post("/classify", json={"input": TEXTS}).headers["x-fingerprint"] == model.fingerprint
        assert metric(http.get("/metrics").text, "items_total", model="m") == 3


def test_a_call_larger_than_the_queue_keeps_its_order_and_names_its_bad_input(served, tmp_path):
    texts = [f"{'word ' * (at % 7)}no" for at in range(60)]
    with load(save_classifier(tmp_path, "bert"), max_length=64) as model:
        http = app_client(model, max_queued_tokens=256)
        data = http.post("/classify", json={"input": texts, "use_activation": False}).json()["data"]
        assert [each["probs"] for each in data] == [close(served.encoder.logits(text)) for text in texts]
        assert "item 60" in http.post("/classify", json={"input": [*texts, "no " * 70]}).text

import pytest


def predictions(scores):
    ordered = sorted(enumerate(scores.tolist()), key=lambda each: -each[1])
    return [{"score": pytest.approx(score, abs=1e-4), "label": f"LABEL_{at}"} for at, score in ordered]


def test_a_flat_list_is_one_pair_and_a_batch_is_nested(served, post):
    logits, path = served.labels.logits, "/predict?model=labels"
    assert post(path, inputs="no") == post(path, inputs=["no"]) == predictions(logits("no").softmax(0))
    assert post(path, inputs=["why", "no"], raw_scores=True) == predictions(logits("why", "no"))
    assert post(path, inputs=[["why"], ["why", "no"]]) == [
        predictions(logits("why").softmax(0)),
        predictions(logits("why", "no").softmax(0)),
    ]


def test_rerank_is_a_bare_list_of_probabilities(served, post):
    texts = ["no", "the sky is blue", "yes"]
    scores = [served.encoder.logits("why", text).sigmoid().item() for text in texts]
    order = sorted(range(3), key=lambda at: -scores[at])
    expected = [{"index": at, "score": pytest.approx(scores[at], abs=1e-4)} for at in order]
    assert post("/rerank?model=encoder", query="why", texts=texts) == expected
    with_text = post("/rerank?model=encoder", query="why", texts=texts, return_text=True)
    assert [each["text"] for each in with_text] == [texts[at] for at in order]


@pytest.mark.parametrize("side", ["left", "Right"])
@pytest.mark.parametrize(
    "lengths", [(3, 90), (90, 3), (40, 50), (50, 40), (45, 45), (30, 32), (31, 31), (90, 80)]
)
def test_a_pair_is_truncated_as_the_tokenizers_library_does(served, post, monkeypatch, side, lengths):
    words = ("the sky is blue why yes no " * 20).split()
    pair = [" ".join(words[:length]) for length in lengths]
    monkeypatch.setattr(served.encoder.tokenizer, "truncation_side", side.lower())
    expected = served.encoder.logits(*pair, truncation=True, max_length=64)
    reply = post(
        "/predict?model=encoder", inputs=pair, truncate=True, truncation_direction=side, raw_scores=True
    )
    assert reply == predictions(expected)


@pytest.mark.parametrize(("side", "kept"), [("right", "why " + "no " * 61), ("left", "no " * 61 + "yes")])
def test_even_a_vast_text_is_truncated_unasked(served, post, side, kept):
    text = f"why {'no ' * 10**6}yes"
    reply = post("/predict?model=encoder", inputs=text, truncation_direction=side, raw_scores=True)
    assert reply == predictions(served.encoder.logits(kept))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"inputs": "no " * 99, "truncate": False}, "limit of 64"),
        ({"inputs": ["a"] * 3}, "inputs"),
        ({"inputs": "a", "x": 1}, "'x'"),
    ],
)
def test_errors_have_teis_form(post, body, cause):
    error = post("/predict", 422, **body)
    assert cause in error["error"]
    assert error["error_type"] == "Validation"

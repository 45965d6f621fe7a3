import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rewardserve.models import RequestError, ScoringError
from rewardserve.serve.service import token_estimate
from tests.support.models.catalogs import built
from tests.support.models.checkpoints import reference_scores, save_classifier, save_language_model
from tests.support.models.encoding import chat, stock_ids, stock_text
from tests.support.models.tokenizers import chat_tokenizer, pair_tokenizer
from tests.support.serve.server import app_client

TOKENIZER = chat_tokenizer()
PAIR = ("Why is the sky blue?", "It is.")
IDS, PAD = stock_ids(TOKENIZER, chat(*PAIR)), TOKENIZER.pad_token_id


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def models(root):
    one, two = str(save_classifier(root / "one")), str(save_classifier(root / "two", seed=1, labels=2))
    with built(
        {"name": "scalar", "path": one, "max_length": 64},
        {"name": "value", "path": one, "kind": "value"},
        {"name": "penalised", "path": one, "transforms": [{"length_penalty": {"per_character": 1}}]},
        {"name": "heads", "path": two, "kind": "head-ensemble"},
        {"name": "conditional", "path": two, "kind": "conditional", "weights": {"LABEL_0": 1}},
        {"name": "encoder", "path": str(save_classifier(root / "bert", "bert"))},
        {"name": "logprob", "path": str(save_language_model(root / "language")), "kind": "logprob"},
        {"name": "rule", "kind": "rule", "rule": "regex", "pattern": "yes", "workers": 1},
        {"name": "alike", "kind": "ensemble", "members": ["scalar", "heads"]},
        {"name": "unlike", "kind": "hybrid", "components": ["alike", "encoder"]},
        {"name": "with rule", "kind": "hybrid", "components": ["scalar", "rule"]},
    ) as found:
        yield found


def details_of(model, ids, **options):
    return model.score([{"token_ids": ids}], **options).details[0]


@pytest.mark.parametrize("name", ["scalar", "heads", "conditional", "alike"])
def test_ids_score_as_the_pair_that_they_spell(models, name):
    result = models[name].score([{"token_ids": IDS}, PAIR])
    assert result.scores[0] == pytest.approx(result.scores[1], abs=1e-5)
    assert result.details[0]["warnings"] == []


def test_an_encoder_finds_its_second_segment(models, root):
    result = models["encoder"].score([{"token_ids": pair_tokenizer()(*PAIR)["input_ids"]}])
    assert result.scores == pytest.approx(reference_scores(root / "bert", [PAIR]), abs=1e-5)
    assert result.details[0]["warnings"] == []
    with pytest.raises(RequestError, match="does not take the option per_token"):
        models["encoder"].score([PAIR], per_token=True)


@pytest.mark.parametrize(("name", "read"), [("scalar", -3), ("value", -1)])
def test_per_token_gives_one_number_for_each_id_as_it_was_sampled(models, root, name, read):
    letters = TOKENIZER.convert_tokens_to_ids(list("sky"))  # The tokenizer would make one token of them.
    ids = [*IDS[:5], *letters, PAD, *IDS[5:], PAD, PAD]
    plain = AutoModelForSequenceClassification.from_pretrained(root / "one").eval()
    with torch.no_grad():
        expected = plain.score(plain.model(torch.tensor([ids])).last_hidden_state)[0, :, 0].tolist()
    reply = app_client(models[name]).post("/score", json={"token_ids": ids, "per_token": True}).json()
    assert reply["details"][0]["token_values"] == pytest.approx(expected, abs=1e-4)
    assert reply["scores"] == pytest.approx([expected[read]], abs=1e-4)


def test_a_scalar_model_gives_values_for_a_response_in_text_too(models):
    (details,) = models["scalar"].score([PAIR], per_token=True).details
    written = "It is.<|im_end|>\n"
    assert [written[slice(*span)] for span in details["token_offsets"]] == [
        "I",
        "t",
        " is",
        ".",
        "<|im_end|>",
        "\n",
    ]
    by_id = details_of(models["scalar"], IDS, per_token=True)["token_values"]
    assert details["token_values"] == pytest.approx(by_id[-6:], abs=1e-4)


def test_padding_that_is_read_and_an_unusual_ending_earn_warnings(models):
    assert details_of(models["scalar"], [*IDS, PAD, PAD])["warnings"] == []
    for name, ids in (("scalar", [IDS[0], PAD, *IDS[1:]]), ("value", [*IDS, PAD])):
        assert "has the pad token '<|endoftext|>'" in details_of(models[name], ids)["warnings"][0]
    assert "ends with '<|im_end|>', but" in details_of(models["scalar"], IDS[:-1])["warnings"][0]
    assert details_of(models["value"], IDS[:-1])["warnings"] == []
    assert "does not apply" in details_of(models["value"], IDS, reasoning="strip")["warnings"][0]


@pytest.mark.parametrize(
    ("name", "pair", "code", "cause"),
    [
        ("scalar", {"token_ids": [5, len(TOKENIZER)]}, "unknown_token", f"[1] is {len(TOKENIZER)}"),
        ("scalar", {"token_ids": [5] * 65}, "too_long", "65 tokens, over the limit of 64"),
        ("scalar", {"token_ids": [PAD, *IDS]}, "invalid_pair", "begins with the pad token"),
        ("penalised", {}, "invalid_pair", "a length penalty needs"),
        ("conditional", {"context": "a child"}, "invalid_pair", "context cannot go with"),
        ("logprob", {}, "invalid_pair", "the logprob model logprob cannot take token_ids"),
        ("with rule", {}, "invalid_pair", "the rule model rule cannot take token_ids"),
        ("unlike", {}, "invalid_pair", "heads and encoder differ in vocabulary"),
    ],
)
def test_ids_that_cannot_be_scored_are_refused_under_any_truncation(models, name, pair, code, cause):
    with pytest.raises(ScoringError) as caught:
        models[name].score([{"token_ids": IDS, **pair}], truncation="response_end")
    assert caught.value.items[0].code == code
    assert cause in caught.value.items[0].message


def test_the_highest_id_and_the_longest_input_are_taken(models):
    assert details_of(models["scalar"], [5] * 63 + [len(TOKENIZER) - 1])["tokens"] == 64


def test_rendering_shows_what_the_ids_spell(models):
    (shown,) = models["scalar"].render([{"token_ids": IDS}]).inputs
    assert (shown.text, shown.token_ids) == (stock_text(TOKENIZER, chat(*PAIR)), IDS)


def test_the_server_counts_a_token_for_each_id_and_groups_ids_by_their_start():
    a, b, other = ({"token_ids": [first] * 100 + [last]} for first, last in ((1, 2), (1, 3), (4, 2)))
    assert token_estimate.estimate(a) == token_estimate.ITEM_TOKENS + 101
    assert token_estimate.prompt_key([a, b]) == token_estimate.prompt_key([a])
    assert token_estimate.prompt_key([a, other]) is None
    assert token_estimate.estimate({"token_ids": 7}) == token_estimate.ITEM_TOKENS

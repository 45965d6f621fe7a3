import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rewardserve.models import RequestError, ScoringError, load
from rewardserve.models.kinds.base import turn_scorer
from tests.support.models.catalogs import built
from tests.support.models.checkpoints import edit_weights, save_classifier, save_language_model
from tests.support.models.encoding import call, chat, stock_ids, turn
from tests.support.models.tokenizers import CHATML, chat_tokenizer
from tests.support.serve.server import app_client

TOKENIZERS = {
    "chatml": chat_tokenizer,
    "qwen3": lambda: chat_tokenizer("qwen3"),
    "closing": lambda: chat_tokenizer(chat_template=CHATML + "{{ '<|im_end|>' }}"),
}


def trajectory(steps=6):
    messages = [turn("system", "Be brief."), turn("user", "Why is the sky blue?")]
    for step in range(steps):
        asking = turn("assistant", f"<think>try {step}</think>ok", tool_calls=[call("f")])
        messages += [asking, turn("tool", f"{step} is the word " * 30)]
    return [*messages, turn("assistant", "yes")]


def prefixes(messages):
    return [messages[:end] for end, one in enumerate(messages, 1) if one["role"] == "assistant"]


def turn_scores(model, pair, **options):
    return model.score([pair], per_turn=True, **options).details[0]["turn_scores"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, thinking = tmp_path_factory.mktemp("models"), chat_tokenizer("qwen3")
    one = str(save_classifier(root / "one", tokenizer=thinking))
    two = str(save_classifier(root / "two", seed=1, labels=2))
    language = str(save_language_model(root / "language"))
    shaping = [{"length_penalty": {"per_character": 0.01}}, "sigmoid"]
    with built(
        {"name": "scalar", "path": one, "transforms": shaping},
        {"name": "short", "path": one, "max_length": 400, "defaults": {"truncation": "middle"}},
        {"name": "value", "path": two, "kind": "value", "label": 0},
        {"name": "objectives", "path": two, "kind": "multi-objective", "weights": {"LABEL_1": 2}},
        {
            "name": "verifier",
            "path": language,
            "kind": "verifier",
            "yes_tokens": ["yes"],
            "no_tokens": ["no"],
        },
        {"name": "pairwise", "path": language, "kind": "pairwise"},
        {"name": "group", "path": language, "kind": "judge", "verdict": "group"},
        {"name": "with group", "kind": "ensemble", "members": ["scalar", "group"]},
        {"name": "rule", "kind": "rule", "rule": "regex", "pattern": "yes", "workers": 1},
        {"name": "ensemble", "kind": "ensemble", "members": ["scalar", "short"], "combine": "min"},
        {"name": "hybrid", "kind": "hybrid", "components": ["ensemble", "rule"], "unfinished_penalty": 3},
        {"name": "kl", "kind": "kl", "reward": "scalar", "beta": 0.1},
        {"name": "with kl", "kind": "hybrid", "components": ["scalar", "kl"]},
    ) as found:
        yield found


@pytest.mark.parametrize(
    ("style", "family", "settings", "passes"),
    [
        ("chatml", "llama", {"prefix_cache_mb": 0, "max_batch_tokens": 256}, 1),
        ("chatml", "bloom", {}, 1),
        ("qwen3", "llama", {"max_batch_tokens": 256}, 1.4),
        ("closing", "llama", {"max_batch_tokens": 256}, 1.05),
    ],
)
def test_each_turn_scores_as_in_transformers_for_about_one_pass(tmp_path, style, family, settings, passes):
    tokenizer, messages = TOKENIZERS[style](), trajectory()
    folder = save_classifier(tmp_path, family, tokenizer=tokenizer)
    plain = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    inputs = [stock_ids(tokenizer, each) for each in prefixes(messages)]
    with torch.no_grad():
        expected = [plain(torch.tensor([ids])).logits.item() for ids in inputs]
    with load(folder, **settings) as model:
        result = model.score([{"messages": messages}], per_turn=True)
    assert result.details[0]["turn_scores"] == pytest.approx(expected, abs=1e-4)
    assert result.scores == pytest.approx(expected[-1:], abs=1e-4)
    assert result.usage.computed_tokens <= passes * len(inputs[-1])


@pytest.mark.parametrize("name", ["scalar", "short", "objectives", "verifier", "ensemble", "hybrid"])
def test_each_turn_scores_as_its_prefix_alone(models, name):
    model, messages = models[name], trajectory(3)
    for form in (lambda some: {"messages": some}, lambda some: (some[:2], some[2:])):
        alone = [model.score([form(each)]).scores[0] for each in prefixes(messages)]
        assert len(set(alone)) == 4
        assert turn_scores(model, form(messages)) == pytest.approx(alone, abs=1e-4)


def test_a_final_tool_result_counts_for_the_score_but_is_no_turn(models):
    model, messages = models["scalar"], trajectory(2)[:-1]
    result = model.score([{"messages": messages}, ("why", "yes")], per_turn=True)
    alone = model.score([{"messages": each} for each in (*prefixes(messages), messages)]).scores
    assert [*result.details[0]["turn_scores"], result.scores[0]] == pytest.approx(alone, abs=1e-4)
    assert result.details[1]["turn_scores"] == result.scores[1:]


def test_only_the_last_turn_of_a_rollout_is_unfinished(models):
    pair = {"messages": chat("why", "no", "why", "ok")}
    first, last = turn_scores(models["hybrid"], pair)
    assert turn_scores(models["hybrid"], {**pair, "finished": False}) == pytest.approx(
        [first, last - 3], abs=1e-4
    )


def test_it_goes_with_ranking_per_token_and_http(models):
    model, prompt = models["value"], chat("why", "no", "why")
    expected = model.score([("why", "no"), (prompt, "ok")]).scores
    (ranked,) = model.rerank(prompt, ["ok"], per_turn=True, per_token=True).results
    assert ranked.details["turn_scores"] == pytest.approx(expected, abs=1e-4)
    assert ranked.details["token_values"] == pytest.approx(expected[1:], abs=1e-4)
    reply = app_client(model).post("/score?per_turn=true", json={"prompt": prompt, "response": "ok"})
    assert reply.json()["details"][0]["turn_scores"] == pytest.approx(expected, abs=1e-4)


def test_an_earlier_turn_that_is_too_long_is_named(models):
    pair = {"messages": chat("why", f"<think>{'x' * 500}</think>no", "why", "ok")}
    with pytest.raises(ScoringError, match=r"turn_scores\[0\]: the input has \d+ tokens"):
        turn_scores(models["short"], pair)
    (details,) = models["short"].score([pair], per_turn=True, truncation="response_end").details
    assert details["warnings"][-1].startswith("turn_scores[0]: truncation=response_end cut")


def test_a_fault_late_in_one_pair_spares_a_pair_that_is_its_beginning(tmp_path):
    (tilde,) = chat_tokenizer().encode("~")
    folder = save_classifier(tmp_path)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][tilde].fill_(float("nan")))
    with load(folder) as model:
        pairs = [("why", "no"), {"messages": chat("why", "no", "why", "~")}]
        expected = [model.score(pairs[:1]).scores[0], None]
        assert model.score(pairs, per_turn=True, on_error=None).scores == pytest.approx(expected, abs=1e-4)


def test_what_cannot_give_turn_scores_says_so(models):
    for name in ("kl", "with kl"):
        with pytest.raises(RequestError, match="the kl model kl does not take the option per_turn"):
            turn_scores(models[name], ("why", "ok"))
    with pytest.raises(RequestError, match="the pairwise model pairwise does not take the option per_turn"):
        models["pairwise"].rerank("why", ["yes", "no"], per_turn=True)
    for name in ("group", "with group"):
        with pytest.raises(RequestError, match=f"model {name} does not take the option per_turn"):
            turn_scores(models[name], ("why", "ok"))
    with pytest.raises(RequestError, match="compare does not take the option per_turn"):
        models["scalar"].compare("why", "yes", "no", per_turn=True)


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        ({"text": "why"}, "per_turn needs messages"),
        ({"token_ids": [5]}, "per_turn needs messages"),
        ({"messages": chat("", "Hello", "why", "ok")[1:]}, "no prompt before it"),
        ({"messages": chat(*["ok"] * 1026)}, "at most 512 assistant turns, not 513"),
        ({"messages": chat("x" * 2**18, *["ok"] * 599)}, f"at most {turn_scorer.MOST_CHARACTERS}"),
    ],
)
def test_a_pair_without_turns_or_with_too_many_is_refused(models, pair, cause):
    with pytest.raises(ScoringError, match=cause):
        turn_scores(models["scalar"], pair)


def test_the_new_options_are_in_the_fingerprint_unless_at_their_defaults(tmp_path):
    folder, found = save_classifier(tmp_path), []
    for defaults in ({}, {"per_turn": False, "on_dropped": "warn"}, {"on_dropped": "error"}):
        with load(folder, defaults=defaults) as model:
            found.append(model.fingerprint)
    assert found[0] == found[1] != found[2]

import asyncio

import pytest
import torch
from torch import nn

from rewardserve.models import LoadError, RequestError, ScoringError, load
from tests.support.models.checkpoints import edit_weights, reference_logits, save_classifier
from tests.support.models.heads import (
    PAIRS,
    WIDTH,
    chat_ids,
    edit_config,
    named,
    save_with_head,
    seeded,
    states,
)
from tests.support.models.novelty import calibrated, novelties, pairs, plain_novelties
from tests.support.models.novelty import rows as preference_rows
from tests.support.models.tokenizers import chat_tokenizer

OBJECTIVES, QUANTILES, TEMPERATURE, SCALE = 19, 3, 0.5, 1.7
TOKENIZER = chat_tokenizer("llama3")
CHATS = [*PAIRS, ("what is 2 + 2", "5", "no it is not", "4")]


class Gated:
    """ArmoRM or, with several quantiles, QRM, and its recipe in plain torch."""

    def __init__(self, folder, quantiles):
        if quantiles == 1:
            layers = [nn.Linear(WIDTH, 16), nn.Linear(16, 16), nn.Linear(16, OBJECTIVES)]
        else:
            layers = [nn.Linear(WIDTH, 16, bias=False), nn.ReLU(), nn.BatchNorm1d(16)]
            layers += [
                nn.Linear(16, 16, bias=False),
                nn.ReLU(),
                nn.BatchNorm1d(16),
                nn.Linear(16, OBJECTIVES),
            ]
        stored = seeded(nn.Sequential(*layers))
        self.gate = (
            stored
            if quantiles > 1
            else nn.Sequential(*layers[:1], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
        )
        self.regression = seeded(nn.Linear(WIDTH, OBJECTIVES * quantiles, bias=False), 2)
        self.matrix = torch.randn(OBJECTIVES, OBJECTIVES, generator=torch.Generator().manual_seed(3))
        head = {
            **named("regression_layer", self.regression),
            **named("gating.layers", stored),
            "gating.logit_scale": torch.tensor([SCALE]),
            "reward_transform_matrix": self.matrix,
        }
        config = {"architectures": ["LlamaForRewardModelWithGating"], "gating_temperature": TEMPERATURE}
        config |= {"num_quantiles": quantiles} if quantiles > 1 else {}
        self.backbone = save_with_head(folder, head, tokenizer=TOKENIZER, **config)

    def outputs(self, ids):
        """Each objective's quantiles, and the reward's."""
        rows = states(self.backbone, ids)
        end_of_prompt = [at for at, token in enumerate(ids) if token == TOKENIZER.eos_token_id][-2]
        gate = (self.gate(rows[None, end_of_prompt])[0] / TEMPERATURE).softmax(0) * SCALE
        values = self.regression(rows[-1]).view(OBJECTIVES, -1)
        return values, (gate * (values.T @ self.matrix)).sum(1)


def as_pairs(chats):
    roles = ("user", "assistant")
    return [
        {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(one)]}
        for one in chats
    ]


def test_novelty_is_read_where_the_objectives_are_and_leaves_the_gate_alone(tmp_path):
    reference = Gated(folder := tmp_path / "model", 1)
    given, new = preference_rows(range(24)), pairs(preference_rows(range(50, 53)))
    with load(**calibrated({"path": str(folder)}, tmp_path / "file", given)) as model:
        found = model.score(new)
    expected, step = plain_novelties(folder, given, new)
    assert novelties(found) == pytest.approx(expected, abs=step)
    inputs = chat_ids(folder, [(each["prompt"], each["response"]) for each in new])
    assert found.scores == pytest.approx([reference.outputs(ids)[1].item() for ids in inputs], abs=1e-4)


@pytest.mark.parametrize(("layout", "quantiles"), [("armorm", 1), ("qrm", QUANTILES)])
def test_the_gate_weighs_the_objectives_unless_the_caller_does(tmp_path, layout, quantiles):
    reference = Gated(tmp_path, quantiles)
    expected = [reference.outputs(ids) for ids in chat_ids(tmp_path, CHATS)]
    with load(tmp_path) as model:
        assert (model.describe()["layout"], model.describe()["kind"]) == (layout, "multi-objective")
        first, cached = model.score(as_pairs(CHATS)), model.score(as_pairs(CHATS))
        chosen = model.score(as_pairs(CHATS), weights={"helpsteer-correctness": 2, "code-readability": -1})
        with pytest.raises(ScoringError, match="the gate is read at"):
            model.score([{"text": "no turns"}])
    assert first.usage.tokens == sum(each["tokens"] for each in first.details) > first.usage.computed_tokens
    for result in (first, cached):
        assert result.scores == pytest.approx([total.mean().item() for _, total in expected], abs=1e-4)
    for details, score, (values, total) in zip(first.details, first.scores, expected, strict=True):
        objectives, weights = details["objectives"], details["weights"]
        assert list(objectives.values()) == pytest.approx(values.mean(1).tolist(), abs=1e-4)
        assert sum(objectives[name] * weights[name] for name in objectives) == pytest.approx(score)
        assert details.get("quantiles") == (
            pytest.approx(total.tolist(), abs=1e-4) if quantiles > 1 else None
        )
    weighed = [(2 * values[1] - values[18]).mean().item() for values, _ in expected]
    assert chosen.scores == pytest.approx(weighed, abs=1e-4)


@pytest.mark.parametrize(
    ("edit", "config", "message"),
    [
        (lambda t: t.pop("reward_transform_matrix"), {}, "lacks reward_transform_matrix"),
        (lambda t: t.pop("gating.layers.5.running_var"), {}, r"lacks gating\.layers\.5\.running_var"),
        (
            lambda t: t.update({"gating.layers.1.weight": torch.ones(1)}),
            {},
            r"not understood: gating\.layers\.1",
        ),
        (lambda t: None, {"num_quantiles": 5}, r"regression_layer\.weight of shape"),
        (lambda t: None, {"num_quantiles": None}, "does not give num_quantiles"),
    ],
)
def test_a_gated_head_that_does_not_add_up_is_refused(tmp_path, edit, config, message):
    Gated(tmp_path, QUANTILES)
    with pytest.raises(LoadError, match=message):
        load(edit_config(edit_weights(tmp_path, edit), **config))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    names = {0: "helpful", 1: "safe", 2: "wordy"}
    return save_classifier(tmp_path_factory.mktemp("labels"), labels=3, id2label=names)


def test_a_classifiers_labels_are_weighed_by_the_settings_or_the_request(classifier):
    logits = reference_logits(classifier, PAIRS)
    with load(classifier, kind="multi-objective", weights={"helpful": 1, "wordy": -0.5}) as model:
        assert model.score(PAIRS).scores == pytest.approx(
            (logits[:, 0] - logits[:, 2] / 2).tolist(), abs=1e-4
        )
        assert model.score(PAIRS, weights={"safe": 1}).scores == pytest.approx(
            logits[:, 1].tolist(), abs=1e-4
        )
        for weights, message in (({"safer": 1}, "did you mean 'safe'"), ({}, "one or more of helpful")):
            with pytest.raises(RequestError, match=message):
                model.score(PAIRS, weights=weights)


def test_with_no_weights_anywhere_none_are_made_up(tmp_path):
    logits = reference_logits(save_classifier(tmp_path, "bert", labels=2), PAIRS)
    with load(tmp_path, kind="multi-objective", objectives=["kind", "true"]) as model:
        asyncio.run(model.aprobe())
        assert model.score(PAIRS, weights={"true": 1}).scores == pytest.approx(
            logits[:, 1].tolist(), abs=1e-4
        )
        with pytest.raises(RequestError, match="no weights of its own to combine kind, true"):
            model.score(PAIRS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"helpfull": 1}}, "did you mean 'helpful'"),
        ({"weights": [1, 2, 3]}, "weights must be a mapping of names to a finite number"),
        ({"weights": {"safe": float("nan")}}, "a finite number"),
        ({"objectives": ["a", "b"]}, "3 different names"),
        ({"objectives": ["a", "b", "a"]}, "3 different names"),
    ],
)
def test_bad_settings_are_refused(classifier, settings, message):
    with pytest.raises(LoadError, match=message):
        load(classifier, kind="multi-objective", **settings)

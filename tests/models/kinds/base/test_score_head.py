import asyncio
import shutil

import numpy as np
import pytest

from rewardserve.models import LoadError, load
from rewardserve.models.core.pooling import PoolingInput
from rewardserve.models.hosting import ModelHost
from rewardserve.models.kinds import all_kinds, parse_settings
from rewardserve.models.kinds.base.score_head import ScoreHeadKind
from rewardserve.models.loading import adopt, build, build_kind, prepare
from rewardserve.models.offline.calibrate import calibrate
from rewardserve.models.offline.check.reference import load_plain
from rewardserve.models.offline.novelty import ReferenceSplit
from rewardserve.models.remote import remote_kinds
from rewardserve.models.runtime.resources import Resources
from tests.support.models.adapters import save_adapter
from tests.support.models.catalogs import built, passes_of
from tests.support.models.checkpoints import save_classifier
from tests.support.models.every_kind import MODELS, save_checkpoints
from tests.support.models.novelty import calibrated, examples, novelties, pairs, plain_novelties, rows
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.serve.engines import through_pickle

REFERENCE, NEW = rows(range(24)), pairs(rows(range(50, 56)))
ODD = {"prompt": "is 7 ok", "response": "7 " * 40}
PENALTY = [{"novelty_penalty": {"weight": 3, "after": 0.25}}]
TEMPLATE = chat_tokenizer().chat_template
KINDS = ["conditional", "critique", "head-ensemble", "multi-objective", "scalar", "value", "vision-language"]


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    root = tmp_path_factory.mktemp("novelty")
    return calibrated({"path": str(save_classifier(root / "model"))}, root / "file", REFERENCE)


@pytest.fixture(scope="module")
def model(entry):
    with load(**entry) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def bare(entry):
    with load(entry["path"]) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_checkpoints(tmp_path_factory.mktemp("kinds"))


def assert_ranks_the_held_out_evenly(result, given):
    """There are four, and rounding may move the outer two by half a step."""
    low, *middle, high = sorted(novelties(result)[at] for at in ReferenceSplit.of(examples(given)).held_out)
    assert middle == pytest.approx([0.375, 0.625], abs=0.01)
    assert (low, high) == pytest.approx((0.125, 0.875), abs=0.13)


def test_novelty_is_the_share_of_held_out_pairs_that_are_less_unusual(entry, model):
    expected, step = plain_novelties(entry["path"], REFERENCE, [*NEW, ODD])
    assert novelties(model.score([*NEW, ODD])) == pytest.approx(expected, abs=step)
    assert (len(set(expected)) > 4, expected[-1]) == (True, 1)


def test_it_changes_no_score_and_no_fingerprint_and_needs_no_second_pass(entry, model, bare):
    with load(**entry, prefix_cache_mb=0) as uncached, passes_of(uncached) as passes:
        result = uncached.score([ODD])
    assert [each.computed_tokens for each in passes] == [result.details[0]["tokens"]]
    assert model.score(NEW).scores == pytest.approx(bare.score(NEW).scores, abs=1e-5)
    assert (model.fingerprint, "novelty" in bare.score(NEW).details[0]) == (bare.fingerprint, False)


def test_every_way_of_asking_gives_the_same_novelty(model, bare):
    later = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "the sky"}]
    first = [
        {"role": "user", "content": NEW[0]["prompt"]},
        {"role": "assistant", "content": NEW[0]["response"]},
    ]
    given = [*NEW, {"messages": first + later}]
    expected = pytest.approx(novelties(model.score(given)), abs=1e-3)
    assert [novelties(model.score([pair]))[0] for pair in given] == expected
    assert (
        novelties(model.score([{"token_ids": each.token_ids} for each in model.render(given).inputs]))
        == expected
    )
    for option, key in (("per_token", "token_values"), ("per_turn", "turn_scores")):
        found, plain = (each.score(given, **{option: True}) for each in (model, bare))
        assert novelties(found) == expected
        assert found.details[-1][key] == pytest.approx(plain.details[-1][key], abs=1e-4)
    prompt, responses = NEW[0]["prompt"], [each["response"] for each in NEW[:2]]
    ranked = sorted(model.rerank(prompt, responses).results, key=lambda each: each.index)
    both = pytest.approx(expected.expected[:2], abs=1e-3)
    assert [each.details["novelty"] for each in ranked] == both
    assert novelties(model.compare(prompt, *responses)) == both


def test_the_drop_in_routes_get_the_head_alone(model, bare):
    found, plain = (asyncio.run(each.apool([PoolingInput("it is")])).outputs[0] for each in (model, bare))
    assert (found.details, found.logits.shape) == (plain.details, plain.logits.shape)
    assert np.allclose(found.logits, plain.logits, atol=1e-5)


def test_these_are_all_the_kinds_that_give_novelty():
    assert sorted(name for name, kind in all_kinds().items() if issubclass(kind, ScoreHeadKind)) == KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_ranks_its_own_held_out_pairs_evenly_and_keeps_its_details(folders, tmp_path, kind):
    keys = {**MODELS[kind], "kind": kind, "path": str(folders[MODELS[kind]["path"]])}
    given = rows(range(8))
    with built({**calibrated(keys, tmp_path / "file", given), "name": "a"}, {**keys, "name": "b"}) as models:
        found, plain = (models[name].score(pairs(given)) for name in "ab")
    assert_ranks_the_held_out_evenly(found, given)
    assert found.scores == pytest.approx(plain.scores, abs=1e-4)
    assert found.details[0].keys() == {*plain.details[0], "novelty"}


def test_a_model_that_leaves_the_weights_to_each_call_gets_a_file_and_no_transforms(folders, tmp_path):
    keys = {"path": folders["two_outputs"], "kind": "multi-objective", "objectives": ["a", "b"]}
    given, file = rows(range(8)), tmp_path / "file"
    weighed, found = (
        calibrate([parse_settings(keys)], examples(given), options, novelty=file)
        for options in ({"weights": {"b": 1}}, {})
    )
    assert (found.settings, [*weighed.settings]) == ({"novelty": str(file)}, ["novelty", "transforms"])
    with load(**keys, novelty=file) as model:
        assert_ranks_the_held_out_evenly(model.score(pairs(given), weights={"b": 2}), given)


def test_deterministic_novelty_has_the_same_bits_in_any_batch(entry):
    with load(**entry, deterministic=True) as model:
        assert [novelties(model.score([pair]))[0] for pair in NEW] == novelties(model.score(NEW))


@pytest.mark.parametrize("tokenize_here", [True, False])
def test_a_front_end_gets_the_same_novelty_and_penalty(entry, tokenize_here):
    kind = build_kind(parse_settings({**entry, "transforms": PENALTY}), Resources())
    host = ModelHost([kind])
    (far,) = remote_kinds(host.inventory, through_pickle(host), Resources(), tokenize_here=tokenize_here)
    with adopt(kind) as local, adopt(far) as remote:
        found, expected = remote.score(NEW), local.score(NEW)
    assert found.fingerprint == expected.fingerprint
    assert found.scores + novelties(found) == pytest.approx(expected.scores + novelties(expected), abs=1e-3)


def test_the_penalty_follows_the_novelty_and_puts_the_file_in_the_fingerprint(entry, model, tmp_path):
    plain = model.score([*NEW, ODD])
    expected = np.array(plain.scores) - 3 * np.maximum(0, np.array(novelties(plain)) - 0.25) / 0.75
    other = calibrated({"path": entry["path"]}, tmp_path / "other", rows(range(9)))
    copy = {**entry, "novelty": shutil.copy(entry["novelty"], tmp_path / "copy")}
    entries = [
        {**each, "name": name, "transforms": PENALTY}
        for name, each in zip("abc", (entry, copy, other), strict=True)
    ]
    hybrid = {"name": "of a", "kind": "hybrid", "components": ["a"]}
    with built(*entries, hybrid) as models, load_plain(entries[0]) as reference:
        for each in (models["a"], models["of a"], reference):
            assert each.score([*NEW, ODD]).scores == pytest.approx(expected, abs=1e-2)
        assert models["of a"].score([ODD]).details[0]["member_details"]["a"]["novelty"] == 1
        assert models["a"].fingerprint == models["b"].fingerprint != models["c"].fingerprint


def test_what_leaves_the_states_alone_may_differ(entry, model, tmp_path):
    (tmp_path / "same.jinja").write_text("{# a comment #}" + TEMPLATE)
    changes = {
        "path": shutil.copytree(entry["path"], tmp_path / "moved"),
        "chat_template": tmp_path / "same.jinja",
        "max_length": 40,
        "activation": "sigmoid",
        "transforms": [{"clip": {"max": 0.1}}],
        "deterministic": True,
    }
    expected = novelties(model.score(NEW))
    with load(**entry | changes) as same, load(**entry, dtype="bfloat16") as rounded:
        assert novelties(same.score(NEW)) == pytest.approx(expected, abs=1e-3)
        assert novelties(rounded.score(NEW)) == pytest.approx(expected, abs=0.2)


def test_another_quantization_is_noted(entry, model):
    with load(**entry, quantization="int8-weights") as quantized:
        assert "made with quantization none" in quantized.describe()["notes"][-1]
    assert not any("quantization" in note for note in model.describe()["notes"])


def test_a_file_from_few_prompts_is_noted(entry, model, tmp_path):
    with load(**calibrated({"path": entry["path"]}, tmp_path / "file", rows(range(60)))) as larger:
        assert not any("holds out" in note for note in larger.describe()["notes"])
    assert "holds out only 12 pair(s)" in model.describe()["notes"][-1]


def test_a_file_from_another_model_is_refused(entry, tmp_path):
    save_adapter(tmp_path / "adapter", entry["path"])
    (tmp_path / "other.jinja").write_text(TEMPLATE + "{% if messages | length > 2 %}!{% endif %}")
    for changes, reason in [
        ({"path": save_classifier(tmp_path / "other", seed=1)}, "weights"),
        ({"path": tmp_path / "adapter"}, "adapter"),
        ({"chat_template": tmp_path / "other.jinja"}, "chat template"),
        ({"chat_template": "none"}, "chat template"),
        ({"system_prompt": "be brief"}, "system prompt"),
        ({"kind": "value"}, "kind"),
    ]:
        with pytest.raises(LoadError, match=f"made for another model .*{reason}"):
            prepare(parse_settings(entry | changes))


def test_settings_that_cannot_give_novelty_are_refused(entry, folders, tmp_path):
    hybrid = {"name": "h", "kind": "hybrid", "components": ["a"]}
    for keys, message in [
        ({"path": entry["path"], "transforms": PENALTY}, "needs the setting novelty"),
        ({**hybrid, "transforms": PENALTY}, "give both to the member"),
        ({**hybrid, "novelty": entry["novelty"]}, "give each member its own"),
        ({**entry, "transforms": [{"novelty_penalty": {"weight": 1, "after": 1}}]}, "under 1"),
        ({**entry, "novelty": tmp_path / "absent"}, "there is no novelty file"),
        ({**entry, "path": folders["steps"]}, "a process model does not"),
        ({**entry, "path": save_classifier(tmp_path / "encoder", "bert")}, "is an encoder"),
    ]:
        with pytest.raises(LoadError, match=message):
            prepare(parse_settings(keys))


def test_a_file_that_changes_after_the_start_is_not_loaded_by_a_later_replica(entry, tmp_path):
    settings = prepare(parse_settings({**entry, "novelty": shutil.copy(entry["novelty"], tmp_path / "file")}))
    calibrated({"path": entry["path"]}, tmp_path / "file", rows(range(9)))
    for step in (build, prepare):
        with pytest.raises(LoadError, match="has changed since"):
            step(settings)

"""`check --expect`, on scores that plain transformers or TRL computed from texts written by hand."""

import csv
import json

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rewardserve.models.checkpoints.families import base
from rewardserve.models.offline.check import expected
from rewardserve.serve.cli import main
from tests.support.models.checkpoints import save_classifier
from tests.support.models.tokenizers import CHATML, chat_tokenizer
from tests.support.models.trl_training import ROWS, train_with_trl

BOS, EOS = "<|begin_of_text|>", "<|eot_id|>"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
PAIRS = [(row["prompt"], row[side]) for row in ROWS for side in ("chosen", "rejected")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer adds a BOS, and its template does not."""
    tokenizer = chat_tokenizer("llama3", chat_template=CHATML)
    return str(save_classifier(tmp_path_factory.mktemp("model"), tokenizer=tokenizer))


@pytest.fixture
def check(model, tmp_path, capsys):
    def run(rows, *flags, status, model=model):
        (file := tmp_path / "expected.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert main(["check", str(model), "--expect", str(file), "--dtype", "float32", *flags]) == status
        printed = capsys.readouterr()
        return printed.err if status == 1 else printed.out

    return run


def scored(folder, form, dtype=torch.float32):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    plain = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
    inputs = [tokenizer(form.format(*pair), add_special_tokens=False, return_tensors="pt") for pair in PAIRS]
    return [
        {"prompt": prompt, "response": response, "score": plain(**each).logits.item()}
        for (prompt, response), each in zip(PAIRS, inputs, strict=True)
    ]


def suggested(output):
    return [yaml.safe_load(line) for line in output.splitlines() if line.startswith("  {")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_right_format_passes(check, model, dtype):
    assert check(scored(model, BOS + CHAT, dtype), status=0).endswith("PASSED\n")


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        (CHAT, {"add_special_tokens": False}),
        (BOS + "{}{}" + EOS, {"chat_template": "none"}),
        ("{}{}", {"chat_template": "none", "add_special_tokens": False, "pad_token": EOS}),
        (BOS + "<|im_start|>system\n<|im_end|>\n" + CHAT, {"system_prompt": ""}),
    ],
)
def test_the_settings_that_match_are_found_on_one_copy_of_the_weights(
    check, model, monkeypatch, form, changes
):
    loads, load = [], base.load_saved
    monkeypatch.setattr(base, "load_saved", lambda *a, **k: loads.append(1) or load(*a, **k))
    assert suggested(check(scored(model, form), status=3)) == [changes]
    assert len(loads) == 1


def test_a_second_bos_is_found_and_so_is_a_recipe_that_a_name_wrongly_chose(check, tmp_path):
    tokenizer = chat_tokenizer("llama3", chat_template="{{ bos_token }}" + CHATML)
    own, namesake = (save_classifier(tmp_path / n, tokenizer=tokenizer) for n in ("own", "AceMath-7B-RM"))
    assert suggested(check(scored(own, BOS + BOS + CHAT), status=3, model=own)) == [
        {"layout": "grm-classifier"}
    ]
    assert {"layout": "classifier"} in suggested(check(scored(own, BOS + CHAT), status=3, model=namesake))


def test_the_allowance_for_16_bits_hides_no_wrong_format(check, model, monkeypatch):
    monkeypatch.setattr(expected, "_BFLOAT16_ERROR", 10)
    assert suggested(check(scored(model, CHAT, torch.bfloat16), status=3)) == [{"add_special_tokens": False}]


def test_settings_that_were_wrongly_given_are_taken_back(check, model):
    flags = ["--system-prompt", "Be fair.", "--no-add-special-tokens", "--json"]
    report = json.loads(check(scored(model, BOS + CHAT), *flags, status=3))
    assert [each["changes"] for each in report["matches"]] == [
        {"add_special_tokens": True, "system_prompt": None}
    ]
    assert report["passed"] is False


def test_a_format_that_no_setting_gives_passes_with_its_template(check, model, tmp_path):
    rows = scored(model, BOS + "Q: {} A: {}")
    assert "none of" in check(rows, status=3)
    (file := tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }} A: {{ messages[1].content }}")
    check(rows, "--chat-template", str(file), status=0)


def test_one_wrong_score_after_the_screened_ones_is_no_match(check, model):
    rows = scored(model, CHAT)
    rows[-1]["score"] += 0.3
    report = json.loads(check(rows, "--json", status=3))
    assert (report["matches"], report["closest"]["changes"]) == ([], {"add_special_tokens": False})
    assert report["closest"]["max_error"] == pytest.approx(0.3, abs=1e-3)
    check(rows, "--no-add-special-tokens", "--max-error", "0.31", status=0)


def test_lists_of_scores_and_a_csv_file(check, model, tmp_path):
    rows = scored(model, BOS + CHAT)
    listed = {
        "responses": [row["response"] for row in rows[:2]],
        "scores": [row["score"] for row in rows[:2]],
    }
    check([{"prompt": rows[0]["prompt"], **listed}], status=0)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Response", "Score"], *(row.values() for row in rows)])
    assert main(["check", model, "--expect", str(tmp_path / "rows.csv"), "--dtype", "float32"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("conversational", [False, True])
def test_a_model_that_trl_trained(check, tmp_path, conversational):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in ROWS]
    tokenizer = chat_tokenizer("llama3", chat_template=CHATML)
    rows = train_with_trl(tmp_path / "trained", chats if conversational else ROWS, tokenizer)
    changes = {"add_special_tokens": False} if conversational else {"chat_template": "none"}
    assert suggested(check(rows, model=tmp_path / "trained", status=3)) == [changes]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"response": "a"}, "row 1 has no score"),
        ({"response": "a", "score": "high"}, "must hold finite numbers"),
        ({"response": "a", "score": float("nan")}, "score"),
        ({"response": "a", "score": True}, "must hold finite numbers"),
        ({"responses": ["a", "b"], "scores": [1]}, "1 values for 2 responses"),
        ({"chosen": "a", "rejected": "b", "chosen_score": 1}, "has no rejected_score"),
        ({"response": "word " * 3000, "score": 1}, "row 1, response: the input has"),
    ],
)
def test_a_bad_row_is_named(check, row, message):
    assert message in check([{"prompt": "Hi", **row}], status=1)


def test_flags_of_the_other_check_are_refused(check):
    assert "--url does not go with --expect" in check([], "--url", "http://127.0.0.1:1", status=1)

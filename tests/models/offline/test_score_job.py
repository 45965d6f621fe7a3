import json
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from rewardserve.models.offline.data import DataError
from rewardserve.models.offline.data.columns import mistyped
from rewardserve.models.offline.evaluate.shapes import all_shapes
from rewardserve.models.offline.score import resume
from rewardserve.models.offline.target import Scored
from tests.support.serve.score_command import LengthModel, run_score

MARK = {"score_model_fingerprint": "f1"}
MANY = [{"id": number, "prompt": "Q", "response": "x" * number} for number in range(10)]
CANDIDATES = [
    {"id": 1, "prompt": "A", "response": "aa"},
    {"id": 2, "prompt": "B", "response": "b"},
    {"id": 3, "prompt": "C", "responses": ["c", "cccc", "ccc"]},
    {"id": 4, "prompt": "A", "response": "aaaaa"},
    {"id": 5, "prompt": "D", "responses": ["dd", "ee"]},
    {"id": 6, "prompt": "A", "response": "a"},
]
FORMAT_1 = (
    b'761f689e {"version": 1, "input": "02dc93e712a5b08b9b063fee44829d3a8b0e42087b0318b2a17dd901faa1e'
    b'd39", "options": {"score_column": "score", "details": false, "best": null, "threshold": null, "'
    b'pairs": false, "min_margin": 0.0}, "fingerprint": "f1"}\nb642ce60 [3696089131, null, [[1.0, {"to'
    b'kens": 1}]]]\n'
)


class Job:
    def __init__(self, folder):
        self.file, self.output, self.resume = (
            folder / name for name in ("in", "out.jsonl", "out.jsonl.resume")
        )

    def write(self, rows):
        self.file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self

    def run(self, *flags, model=None):
        run_score(model or LengthModel(), self.file, "-o", self.output, *flags)
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def interrupt(self, *flags):
        """After two batches, of four pairs each."""

        def stop(model):
            if len(model.seen) >= 8:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.run(*flags, model=LengthModel(before_batch=stop))
        assert not self.output.exists()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path).write(MANY)


def scored(rows):
    return [{**row, "score": len(row["response"]), **MARK} for row in rows]


def test_each_shape_keeps_its_columns_and_gains_scores(job):
    rows = [
        {"Question": "Q", "Output": "abc", "extra": {"a": [None]}},
        {"prompt": "Q", "responses": ["a", ""]},
        {"prompt": "Q", "chosen": "ab", "rejected": "c"},
        {"prompt": "Q", "chosen": ["ab", "c"], "rejected": ["def"]},
    ]
    added = [
        {"score": 3},
        {"scores": [1, 0]},
        {"chosen_score": 2, "rejected_score": 1},
        {"chosen_scores": [2, 1], "rejected_scores": [3]},
    ]
    assert job.write(rows).run() == [{**row, **more, **MARK} for row, more in zip(rows, added, strict=True)]
    assert {file.name for file in job.file.parent.iterdir()} == {"in", "out.jsonl"}


@pytest.mark.parametrize(
    ("flags", "kept", "left_out"),
    [
        (["--best", 1], ["aaaaa", "b", "cccc", "dd"], 5),
        (["--best", 2, "--threshold", 3], ["aaaaa", "cccc", "ccc"], 6),
        (["--threshold", 3], ["cccc", "ccc", "aaaaa"], 6),
    ],
)
def test_selection_finds_candidates_anywhere_and_accounts_for_the_rest(job, capsys, flags, kept, left_out):
    rows = job.write(CANDIDATES).run(*flags, "--json")
    assert [row["response"] for row in rows] == kept
    assert {"id": 3, "prompt": "C", "response": "cccc", "response_index": 1, "score": 4, **MARK} in rows
    summary = json.loads(capsys.readouterr().out)
    assert (summary["responses"], summary["rows_written"]) == (9, len(kept))
    assert sum(summary["left_out"].values()) == left_out
    assert (summary["mean"], summary["min"], summary["max"]) == (pytest.approx(21 / 9), 1, 5)


def test_pairs_for_dpo(job, capsys):
    first = {
        "id": 4,
        "prompt": "A",
        "chosen": "aaaaa",
        "chosen_score": 5,
        "rejected": "a",
        "rejected_score": 1,
    }
    rows = job.write(CANDIDATES).run("--pairs")
    assert (rows[0], rows[1]["chosen"], rows[1]["rejected"], len(rows)) == ({**first, **MARK}, "cccc", "c", 2)
    shown = capsys.readouterr().out
    assert "prompts whose responses tie: 1" in shown
    assert "prompts without two scored responses: 1" in shown
    assert job.run("--pairs", "--min-margin", 4, "--overwrite") == rows[:1]
    assert job.run("--pairs", "--threshold", 5, "--overwrite") == rows[:1]


def test_one_chat_makes_every_pair_a_chat(job):
    rows = job.write([CANDIDATES[2], {"system": "S", "prompt": "Q", "responses": ["a", "bb"]}]).run("--pairs")
    assert [[turn["content"] for turn in row["prompt"]] for row in rows] == [["C"], ["S", "Q"]]
    assert rows[0]["chosen"] == [{"role": "assistant", "content": "cccc"}]


def test_a_group_column_parts_rollouts_of_one_prompt(job):
    rows = job.write([{**row, "group": row["id"] // 5} for row in MANY]).run("--best", 1)
    assert [row["id"] for row in rows] == [4, 9]


@pytest.mark.parametrize("condition", ["context", "principle"])
def test_responses_judged_under_other_conditions_are_not_compared(job, condition):
    rows = job.write([{**row, condition: "ab"[row["id"] % 2]} for row in MANY]).run("--best", 1)
    assert [row["id"] for row in rows] == [8, 9]


@pytest.mark.parametrize("separator", ["\r", " "])
def test_rows_that_share_a_line_number_are_not_compared(job, separator):
    rows = [{"prompt": "A", "responses": ["aaa", "aa"]}, {"prompt": "B", "responses": ["b", "bb"]}]
    job.file.write_text(separator.join(map(json.dumps, rows)))
    assert [(row["chosen"], row["rejected"]) for row in job.run("--pairs")] == [("aaa", "aa"), ("bb", "b")]


def test_an_answer_in_the_messages_does_not_become_part_of_the_prompt(job):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "the right answer"}]
    with pytest.raises(DataError, match="row 1: its messages end with an answer"):
        job.write([{"messages": messages, "response": "abc"}]).run()
    assert job.run("--columns", "prompt=messages")[0]["score"] == 3


@pytest.mark.parametrize("flags", [[], ["--best", 1], ["--pairs"]])
def test_parquet_columns_keep_their_types_and_values(job, flags):
    own = pyarrow.table(
        {
            "time": pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns")),
            "hash": pyarrow.array([2**63 + 5], pyarrow.uint64()),
            "counts": pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int32())),
            "vector": pyarrow.array([[0.1]], pyarrow.list_(pyarrow.float32())),
            "label": pyarrow.array(["a"]).dictionary_encode(),
            "empty": pyarrow.array([None], pyarrow.string()),
        }
    )
    rows = own.append_column("prompt", [["Q"]]).append_column("responses", [[["a", "bb"]]])
    pyarrow.parquet.write_table(rows.append_column("system", [["S"]]), job.file)
    run_score(LengthModel(), job.file, "-o", output := job.file.with_name("out.parquet"), *flags)
    assert pyarrow.parquet.read_table(output, columns=own.column_names).equals(own)


def test_scores_outlast_an_output_that_cannot_take_the_rows(job):
    rows = [*MANY, {**MANY[0], "id": "last"}]
    with pytest.raises(DataError, match=r"one type for each column.*kept in .*out\.parquet\.resume"):
        run_score(LengthModel(), job.write(rows).file, "-o", job.file.with_name("out.parquet"))
    job.file.with_name("out.parquet.resume").rename(job.resume)
    assert (job.run(model=(model := LengthModel())), model.seen) == (scored(rows), [])


def test_a_model_that_only_ranks(job):
    ranker = LengthModel(can=("rerank",))
    with pytest.raises(DataError, match="row 1 has one response, and length only ranks"):
        job.run(model=ranker)
    assert job.write(CANDIDATES[2:3]).run(model=ranker)[0]["scores"] == [1, 4, 3]
    with pytest.raises(DataError, match="--threshold means nothing"):
        job.run("--threshold", 0, "--overwrite", model=ranker)


def test_a_failed_pair_stops_the_job_which_then_goes_on_with_truncation(job):
    rows = [*MANY, {"prompt": "Q", "response": "~"}]
    with pytest.raises(DataError, match="row 11, response: it is too long"):
        job.write(rows).run()
    assert job.run("--truncation", "response_end", model=(model := LengthModel())) == scored(rows)
    assert model.seen == ["~"]


def test_a_failed_pair_can_be_null_and_never_wins(job):
    job.write([{"prompt": "Q", "responses": ["~~~", "a"]}])
    (row,) = job.run("--on-error", "null")
    assert (row["scores"], row["score_error"]) == ([None, 1], ["it is too long", None])
    assert [row["response"] for row in job.run("--on-error", "null", "--best", 2, "--overwrite")] == ["a"]


def test_nothing_of_the_users_is_overwritten(job):
    model = LengthModel()
    with pytest.raises(DataError, match=r"row 11 has a column 'score'.*--score-column"):
        job.write([*MANY, {**MANY[0], "score": 9}]).run(model=model)
    assert (model.seen, job.resume.exists()) == ([], False)
    assert job.run("--score-column", "reward")[-1].items() >= {"score": 9, "reward": 0}.items()
    with pytest.raises(DataError, match="exists; --overwrite"):
        job.run()
    job.file = job.output
    with pytest.raises(DataError, match="both the input and the output"):
        job.run("--overwrite")


def test_an_input_named_like_a_working_file_survives(job):
    job.file = job.file.rename(job.output.with_name("out.jsonl.partial"))
    assert (job.run(), job.file.exists()) == (scored(MANY), True)
    job.file = job.resume
    with pytest.raises(DataError, match="both the input and the resume file"):
        job.write(MANY[:1]).run("--overwrite")


def test_a_resume_file_torn_at_any_byte_loses_and_doubles_no_row(job, monkeypatch):
    monkeypatch.setattr(resume.os, "fsync", lambda descriptor: None)
    job.interrupt()
    whole = job.resume.read_bytes()
    header = whole.index(b"\n")
    for size in [0, 1, *range(header - 1, header + 120), len(whole) - 1, len(whole)]:
        job.resume.write_bytes(whole[:size])
        assert job.run("--overwrite", model=(model := LengthModel())) == scored(MANY)
        assert len(model.seen) == 10 - max(0, whole[:size].count(b"\n") - 1)


def test_a_damaged_line_is_scored_again(job):
    job.interrupt()
    job.resume.write_bytes(job.resume.read_bytes().replace(b"[5.0,", b"[6.0,") + bytes(99))
    assert job.run(model=(model := LengthModel())) == scored(MANY)
    assert len(model.seen) == 5


@pytest.mark.parametrize(
    ("rows", "flags", "fingerprint", "message"),
    [
        (MANY, [], "f2", "fingerprint f1, not f2"),
        ([*MANY[:-1], MANY[0]], [], "f1", "other input"),
        (MANY, ["--rows", 9], "f1", "other input"),
        (MANY, ["--threshold", 0], "f1", "another --threshold"),
        (MANY, ["--details"], "f1", "another --details"),
        (MANY, ["--on-dropped", "error"], "f1", "another --on-dropped"),
    ],
)
def test_another_job_is_not_resumed(job, rows, flags, fingerprint, message):
    job.interrupt()
    before = job.resume.read_bytes()
    with pytest.raises(DataError, match=message):
        job.write(rows).run(*flags, model=LengthModel(fingerprint))
    assert job.resume.read_bytes() == before
    assert len(job.run(*flags, "--restart", model=(model := LengthModel(fingerprint)))) == len(model.seen)


def test_rows_that_were_cut_pin_the_truncation(job):
    job.write([{"prompt": "Q", "response": "~"}, *MANY]).interrupt("--truncation", "response_end")
    with pytest.raises(DataError, match=r"another --truncation \(\"response_end"):
        job.run("--truncation", "prompt_start")


def test_format_1_is_read_and_a_later_one_refused(job, monkeypatch):
    job.write(MANY[1:3]).resume.write_bytes(FORMAT_1)
    assert job.run(model=(model := LengthModel())) == scored(MANY[1:3])
    assert model.seen == ["xx"]
    job.resume.write_bytes(FORMAT_1)
    monkeypatch.setattr(resume, "VERSION", 0)
    with pytest.raises(DataError, match="has format 1, and this release reads format 0"):
        job.run("--overwrite")


def test_input_that_changes_during_the_job_is_noticed(job):
    with pytest.raises(DataError, match="the input changed"):
        job.run(model=LengthModel(before_batch=lambda model: len(model.seen) == 8 and job.write(MANY[::-1])))
    assert not job.output.exists()


def test_two_jobs_cannot_share_an_output(job):
    with pytest.raises(DataError, match="another job is using"):
        job.run(model=LengthModel(before_batch=lambda model: job.run()))


def test_real_kills(job):
    rows = [{"id": number, "prompt": "Q", "response": "x" * (number % 7)} for number in range(4000)]
    job.write(rows).resume.touch()
    command = [sys.executable, "-m", "tests.support.serve.score_command", job.file, "-o", job.output]
    for _ in range(3):
        goal, deadline = job.resume.stat().st_size + 1000, time.monotonic() + 120
        with subprocess.Popen(command, cwd=Path(__file__).parents[3]) as process:
            while job.resume.stat().st_size < goal and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -9
    done, model = job.resume.read_bytes().count(b"\n") - 1, LengthModel()
    model.batch_pairs = 1000
    assert job.run(model=model) == scored(rows)
    assert 0 < done == len(rows) - len(model.seen)


@pytest.mark.parametrize(("copies", "scored_again"), [(0, 8), (2, 7)])
def test_rows_after_a_removed_or_repeated_line_are_scored_again(job, copies, scored_again):
    job.interrupt()
    lines = job.resume.read_bytes().splitlines(keepends=True)
    job.resume.write_bytes(b"".join([*lines[:3], lines[3] * copies, *lines[4:]]))
    assert job.run(model=(model := LengthModel())) == scored(MANY)
    assert len(model.seen) == scored_again


def test_clipped_ties_go_by_the_raw_score(job):
    model = LengthModel()
    model._one = lambda response: Scored(-5.0, {"raw": len(response) - 3.0})
    job.write([{"prompt": "Q", "responses": ["aa", "aaa", "a"]}, CANDIDATES[4]])
    assert [row["response"] for row in job.run("--best", 1, model=model)] == ["aaa", "dd"]
    (pair,) = job.run("--pairs", "--overwrite", model=model)
    assert (pair["chosen"], pair["rejected"]) == ("aaa", "a")


@pytest.mark.parametrize("flags", [["--details"], ["--pairs"]])
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_an_output_without_rows_has_the_columns_of_one_with_rows(job, capsys, ending, flags):
    def written(threshold):
        output = job.file.with_name(f"{threshold}.{ending}")
        run_score(LengthModel(), job.file, "-o", output, "--threshold", threshold, *flags)
        table = (pyarrow.csv.read_csv if ending == "csv" else pyarrow.parquet.read_table)(output)
        return table.column_names, bool(table.num_rows), "Nothing was kept" in capsys.readouterr().err

    columns, *rest = written(0)
    assert ("prompt" in columns, rest) == (True, [True, False])
    assert written(99) == (columns, False, True)


@pytest.mark.parametrize(("columns", "meant"), [("refrence=id", "reference"), ("sytem=", "system")])
def test_a_mistyped_field_is_refused(job, capsys, columns, meant):
    with pytest.raises(SystemExit):
        job.run("--columns", columns)
    assert f"did you mean {meant!r}?" in capsys.readouterr().err
    assert job.run("--columns", "Reference=id,answer=,image=") == scored(MANY)


def test_every_shapes_labels_can_be_mapped():
    labels = [name for shape in all_shapes().values() for name in getattr(shape, "label_columns", ())]
    assert "rating" in labels
    assert mistyped(dict.fromkeys(labels, "column")) is None

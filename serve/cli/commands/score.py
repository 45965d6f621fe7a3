"""Score every row of a file, and perhaps keep only the best or make pairs for DPO."""

import json
import math
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from itertools import chain, repeat
from pathlib import Path

from rewardserve.models.offline.data import DataError
from rewardserve.models.offline.data.formats.parquet import column_types
from rewardserve.models.offline.data.writing import check_writable
from rewardserve.models.offline.score.job import ScoreJob, Summary
from rewardserve.models.offline.score.selection import Selection
from rewardserve.models.offline.score.shaping import Shaper
from rewardserve.serve.cli.file_flags import (
    FILE_HELP,
    add_trajectory_flags,
    count,
    options_from,
    records_from,
)
from rewardserve.serve.cli.targets import add_target_flags, open_target
from rewardserve.serve.cli.terminal import print_table

_REPORT_VERSION = 1


def add_arguments(parser: ArgumentParser) -> None:
    add_target_flags(parser)
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="its ending gives the format")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--best", type=count, metavar="K", help="keep only the K best responses to each prompt")
    choose("--pairs", action="store_true", help="write each prompt's best and worst as chosen and rejected")
    add("--threshold", type=_finite, metavar="X", help="keep only what scores at least X")
    add("--min-margin", type=_finite, default=0.0, metavar="X", help="keep only pairs at least X apart")
    add("--details", action="store_true", help="also write token counts, warnings and what the kind adds")
    add_trajectory_flags(parser)
    add("--score-column", default="score", metavar="NAME", help="default: score")
    add("--on-error", choices=["fail", "null"], default="fail", help="for a pair that cannot be scored")
    add("--overwrite", action="store_true", help="replace OUT if it exists")
    add("--restart", action="store_true", help="discard the scores of an unfinished job")


def run(arguments: Namespace) -> None:
    if arguments.min_margin and not arguments.pairs:
        raise DataError("--min-margin goes with --pairs")
    quiet = chain([False], repeat(True))  # The file is read several times, and its notes are shown once.
    details = bool(arguments.details or arguments.per_turn or arguments.per_token)
    options = options_from(arguments)
    truncation = options.pop("truncation", None)
    job = ScoreJob(
        lambda: records_from(arguments, quiet=next(quiet)),
        arguments.output,
        Shaper(arguments.score_column, details, errors=arguments.on_error == "null"),
        Selection(arguments.best, arguments.threshold, arguments.pairs, arguments.min_margin),
        truncation,
        lambda: column_types(arguments.file),
        options,
    )
    _check_paths(arguments.file, job, arguments.overwrite)
    summary = job.run(lambda: open_target(arguments), arguments.restart)
    summary.left_out = +summary.left_out
    if not summary.rows_written:
        print(f"Nothing was kept, so {job.output} has no rows", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"version": _REPORT_VERSION, "output": str(job.output), **vars(summary)}, indent=2))
    else:
        print_table([], _lines(summary, job.output))


def _check_paths(file: str, job: ScoreJob, overwrite: bool) -> None:
    check_writable(job.output)
    if os.path.exists(file) and not os.path.isfile(file):
        raise DataError(f"{file} is a folder or a pipe; score needs a file that it can read more than once")
    for path, what in ((job.output, "output"), (job.resume_path, "resume file")):
        if path.exists() and os.path.exists(file) and path.samefile(file):
            raise DataError(f"{file} cannot be both the input and the {what}")
    if job.output.exists() and not overwrite:
        raise DataError(f"{job.output} exists; --overwrite replaces it")


def _lines(found: Summary, output: Path) -> list[tuple[str, str]]:
    resumed = f", of which {found.resumed_rows:,} were scored before" if found.resumed_rows else ""
    lines = [
        ("Model", f"{found.model}, fingerprint {found.fingerprint}"),
        ("Rows read", f"{found.rows:,}{resumed}"),
        ("Responses", f"{found.responses:,}, in {found.tokens:,} tokens"),
    ]
    if found.mean is not None:
        lines.append(("Scores", f"mean {found.mean:.3f}, from {found.min:.3f} to {found.max:.3f}"))
    problems = {"Failed": found.failed, "Truncated": found.truncated, "With warnings": found.warned}
    lines += [(name, f"{number:,} (--details says more)") for name, number in problems.items() if number]
    lines += [("Left out", f"{reason}: {number:,}") for reason, number in found.left_out.items()]
    return [*lines, ("Rows written", f"{found.rows_written:,}, to {output}")]


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ArgumentTypeError(f"must be a finite number, not {text}")
    return value

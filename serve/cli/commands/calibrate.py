"""Compute the constants of a model's transforms, an ensemble's scales and a novelty file from sample rows."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import yaml

from rewardserve.models.offline.data.examples import read_examples
from rewardserve.serve.cli.file_flags import FILE_HELP, add_file_flags, options_from, records_from
from rewardserve.serve.cli.flags import add_model_flags, catalog_from
from rewardserve.serve.cli.report_flags import check_outputs

_HEADER_BYTES = 4096


def add_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser, without=["novelty"])
    add = parser.add_argument
    add("file", metavar="FILE", help=f"rows like those that the model will score: {FILE_HELP}")
    add_file_flags(parser)
    add("--name", help="which model, where the settings file has several")
    add("--length-penalty", action="store_true", help="also cancel the model's length bias")
    add("--clip", type=_share, metavar="SHARE", help="also clip this share of the scores at each end")
    add("--novelty", dest="out", type=_file, metavar="OUT", help="also write a file for the setting novelty")


def run(arguments: Namespace) -> None:
    check_outputs([arguments.out], [arguments.file, arguments.config])
    catalog = catalog_from(arguments)
    examples = read_examples(records_from(arguments))
    from rewardserve.models.offline.calibrate import calibrate

    models = catalog.chosen(arguments.name)
    options = options_from(arguments)
    print(f"Scoring {len(examples)} pairs...", file=sys.stderr, flush=True)
    found = calibrate(
        models,
        examples,
        options,
        length_penalty=arguments.length_penalty,
        clip=arguments.clip,
        novelty=arguments.out,
    )
    for line in [f"For {models[-1].name}, from {len(examples)} pairs of {arguments.file}.", *found.notes]:
        print(f"# {line}")
    flow_style = None if "transforms" in found.settings else False  # Keys to paste must have no braces.
    print(yaml.safe_dump(found.settings, sort_keys=False, default_flow_style=flow_style), end="")


def _file(text: str) -> Path:
    """Refuses to replace a file of another sort, such as rows that were named in the wrong place."""
    if (path := Path(text).expanduser()).is_file():
        with path.open("rb") as existing:
            if (start := existing.read(_HEADER_BYTES)) and b'"novelty_version"' not in start:
                raise ArgumentTypeError(f"{text} exists and is not a novelty file; name another")
    return path


def _share(text: str) -> float:
    if not 0 <= float(text) < 0.5:
        raise ArgumentTypeError(f"must be at least 0 and under 0.5, not {text}")
    return float(text)

"""What `make bench-gpu` runs: the engine alone, its targets, and then the server over HTTP beside vLLM.

Arguments that are not listed here, such as --workloads and --systems, go to `python -m benchmarks.engine`.
The first two parts need only torch and transformers.
To try the HTTP part with no GPU: --device cpu --shapes tiny
"""

import argparse
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks.arguments import positive
from benchmarks.gpu.plans import CASES, PLANS
from benchmarks.serving.checkpoints import SMOLLM2
from benchmarks.shapes import SHAPES

ENGINE, TARGETS, HTTP = "engine", "targets", "http"
HTTP_NEEDS = ("rewardserve", "ray", "fastapi", "uvicorn", "pydantic", "httpx", "psutil", "prometheus-client")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "--parts", nargs="+", choices=(ENGINE, TARGETS, HTTP), help="default: those that this machine can run"
    )
    add("--shapes", nargs="+", choices=PLANS, default=list(SHAPES))
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    add("--data", type=Path, help="a folder of real rows (see workloads.py); without it, work is generated")
    add("--tokenizer", default=SMOLLM2, help="a hub name or a folder, with a chat template")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--groups", type=positive, help="prompts in each round; default: see plans.py")
    add("--rounds", type=positive, default=3, help="repeats on fresh text, of which the median is reported")
    add("--pairs-in-flight", type=positive, default=1024)
    add("--load-processes", type=positive, default=4)
    add("--serve-args", type=shlex.split, default=[], help="for `rewardserve serve`, as --serve-args='...'")
    add("--vllm-python", type=Path, help="the python of an environment that has vLLM")
    add("--vllm-args", type=shlex.split, default=[], help="more for `vllm serve`, likewise")
    add("--api-server-counts", nargs="+", type=positive, default=[1, 4, 8], help="vLLM's best one counts")
    add("--cache", type=Path, default=Path.home() / ".cache/rewardserve/benchmarks", help="for the models")
    add("--out", type=Path, default=Path("build/gpu"), help="a folder for the HTTP part's results and logs")
    return parser


def lacking(distributions: Sequence[str]) -> list[str]:
    missing = []
    for name in distributions:
        try:
            version(name)
        except PackageNotFoundError:
            missing.append(name)
    return missing


def run_engine(shapes: Sequence[str], arguments: Sequence[str]) -> int:
    """Runs the engine benchmark in a process of its own, which leaves the GPU empty for the servers."""
    return subprocess.call([sys.executable, "-m", "benchmarks.engine", "--shapes", *shapes, *arguments])


def run_targets(args: argparse.Namespace) -> int:
    setting = ["--device", args.device, "--dtype", args.dtype, "--shapes", *args.shapes]
    return subprocess.call([sys.executable, "-m", "benchmarks.gpu.targets", *setting])


def run_http(args: argparse.Namespace) -> int:
    """Unless it was asked for by name, it is no failure that a host cannot run it."""
    skipped = int(args.parts is not None)
    if missing := lacking(HTTP_NEEDS):
        print(f"\nThe HTTP part was not run. It lacks {', '.join(missing)}: run `pip install .` for them.")
        return skipped
    from benchmarks.gpu import contest

    if problem := contest.tokenizer_problem(args.tokenizer):
        print(f"\nThe HTTP part was not run. It lacks a tokenizer: give --tokenizer FOLDER. {problem}")
        return skipped
    return contest.run(args)


def main() -> int:
    parser = build_parser()
    args, for_engine = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parts = args.parts or ([ENGINE, TARGETS, HTTP] if args.device == "cuda" else [HTTP])
    if for_engine and ENGINE not in parts:
        parser.error(f"unrecognized arguments: {shlex.join(for_engine)}")
    if args.vllm_python and not args.vllm_python.is_file():
        parser.error(f"{args.vllm_python} is not a file")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            "this needs an NVIDIA GPU; to try the HTTP part without, give --device cpu --shapes tiny"
        )
    if ENGINE in parts and (status := run_engine(args.shapes, for_engine)):
        return status
    if TARGETS in parts and (status := run_targets(args)):
        return status
    return run_http(args) if HTTP in parts else 0


if __name__ == "__main__":
    sys.exit(main())

"""The HTTP part of the GPU benchmark. Each system has the GPU to itself, and is given the same rounds."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoTokenizer

from benchmarks.gpu import engine_alone, over_http, report
from benchmarks.gpu.plans import MAX_LENGTH, PLANS
from benchmarks.gpu.results import ENGINE, Results
from benchmarks.gpu.work import Round, RoundMaker
from benchmarks.load.callers import allow_open_files
from benchmarks.rig import save
from benchmarks.serving import checkpoints
from benchmarks.serving.process import BenchmarkError
from benchmarks.serving.results import OURS, VLLM
from benchmarks.serving.running import running_system
from benchmarks.serving.systems import Rewardserve, TextServer, Vllm

T = TypeVar("T")


def tokenizer_problem(name: str) -> str | None:
    try:
        return None if AutoTokenizer.from_pretrained(name).chat_template else f"{name} has no chat template."
    except (OSError, ValueError) as error:
        return str(error).partition("\n")[0]


def run(args: argparse.Namespace) -> int:
    try:
        allow_open_files(args.pairs_in_flight)
        args.out.mkdir(parents=True, exist_ok=True)
        found = [_run_shape(shape, args) for shape in args.shapes]
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    return int(not all(results.sound for results in found))


def _run_shape(shape: str, args: argparse.Namespace) -> Results:
    plan, results = PLANS[shape], Results()
    if args.groups:
        plan = replace(plan, groups=dict.fromkeys(plan.groups, args.groups))
    model = _apart(checkpoints.prepare, shape, args.cache, args.tokenizer, args.device)
    _say(f"{shape}: tokenizing the rounds")
    rounds = RoundMaker(AutoTokenizer.from_pretrained(model), args.data).rounds(args.cases, plan, args.rounds)
    _say(f"{shape}: {ENGINE}")
    alone = _apart(engine_alone.measure, model, args.device, args.dtype, rounds, MAX_LENGTH)
    for work, timed in zip(rounds, alone, strict=True):
        if work.timed:
            results.add(ENGINE, work.case, timed)
    try:
        for name, system in _servers(model, args).items():
            _enter(name, system, rounds, results, args, args.out / f"{shape}-{name}.log")
            save({"arguments": sys.argv[1:], **asdict(results)}, args.out / f"{shape}.json")
    finally:
        text = f"\n## {shape} over HTTP\n\n{_setting(args)}\n\n{report.tables(results, plan)}\n"
        (args.out / f"{shape}.md").write_text(text)
        print(text, flush=True)
    return results


def _servers(model: Path, args: argparse.Namespace) -> dict[str, TextServer]:
    ours = ["--max-length", str(MAX_LENGTH), *args.serve_args]
    servers: dict[str, TextServer] = {OURS: Rewardserve(model, args.dtype, ours, args.device)}
    for count in args.api_server_counts if args.vllm_python else ():
        arguments = ["--api-server-count", str(count), "--max-model-len", str(MAX_LENGTH), *args.vllm_args]
        servers[f"{VLLM}-{count}"] = Vllm(args.vllm_python, model, args.dtype, arguments, args.device)
    return servers


def _enter(
    name: str,
    system: TextServer,
    rounds: Sequence[Round],
    results: Results,
    args: argparse.Namespace,
    log: Path,
) -> None:
    load = over_http.Load(args.pairs_in_flight, args.load_processes)
    _say(f"{name}: starting")
    try:
        with running_system(system, log) as server:
            for work in rounds:
                timed = over_http.measure(system, server.port, work, load)
                if work.timed:
                    results.add(name, work.case, timed)
                    _say(f"{name}: {work.case}: {timed.fault or f'{timed.seconds:.2f} s'}")
    except BenchmarkError as error:
        results.failures[name] = str(error)


def _setting(args: argparse.Namespace) -> str:
    device = torch.cuda.get_device_name() if args.device == "cuda" else "The CPU"
    text = "real text" if args.data else "generated text"
    load = f"{args.pairs_in_flight:,} pairs in flight from {args.load_processes} processes"
    return f"{device}, {args.dtype}, random weights, {text}; {load}; medians of {args.rounds} round(s)."


def _apart(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a function in a process of its own, since only its end frees all the GPU memory that it took."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

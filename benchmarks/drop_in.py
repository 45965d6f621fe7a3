"""Sends the same bodies to vLLM and to rewardserve, and compares the replies field by field."""

import argparse
import base64
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks.serving.checkpoints import prepare
from benchmarks.serving.running import running_system
from benchmarks.serving.systems import Rewardserve, System, Vllm

QUESTION, ANSWERS = "What is the capital of France?", ["Paris.", "It is Lyon, I think. " * 4, "Où ça ? 巴黎"]
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWERS[0]}]
TEMPLATED = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\nParis.<|im_end|>"
CUT = {"truncate_prompt_tokens": 12}
BODIES: list[tuple[str, dict[str, Any] | None]] = [
    ("/classify", {"input": TEMPLATED}),
    ("/classify", {"input": TEMPLATED, "use_activation": False}),
    ("/classify", {"input": ANSWERS, "request_id": "mine", "user": "trainer", "priority": 0}),
    ("/classify", {"input": ANSWERS, "add_special_tokens": False}),
    ("/classify", {"input": [101, 2000, 3000, 102]}),
    ("/classify", {"input": [[101, 2000, 102], [101, 3000, 4000, 102]], "truncate_prompt_tokens": 3}),
    ("/classify", {"input": ANSWERS, **CUT}),
    ("/classify", {"input": ANSWERS, **CUT, "truncation_side": "left"}),
    ("/classify", {"input": ANSWERS, **CUT, "truncation_side": "right"}),
    ("/classify", {"messages": CHAT}),
    ("/classify", {"messages": CHAT, "add_special_tokens": True, "add_generation_prompt": True}),
    ("/classify", {"messages": CHAT, "continue_final_message": True}),
    ("/classify", {"messages": CHAT, **CUT}),
    ("/classify", {"input": "word " * 9000}),
    ("/classify", {"input": "word " * 600, "truncate_prompt_tokens": -1}),
    ("/classify", {"input": []}),
    ("/classify", {"input": QUESTION, "model": "another"}),
    ("/pooling", {"input": ANSWERS}),
    ("/pooling", {"input": TEMPLATED, "task": "classify", "use_activation": False}),
    ("/pooling", {"messages": CHAT}),
    ("/pooling", {"input": ANSWERS, "encoding_format": "base64"}),
    ("/score", {"queries": QUESTION, "documents": ANSWERS}),
    ("/score", {"queries": ANSWERS, "items": ANSWERS[::-1], "use_activation": False}),
    ("/v1/score", {"text_1": QUESTION, "text_2": ANSWERS[0]}),
    ("/score", {"data_1": [QUESTION], "data_2": ANSWERS, **CUT}),
    ("/score", {"queries": ANSWERS[:2], "documents": ANSWERS}),
    ("/rerank", {"query": QUESTION, "documents": ANSWERS}),
    ("/v1/rerank", {"query": QUESTION, "documents": ANSWERS, "top_n": 2}),
    ("/v2/rerank", {"query": QUESTION, "documents": ANSWERS, **CUT, "truncation_side": "left"}),
    ("/v1/models", None),
]
MAY_DIFFER = re.compile(r"\.(created|owned_by|permission)$|^\.error\.(message|param|type)$")
"""The time, the server's own name and permissions, and the wording of errors."""


class Difference(NamedTuple):
    place: str
    theirs: Any
    ours: Any


def differences(theirs: Any, ours: Any, place: str = "") -> Iterator[Difference]:
    """Lists every place where two JSON values differ, even by the last bit of a number."""
    if MAY_DIFFER.search(place):
        return
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        for key in theirs:
            yield from differences(theirs[key], ours[key], f"{place}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for index, both in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(*both, f"{place}[{index}]")
    elif type(theirs) is not type(ours) or theirs != ours:
        yield Difference(place, theirs, ours)


def gap(difference: Difference) -> float:
    _, theirs, ours = difference
    return abs(theirs - ours) if type(theirs) is type(ours) is float else float("inf")


def comparable(reply: httpx.Response, body: dict[str, Any]) -> dict[str, Any]:
    """Gives a reply's JSON and status, with base64 decoded and without the random part of its id."""
    content = {**reply.json(), "status": reply.status_code}
    if "id" in content and "request_id" not in body:
        content["id"] = content["id"].partition("-")[0]
    if reply.is_success and body.get("encoding_format") == "base64":
        for each in content["data"]:
            each["data"] = np.frombuffer(base64.b64decode(each["data"]), "<f4").tolist()
    return content


def replies_of(system: System, log: Path) -> list[dict[str, Any]]:
    with (
        running_system(system, log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False, timeout=600) as http,
    ):
        return [
            comparable(http.request("POST" if body else "GET", path, json=body), body or {})
            for path, body in BODIES
        ]


def report(theirs: list[dict[str, Any]], ours: list[dict[str, Any]], tolerance: float) -> bool:
    """Prints a line for each body. Returns whether all the replies agree."""
    agreeing, largest = 0, 0.0
    for (path, body), their_reply, our_reply in zip(BODIES, theirs, ours, strict=True):
        found = list(differences(their_reply, our_reply))
        faults = [each for each in found if gap(each) > tolerance]
        agreeing += not faults
        largest = max([largest, *(gap(each) for each in found if each not in faults)])
        print("differs" if faults else "agrees ", their_reply["status"], path, ", ".join(body or ()))
        for place, their_value, our_value in faults[:3]:
            print(f"    {place or 'the reply'}: vLLM {their_value!r:.300}, rewardserve {our_value!r:.300}")
    print(f"{agreeing} of {len(BODIES)} replies agree. Their numbers differ by at most {largest:.1e}.")
    return agreeing == len(BODIES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", type=Path, required=True, help="the python that has vLLM")
    parser.add_argument("--model", type=Path, help="a folder; by default SmolLM2-135M with a random head")
    parser.add_argument("--max-length", default="512")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, help="a folder for the servers' logs")
    given = parser.parse_args()
    out = given.out or Path(tempfile.mkdtemp(prefix="drop-in-"))
    out.mkdir(parents=True, exist_ok=True)
    model = given.model or prepare("smollm2", out)
    vllm_arguments = ["--max-model-len", given.max_length, "--enforce-eager"]
    vllm_arguments.append("--no-enable-prefix-caching")  # With it, vLLM cannot start an encoder.
    vllm = Vllm(given.vllm_python, model, given.dtype, vllm_arguments, given.device)
    ours = Rewardserve(model, given.dtype, ["--max-length", given.max_length], given.device)
    replies = replies_of(vllm, out / "vllm.log"), replies_of(ours, out / "rewardserve.log")
    sys.exit(0 if report(*replies, given.tolerance) else 1)


if __name__ == "__main__":
    main()

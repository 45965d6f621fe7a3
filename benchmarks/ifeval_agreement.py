"""How often the constraints rule agrees with IFEval's own checker, in its strict mode.

Run `python -m benchmarks.ifeval_agreement CHECKER PROMPTS RESPONSES`. CHECKER is the folder
`instruction_following_eval` of google-research/google-research. The other two are files such as its
`data/input_data.jsonl` and `data/input_response_data_gpt4_20231107_145030.jsonl`.

The checker needs absl-py, immutabledict, langdetect and nltk with its `punkt_tab` data. It draws random
numbers, so both of its sources of them are seeded.
"""

import argparse
import json
import random
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

from rewardserve.models.kinds import parse_settings
from rewardserve.models.loading import build


def read_rows(prompts: Path, responses: Path) -> list[dict[str, Any]]:
    """Joins each prompt to its response, and says how many have none."""
    asked, answered = ([*map(json.loads, file.read_bytes().splitlines())] for file in (prompts, responses))
    by_prompt = {row["prompt"]: row["response"] for row in answered}
    rows = [{**row, "response": by_prompt[row["prompt"]]} for row in asked if row["prompt"] in by_prompt]
    print(f"{len(rows)} of {len(asked)} prompts have a response.")
    return rows


def published_verdicts(checker: Path, rows: list[dict[str, Any]], seed: int) -> list[list[bool]]:
    sys.path += [
        str(checker.resolve().parent),
        str(checker),
    ]  # Copies of it import with or without a package.
    types = import_module("instructions_registry").INSTRUCTION_DICT
    import_module("langdetect").DetectorFactory.seed = seed
    random.seed(seed)

    def follows(response: str, name: str, kwargs: dict[str, Any]) -> bool:
        instruction = types[name](name)
        instruction.build_description(**{key: value for key, value in kwargs.items() if value is not None})
        return bool(response.strip() and instruction.check_following(response))

    return [
        [
            follows(row["response"], *each)
            for each in zip(row["instruction_id_list"], row["kwargs"], strict=True)
        ]
        for row in rows
    ]


def rule_details(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    pairs = [{"prompt": row["prompt"], "response": row["response"], "reference": row} for row in rows]
    with build(parse_settings({"name": "rule", "kind": "rule", "rule": "constraints"})) as model:
        return model.score(pairs).details


def report(rows: list[dict[str, Any]], published: list[list[bool]], details: list[dict[str, Any]]) -> None:
    totals, agreed = Counter[str](), Counter[str]()
    for row, theirs, found in zip(rows, published, details, strict=True):
        ours = found.get("followed", [False] * len(theirs))
        verdicts = [*zip(row["instruction_id_list"], theirs, ours, strict=True)]
        for name, checker, rule in verdicts:
            if checker != rule:
                print(f"Prompt {row.get('key')}, {name}: the checker says {checker}, and the rule {rule}.")
        verdicts += [("all instructions", *each[1:]) for each in verdicts]
        for name, checker, rule in [*verdicts, ("whole prompts", all(theirs), all(ours))]:
            totals[name] += 1
            agreed[name] += checker == rule
    for name in sorted(totals, key=lambda name: (":" not in name, name)):
        print(f"{agreed[name]:5} of {totals[name]:5}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("checker", "prompts", "responses"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the checker's random choices")
    arguments = parser.parse_args()
    rows = read_rows(arguments.prompts, arguments.responses)
    report(rows, published_verdicts(arguments.checker, rows, arguments.seed), rule_details(rows))


if __name__ == "__main__":
    main()

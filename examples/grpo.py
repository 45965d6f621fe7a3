"""Trains a small chat model with TRL's GRPOTrainer, on the CPU, with rewards from a server.

rewardserve serve --config examples/grpo.yaml
python examples/grpo.py --output grpo-run

For a mix of maths, choices, constraints and rubrics, serve examples/mixed.yaml instead, and add --mixed.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from rewardserve.clients.trl import RewardFunction

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# There are two things for each of thirty steps, so that the policy never sees a question twice.
THINGS = """
    volcano glacier compass telescope violin desert magnet battery library passport rainbow bridge dolphin
    cactus planet vaccine dictionary lighthouse bicycle thermometer river castle spider candle ladder harbour
    comet piano camera forest tornado museum hammer penguin calendar submarine mirror bakery satellite whale
    pyramid helmet microscope windmill canyon poem tractor mushroom parachute fossil kettle stadium butterfly
    tunnel keyboard swamp recipe camel rocket map
"""


def row(question: str, **columns: Any) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": question}], **columns}


def definitions() -> list[dict[str, Any]]:
    return [row(f"In one sentence, what is a {thing}?") for thing in THINGS.split()]


def mixed_tasks() -> list[dict[str, Any]]:
    """Takes the four tasks in turn. A column has one type, so a structured reference is JSON text."""
    rows = []
    for number, thing in enumerate(THINGS.split()):
        a, b = 2 + number % 9, 3 + number // 9
        options = f"A) {a * b}\nB) {a * b + 1}" if number % 2 else f"A) {a * b - 1}\nB) {a * b}"
        instructions = {
            "instruction_id_list": ["punctuation:no_comma", "keywords:existence"],
            "kwargs": [{}, {"keywords": [thing]}],
        }
        rubric = [
            {"criterion": f"Says correctly what a {thing} is.", "points": 3},
            {"criterion": "Uses words that a child knows.", "points": 2},
            {"criterion": "Stops in the middle of a sentence.", "points": -2},
        ]
        for task, question, reference in (
            ("maths", f"What is {a} + {b}?", str(a + b)),
            ("choice", f"What is {a} times {b}?\n{options}\nAnswer with a letter.", "BA"[number % 2]),
            (
                "constraints",
                f"Write a sentence with the word {thing} and no comma.",
                json.dumps(instructions),
            ),
        ):
            rows.append(row(question, task=task, reference=reference, rubric=None))
        rows.append(row(f"Tell a child what a {thing} is.", task="explain", reference=None, rubric=rubric))
    return rows


def train(url: str | None, steps: int, output: Path, mixed: bool = False) -> GRPOTrainer:
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    reward = RewardFunction(url, run=output.resolve().name, truncation="response_end")
    trainer = GRPOTrainer(
        POLICY,
        reward_funcs=reward,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(mixed_tasks() if mixed else definitions()),
        args=GRPOConfig(
            str(output),
            max_steps=steps,
            shuffle_dataset=not mixed,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=32,
            temperature=0.8,
            learning_rate=2e-5,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            log_completions=True,
            num_completions_to_print=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    return trainer


def plot(log: list[dict[str, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    components = {key: key.rpartition("/")[2] for entry in log for key in entry if "/components/" in key}
    labels = {"reward": "reward", **components, "completions/clipped_ratio": "share unfinished"}
    for key, label in labels.items():
        points = [(entry["step"], entry[key]) for entry in log if key in entry]
        axes.plot(*zip(*points, strict=True), label=label, linewidth=2.5 if key == "reward" else 1)
    axes.set(xlabel="step", ylabel="mean of the step's completions")
    figure.legend(loc="outside upper center", ncols=len(labels), frameon=False, fontsize="small")
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", help="the server; by default REWARDSERVE_URL, or port 8000 here")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--mixed", action="store_true", help="train on the four tasks of mixed.yaml")
    parser.add_argument("--output", type=Path, required=True, help="a folder, whose name is the run's too")
    arguments = parser.parse_args()
    trainer = train(arguments.url, arguments.steps, arguments.output, arguments.mixed)
    log = [entry for entry in trainer.state.log_history if "reward" in entry]
    (arguments.output / "log.json").write_text(json.dumps(log, indent=1))
    plot(log, arguments.output / "reward.png")


if __name__ == "__main__":
    main()

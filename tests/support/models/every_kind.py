"""One tiny model of every kind. Each fails on a text with a tilde, by giving no finite number."""

from rewardserve.models.kinds import all_kinds
from rewardserve.models.text.question import CRITERIA
from tests.support.models.checkpoints import edit_weights, save_classifier, save_language_model
from tests.support.models.heads import edit_config
from tests.support.models.process_models import save_qwen_prm
from tests.support.models.questions import chat_reply, save_cloud
from tests.support.models.tokenizers import chat_tokenizer
from tests.support.models.vision import save_qwen_vl

MAX_LENGTH = 250
MAX_CHARACTERS = 4000

_ONE = {"prompt_template": CRITERIA + "{{ prompt }}: {{ response }}"}
_TWO = {"prompt_template": CRITERIA + "{{ prompt }}: {{ a }}, {{ b }}", "knockout_above": 2}
_MANY = {
    "prompt_template": CRITERIA + "{{ prompt }}:{% for label, text in candidates %} {{ text }}{% endfor %}",
    "window": 2,
}
_WEIGHED = {"objectives": ["a", "b"], "weights": {"a": 1, "b": 2}}

MODELS = {
    "scalar": {"path": "classifier"},
    "value": {"path": "classifier"},
    "multi-objective": {"path": "two_outputs", **_WEIGHED},
    "conditional": {"path": "two_outputs", **_WEIGHED},
    "head-ensemble": {"path": "two_outputs"},
    "process": {"path": "steps"},
    "vision-language": {"path": "vision"},
    "logprob": {"path": "language"},
    "implicit": {"path": "language", "reference_model": "base"},
    "verifier": {"path": "language", "yes_tokens": ["yes"], "no_tokens": ["no"], "prefill": "", **_ONE},
    "pairwise": {"path": "language", "prefill": "", **_TWO},
    "listwise": {"path": "language", "prefill": "", **_MANY},
    "critique": {"path": "critic", "max_new_tokens": 1, "prompt_template": CRITERIA + "why"},
    "judge": {"path": "language", "max_new_tokens": 1, "prefill": "[[3]]", **_ONE},
    "preference judge": {
        "kind": "judge",
        "path": "language",
        "max_new_tokens": 1,
        "verdict": "preference",
        "prefill": "[[A]]",
        **_TWO,
    },
    "endpoint judge": {"kind": "judge", **_ONE},
    "rule": {"rule": "python", "function": "tests.support.length_reward:score", "workers": 1},
    "ensemble": {"members": ["scalar", "head-ensemble"]},
    "hybrid": {"components": ["scalar", "rule"]},
    "kl": {"reward": "scalar", "reference": "logprob", "beta": 0.1},
}
"""By name, which is the kind unless they give one. A path names one of `save_checkpoints`."""

TESTED_APART = {"rubric"}
"""Kinds that the shared checks do not suit, because they need a pair field or cannot fail as those expect."""


def kinds_to_cover():
    return set(all_kinds()) - TESTED_APART


def save_checkpoints(root):
    """Gives their folders by name. Most have a template that rearranges thinking."""
    names = ("classifier", "two_outputs", "steps", "vision", "language", "base", "critic")
    folders, thinking = {name: root / name for name in names}, chat_tokenizer("qwen3")
    save_classifier(folders["classifier"], tokenizer=thinking)
    save_classifier(folders["two_outputs"], labels=2, tokenizer=thinking)
    save_qwen_prm(folders["steps"])
    save_qwen_vl(folders["vision"])
    save_language_model(folders["language"], tokenizer=thinking)
    save_language_model(folders["base"], seed=1, tokenizer=thinking)
    folders["critic"].mkdir()
    save_cloud(folders["critic"], folders["base"], "teacher")
    # So that no critique happens to be a tilde.
    edit_weights(folders["critic"], lambda tensors: tensors["reward_base_model.lm_head.weight"].zero_())
    # Whatever a judge writes then ends its reply, and leaves the verdict that it was given to start with.
    edit_config(folders["language"], "generation_config.json", eos_token_id=list(range(512)))
    for name in folders.keys() - {"base"}:
        edit_weights(folders[name], _poison)
    return folders


def entries(folders, endpoint):
    """As in a settings file. `endpoint` is a `mock_endpoint`."""
    endpoint.reply = lambda body: chat_reply("[[nan]]" if "~" in body["messages"][-1]["content"] else "[[3]]")
    for name, given in MODELS.items():
        entry = {"name": name, "kind": name, **given}
        entry |= {key: str(folders[entry[key]]) for key in ("path", "reference_model") if key in entry}
        if "path" in entry:
            entry |= {"max_length": MAX_LENGTH, "device": "cpu"}
        if "path" in entry or entry["kind"] in ("rule", "judge"):
            entry["max_characters"] = MAX_CHARACTERS
        yield {**entry, **(endpoint.settings if name == "endpoint judge" else {})}


def _poison(tensors):
    (tilde,) = chat_tokenizer().encode("~", add_special_tokens=False)
    (name,) = [name for name in tensors if name.endswith("embed_tokens.weight")]
    tensors[name][tilde] = float("nan")

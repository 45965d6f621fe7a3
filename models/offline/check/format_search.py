"""Searches the likely format settings for those that give the scores of the user's training code."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, cast

from rewardserve.models.checkpoints.families.classifier import Classifier, NamedClassifier
from rewardserve.models.checkpoints.families.grm import GrmClassifier
from rewardserve.models.checkpoints.families.mlp_score import QWEN_MATH_SYSTEM
from rewardserve.models.config.settings import NONE, ModelSettings
from rewardserve.models.core.errors import LoadError, RewardError, ScoringError
from rewardserve.models.kinds import kind_named, parse_settings
from rewardserve.models.kinds.base.backbone_kind import BackboneKind
from rewardserve.models.loading import adopt, build, build_kind, prepare
from rewardserve.models.model import RewardModel
from rewardserve.models.offline.check.expected import Expected
from rewardserve.models.offline.data.examples import failed_examples
from rewardserve.models.offline.target import Fields
from rewardserve.models.runtime.resources import Resources

_SYSTEM_PROMPTS = ("", "You are a helpful assistant.", QWEN_MATH_SYSTEM)
_PAIRS_SCREENED = 4
_MUCH_BETTER = 4


@dataclass(frozen=True)
class Trial:
    """Changes to a model's settings, and the scores that they gave. A change to None removes a setting."""

    changes: dict[str, Any]
    scores: list[float]
    max_error: float


@dataclass(frozen=True)
class Findings:
    """How the settings as given did, and which changes do better."""

    tolerance: float
    given: Trial
    tried: int = 0
    matches: tuple[Trial, ...] = ()
    """The smallest changes that bring every score within the tolerance."""
    closest: Trial | None = None
    """The best change, where none matches."""

    @property
    def passed(self) -> bool:
        return self.given.max_error <= self.tolerance and not self.matches


def search_formats(
    keys: Fields,
    expected: Expected,
    options: Fields,
    tolerance: float | None,
    progress: Callable[[str], None],
) -> Findings:
    """Scores the examples with the settings as given, and tries others on the same weights if they differ."""
    # Training code knows nothing of transforms, and a novelty file would refuse every other format.
    settings = prepare(parse_settings({**keys, "transforms": None, "novelty": None}))
    if not issubclass(kind_named(str(settings.kind)), BackboneKind):
        raise RewardError(
            f"kind {settings.kind} has no format to check; choose one of its models with --name"
        )
    kind = cast(BackboneKind[Any, Any], build_kind(settings, Resources()))
    with adopt(kind) as model:
        try:
            given = _trial(model, {}, expected, options)
        except ScoringError as error:
            raise failed_examples(expected.examples, error.items) from None
        strict = expected.strict_tolerance if tolerance is None else tolerance
        found = Findings(expected.tolerance(settings.engine.dtype) if tolerance is None else tolerance, given)
        if given.max_error <= strict:
            return found
        progress("The scores are not the same. Trying other settings...")
        # The allowance for 16 bits could hide a wrong format, which shows if another does much better.
        goal = max(strict, given.max_error / _MUCH_BETTER) if found.passed else found.tolerance
        return _search(kind, found, goal, expected, options)


def _search(
    kind: BackboneKind[Any, Any], found: Findings, goal: float, expected: Expected, options: Fields
) -> Findings:
    """Screens each candidate on a few pairs, and scores them all only with those that pass, or the best."""
    few = Expected(expected.examples[:_PAIRS_SCREENED], expected.scores[:_PAIRS_SCREENED])
    screened: list[Trial] = []
    matches: list[Trial] = []
    for changes in sorted(_candidates(kind), key=len):
        needless = any(changes | match.changes == changes for match in matches)
        if needless or not (trial := _try(kind, changes, few, options)):
            continue
        screened.append(trial)
        whole = _try(kind, changes, expected, options) if trial.max_error <= goal else None
        if whole and whole.max_error <= goal:
            matches.append(whole)
    found = replace(found, tried=len(screened), matches=tuple(matches))
    if found.passed or matches or not screened:
        return found
    best = _try(kind, min(screened, key=lambda trial: trial.max_error).changes, expected, options)
    return replace(found, closest=best if best and best.max_error < found.given.max_error else None)


def _candidates(kind: BackboneKind[Any, Any]) -> Iterator[dict[str, Any]]:
    """Yields every combination of the values that could matter to this checkpoint."""
    settings, family = kind.settings, kind.family
    tokenizer = type(family)(family.checkpoint).tokenizer  # The family's own has the settings applied.
    frames = bool(tokenizer.num_special_tokens_to_add())
    has_template = bool(tokenizer.chat_template or kind.encoder.templates)
    switches = "enable_thinking" in str(tokenizer.chat_template) and not settings.chat_template_kwargs
    pads = dict.fromkeys(filter(None, [NONE, tokenizer.eos_token, tokenizer.pad_token]))
    # Tokenizing a template's text with special tokens on gives a second BOS, as in GRM's training.
    layouts = [Classifier.name, *([GrmClassifier.name] if frames and has_template else [])]
    likely: dict[str, list[Any]] = {
        "layout": layouts if type(family) is Classifier or isinstance(family, NamedClassifier) else [],
        "chat_template": [NONE, None] if has_template else [],
        "chat_template_kwargs": [{"enable_thinking": False}] if switches else [],
        "add_special_tokens": [not family.identity()["add_special_tokens"]] if frames else [],
        "system_prompt": [None, *_SYSTEM_PROMPTS] if has_template else [],
        "pad_token": [*pads] if kind.skips_padding else [],
    }
    now = {key: getattr(settings, key, settings.kind_settings.get(key)) for key in likely}
    choices = [
        [{}, *({key: value} for value in values if value != now[key])] for key, values in likely.items()
    ]
    for combination in product(*choices):
        if changes := {key: value for change in combination for key, value in change.items()}:
            yield changes


def _try(
    kind: BackboneKind[Any, Any], changes: dict[str, Any], expected: Expected, options: Fields
) -> Trial | None:
    """Scores with changed settings on the kind's own weights. Returns None if they cannot apply."""
    try:
        with build(_changed(kind.settings, changes), kind.resources) as model:
            return _trial(model, changes, expected, options)
    except (LoadError, ScoringError):
        return None


def _changed(settings: ModelSettings, changes: Mapping[str, Any]) -> ModelSettings:
    common = {key: value for key, value in changes.items() if key != "system_prompt"}
    own = {**settings.kind_settings, **{key: changes[key] for key in changes.keys() - common.keys()}}
    return replace(settings, name=f"{settings.name} with {changes}", kind_settings=own, **common)


def _trial(model: RewardModel, changes: dict[str, Any], expected: Expected, options: Fields) -> Trial:
    scores = cast(list[float], model.score([example.pair for example in expected.examples], **options).scores)
    return Trial(changes, scores, max(abs(a - b) for a, b in zip(scores, expected.scores, strict=True)))

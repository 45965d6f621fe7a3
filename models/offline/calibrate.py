"""Turns a model's scores on sample rows into the fixed constants of its transforms, and a novelty file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from rewardserve.models.checkpoints.novelty.file import NoveltyFile
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.config.transforms import (
    Clip,
    LengthPenalty,
    Standardise,
    Transform,
    response_characters,
)
from rewardserve.models.core.errors import RewardError, ScoringError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import Scores
from rewardserve.models.kinds import kind_named
from rewardserve.models.kinds.base.score_head import score_head_kind
from rewardserve.models.kinds.ensemble import Ensemble, EnsembleSettings
from rewardserve.models.loading import adopt, build_last, prepare
from rewardserve.models.model import RewardModel
from rewardserve.models.offline.data.examples import Example, failed_examples
from rewardserve.models.offline.novelty import ReferenceSplit, StateRecorder
from rewardserve.models.runtime.resources import Resources

_DIGITS = 6
_LEAST_SPREAD = 1e-6
"""A spread under this share of the scores' size is only rounding error."""
_NO_SCORES = "No transforms were fitted, as the settings do not say how to weigh the model's objectives."


@dataclass(frozen=True)
class FittedConstants:
    """The settings that `calibrate` found, with notes for the user."""

    settings: dict[str, Any]
    """Keys for the model's entry in a settings file."""
    notes: list[str]


def calibrate(
    models: Sequence[ModelSettings],
    examples: Sequence[Example],
    options: Mapping[str, Any],
    *,
    length_penalty: bool = False,
    clip: float | None = None,
    novelty: Path | None = None,
) -> FittedConstants:
    """Calibrates the last of `models`, ignoring its old constants.

    `clip` is the share cut at each end, and `novelty` is a file to write.
    """
    *members, target = models
    unscaled = {key: value for key, value in target.kind_settings.items() if key != "scales"}
    is_ensemble = target.kind == Ensemble.name
    own = unscaled if is_ensemble else target.kind_settings
    bare = replace(target, transforms=(), novelty=None, kind_settings=own)
    settings: dict[str, Any] = {}
    notes: list[str] = []
    result: Scores | None
    if novelty is None:
        with build_last([*members, bare]) as model:
            result = _score(model, examples, options)
    else:
        split = ReferenceSplit.of(examples)
        result = _score_and_summarise(bare, examples, options, split, novelty)
        settings["novelty"], notes = str(novelty), split.notes()
        if result is None:
            return FittedConstants(settings, [*notes, _NO_SCORES])
    scores = cast(list[float], result.scores)
    if is_ensemble:
        settings["scales"], scores = _scale_members(Ensemble.parse_config(bare), result.details)
    transforms, on_transforms = _fit_transforms(examples, scores, length_penalty, clip)
    notes += on_transforms
    if any(each.reads_novelty for each in target.transforms):
        transforms = _with_novelty_penalties(transforms, target.transforms)
        notes.append(
            "The novelty penalty is kept as you set it, and the other constants are fitted without it."
        )
    if cut := sum(bool(details.get("truncated_tokens")) for details in result.details):
        notes.append(f"{cut} of the pairs were truncated.")
    return FittedConstants({**settings, "transforms": [each.as_setting() for each in transforms]}, notes)


def _score(model: RewardModel, examples: Sequence[Example], options: Mapping[str, Any]) -> Scores:
    try:
        return model.score([example.pair for example in examples], **options, on_error="fail")
    except ScoringError as error:
        raise failed_examples(examples, error.items) from None


def _score_and_summarise(
    settings: ModelSettings,
    examples: Sequence[Example],
    options: Mapping[str, Any],
    split: ReferenceSplit,
    file: Path,
) -> Scores | None:
    """Writes the novelty file from the pass that gives the scores. Those are None if they mean nothing."""
    settings = prepare(settings)
    kind_class = score_head_kind(kind_named(str(settings.kind)))
    origin, kind = kind_class.origin(settings), kind_class(settings, Resources())
    config = kind.family.config.get_text_config()
    kind.read_states(StateRecorder(getattr(config, "word_embed_proj_dim", config.hidden_size)))
    stand_ins = kind.stand_in_options(options)
    with adopt(kind) as model:
        result = _score(model, examples, {**options, **stand_ins})
    states = [details.pop("state") for details in result.details]
    NoveltyFile(split.summarise(states), origin).write(file)
    return None if stand_ins else result


def _with_novelty_penalties(fitted: Sequence[Transform], old: Sequence[Transform]) -> list[Transform]:
    """Puts each old penalty after the sorts of transform that it followed, which decide its units."""
    transforms = list(fitted)
    for at, penalty in enumerate(old):
        if penalty.reads_novelty:
            followed = {type(each) for each in old[:at]}
            places = (place for place, each in enumerate(transforms, 1) if type(each) in followed)
            transforms.insert(max(places, default=0), penalty)
    return transforms


def _scale_members(config: EnsembleSettings, details: Sequence[Mapping[str, Any]]) -> tuple[Any, list[float]]:
    """Returns each member's scale, and the scores that the ensemble gives with those scales."""
    rows = [each["members"] for each in details]
    scales = {name: vars(_standardise([row[name] for row in rows], name)) for name in config.members}
    scaled = replace(config, scales=scales)
    return scales, [scaled.combined(scaled.on_one_scale(row).values())[0] for row in rows]


def _fit_transforms(
    examples: Sequence[Example], scores: list[float], length_penalty: bool, clip: float | None
) -> tuple[list[Transform], list[str]]:
    """Fits each transform to the output of those before it."""
    pairs = [Pair.parse(example.pair) for example in examples]
    transforms: list[Transform] = []
    notes = []
    if length_penalty:
        penalty = LengthPenalty(_slope(examples, scores, [*map(response_characters, pairs)]))
        scores = [*map(penalty.apply, scores, pairs)]
        transforms.append(penalty)
        if penalty.per_character < 0:
            notes.append("The model prefers shorter responses here, so this penalty pays for length.")
    transforms.append(scale := _standardise(scores, "the model"))
    if clip is not None:
        low, high = map(_rounded, np.quantile([*map(scale.apply, scores)], [clip, 1 - clip]))
        if low == high:
            raise RewardError(f"clipping {clip:g} at each end would leave every pair with the same score")
        transforms.append(Clip(low, high))
    return transforms, notes


def _standardise(scores: Sequence[float], whose: str) -> Standardise:
    mean, std = float(np.mean(scores)), float(np.std(scores))
    if std <= _LEAST_SPREAD * abs(mean):
        raise RewardError(f"{whose} gave all {len(scores)} pair(s) the same score; use more varied rows")
    return Standardise(_rounded(mean), _rounded(std))


def _slope(examples: Sequence[Example], scores: Sequence[float], lengths: Sequence[int]) -> float:
    """Regresses score on length within each prompt, since prompts differ in both for unrelated reasons."""
    groups = defaultdict(list)
    for example, length, score in zip(examples, lengths, scores, strict=True):
        groups[example.group].append((length, score))
    length_offsets, score_offsets = np.concatenate([np.subtract(g, np.mean(g, 0)) for g in groups.values()]).T
    if not length_offsets.any():
        raise RewardError("a length penalty is fitted on prompts that have responses of different lengths")
    return _rounded(length_offsets @ score_offsets / (length_offsets @ length_offsets))


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")

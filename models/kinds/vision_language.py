"""The vision-language kind: one number for a response to a prompt that may hold images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.vision_value_head import VisionValueHead
from rewardserve.models.checkpoints.vision import VISION_MODELS
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.images import Image
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Count, Record
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.kinds.base.backbone_kind import input_details
from rewardserve.models.kinds.base.kind import Reward, run_valid
from rewardserve.models.kinds.base.score_head import ScoreHeadKind
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded
from rewardserve.models.text.formats.vision import with_image_placeholders

_IMAGE_TOKENS_AT_ONCE = 8192
"""Decoded pixels are far larger than their files, so a call holds only a few images' worth."""


@dataclass(frozen=True)
class VisionSettings(Record):
    max_pixels: Count = 4096 * 4096
    """The most pixels in one pair's images together. It is checked before any image is decoded."""


@dataclass(frozen=True)
class VisionItem:
    encoded: Encoded
    images: Sequence[Image]
    image_tokens: int


class VisionLanguage(ScoreHeadKind[VisionSettings, VisionItem]):
    name = "vision-language"
    Settings = VisionSettings
    reads_fields = ("images", "token_ids")

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        family = cast(VisionValueHead, self.family)
        self._vision = family.vision
        self.load_score_head(family.load_head)
        self._read_position = family.read_position

    @classmethod
    def check(cls, family: Family, config: VisionSettings) -> None:
        if not isinstance(family, VisionValueHead) or len(family.labels) != 1:
            raise LoadError(
                f"a {cls.name} model needs a value head of one output on one of {', '.join(VISION_MODELS)}, "
                f"and {family.checkpoint} is a {family.config.model_type} model in the {family.name} layout"
            )
        family.vision.count_tokens(224, 224)  # An unusable image processor should stop the start here.

    def preprocess(self, pair: Pair, options: Options) -> VisionItem:
        counts = self._count_tokens(pair.images)
        encoded = self.encode(with_image_placeholders(pair, counts), options)
        found = encoded.packed_ids.count(self._vision.token_id)
        if found != sum(counts) and encoded.truncated_tokens:
            raise ItemError("too_long", f"truncation={options.truncation} would cut into an image")
        if found != sum(counts):
            raise ItemError("invalid_pair", "the input has image tokens that no image_url part goes with")
        return VisionItem(encoded, pair.images, found)

    async def score(self, items: Sequence[VisionItem], call: Call) -> list[Reward | ItemError]:
        rewards: list[Reward | ItemError] = []
        for group in _in_groups(items):
            rewards += await self._score_group(group, call)
        return rewards

    def _count_tokens(self, images: Sequence[Image]) -> list[int]:
        counts, pixels, limit = [], 0, self.encoder.max_length
        for image in images:
            width, height = self._vision.size(image)
            if (pixels := pixels + width * height) > self.config.max_pixels:
                raise ItemError(
                    "too_long",
                    f"{image.where} is {width} x {height}, which brings the pair to {pixels} pixels, "
                    f"over the limit of {self.config.max_pixels}",
                )
            try:
                counts.append(self._vision.count_tokens(width, height))
            except ValueError as error:
                raise ItemError("invalid_image", f"{image.where} cannot be resized: {error}") from None
            if sum(counts) > limit:
                raise ItemError("too_long", f"the images alone take over the limit of {limit} tokens")
        return counts

    async def _score_group(self, items: Sequence[VisionItem], call: Call) -> list[Reward | ItemError]:
        inputs = await call.tokenize(self._engine_input, items)
        outputs = await run_valid(lambda valid, _: call.run(self.backbone, valid), inputs, call)
        return self.reduce_outputs(_reward, items, outputs)

    def _engine_input(self, item: VisionItem) -> EngineInput:
        ids = item.encoded.token_ids
        inputs = self._vision.inputs(item.images, ids) if item.images else None
        return EngineInput(ids, [self._read_position(ids)], self._head, model_kwargs=inputs)


def _reward(item: VisionItem, output: NDArray[np.float32]) -> Reward:
    return Reward(output.item(), output.item(), input_details(item.encoded))


def _in_groups(items: Sequence[VisionItem]) -> list[list[VisionItem]]:
    groups: list[list[VisionItem]] = [[]]
    tokens = 0
    for item in items:
        if tokens and tokens + item.image_tokens > _IMAGE_TOKENS_AT_ONCE:
            groups.append([])
            tokens = 0
        groups[-1].append(item)
        tokens += item.image_tokens
    return groups

"""Finds the groups among pairs: the rollouts that a trainer compares with each other."""

import json
from collections.abc import Hashable, Iterable

from rewardserve.models.core.pairs import Pair


def group_key(pair: Pair) -> str:
    """Returns a text that only the pairs of one group share.

    Pairs without a `group` go together if they answer one prompt, with the same tools and standards.
    """
    if pair.group is not None:
        return json.dumps(pair.group)
    asked = [pair.prompt, pair.tools, pair.reference, pair.principle, pair.context]
    return json.dumps(asked, sort_keys=True, default=lambda image: len(image.file))


def places_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """Lists the places of each distinct key, in the order in which the keys first appear."""
    places: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return list(places.values())

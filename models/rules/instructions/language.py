"""Detects a text's language with langdetect, whose profiles come in its package."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def known_languages() -> set[str]:
    return {_iso_code(name) for name in _factory().get_lang_list()}


def language_of(text: str) -> str | None:
    """Gives the ISO 639-1 code of the likeliest language, or None for a text with no letters."""
    from langdetect import LangDetectException

    detector = _factory().create()
    detector.append(text.lower() if text.isupper() else text)  # It skips most of a word in capitals.
    with suppress(LangDetectException):
        return _iso_code(detector.detect())
    return None


def _iso_code(name: str) -> str:
    return name.partition("-")[0]


@cache
def _factory() -> Any:
    """Loads the profiles in a fixed order and seeds the sampling, so that a text always has one language."""
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    profiles = sorted(Path(PROFILES_DIRECTORY).iterdir())
    factory.load_json_profile([profile.read_text(encoding="utf-8") for profile in profiles])
    factory.set_seed(0)
    return factory

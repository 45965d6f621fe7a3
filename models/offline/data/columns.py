"""Works out which of a file's columns is the prompt, which is the response, and so on."""

import re
from collections.abc import Collection, Mapping, Sequence

from rewardserve.models.core.constraints import CONSTRAINT_KEYS
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.offline.data.pair_fields import COLUMN_FIELDS
from rewardserve.models.offline.data.paths import ColumnPath, normalised
from rewardserve.models.offline.data.record import DataError

_SYNONYMS = {
    "prompt": ("question", "instruction", "query", "problem"),
    "response": ("completion", "output", "generation"),
    "responses": ("completions", "outputs", "generations", "candidates"),
    "chosen": ("chosen_response", "response_chosen", "text_chosen", "preferred"),
    "rejected": ("rejected_response", "response_rejected", "text_rejected", "dispreferred"),
    "messages": ("conversation", "conversations"),
    "reference": ("ground_truth", "reference_answer"),
    "rubric": ("rubrics",),
    "system": ("system_prompt",),
    "steps": (),
    "token_ids": (),
}
_FALLBACK_COLUMNS = {"prompt": "input", "response": "answer", "responses": "answers"}
"""Beside a better name these mean something else, such as the right answer."""
RESPONSE_FORMS = ("response", "responses", "chosen", "steps")
_KNOWN = {*_SYNONYMS, *_FALLBACK_COLUMNS.values(), *(name for names in _SYNONYMS.values() for name in names)}
_CONVERSATION = ("prompt", "messages", "rejected", *RESPONSE_FORMS)
_NUMBERED = re.compile(
    r"(response|completion|output|generation|answer|conversation)(?:_?([0-9]{1,3})|_?([a-d]))"
)
"""Names such as `response1` and `response_b`, which give each of a row's responses a column."""
UNREAD = ("history", "image", "images")
"""Some data sets keep a part of the prompt in these."""
_LABELS = (
    *("correct", "is_correct", "num_correct", "rating", "ratings", "human", "label", "first_error"),
    *("winner", "winner_model_a", "winner_model_b", "better_response_id", "safer_response_id"),
    *("preference", "overall_preference", "preference_strength"),
)
_FIELDS = (
    *_SYNONYMS,
    *(name for name in COLUMN_FIELDS if name not in _SYNONYMS),
    *("input", "subset", "domain", "category", "split"),
    *("score", "scores", "chosen_score", "rejected_score"),
    *_LABELS,
)
"""Every field that some command reads."""


Sources = dict[str, tuple[ColumnPath, ...]]
"""Where each field comes from. A field with several paths is the list of their values."""


def mistyped(mapped: Mapping[str, str]) -> str | None:
    """Describes the mapped fields that no command reads. A known column may be mapped to nothing."""
    fields = [
        normalised(name)
        for name, column in mapped.items()
        if column or normalised(name) not in (*_KNOWN, *UNREAD)
    ]
    return unknown_keys(fields, _FIELDS, "field")


class Columns:
    """Maps the columns of one file to canonical field names."""

    def __init__(self, mapped: Mapping[str, str]) -> None:
        """`mapped` gives a canonical name's column or path, or several joined by `+`, or "" for none."""
        self._mapped = {normalised(name): column for name, column in mapped.items()}
        self._last: tuple[Sequence[str], Sources] | None = None
        self.fallbacks: Collection[str] = _FALLBACK_COLUMNS
        """After the first row, this holds only the fields that it read from a fallback column."""

    def is_mapped(self, field: str) -> bool:
        return field in self._mapped

    def knows(self, name: str) -> bool:
        if not (name := normalised(name)):
            return False
        parts = (part for text in self._mapped.values() for part in (text, *text.split("+")))
        return name in _KNOWN or any(ColumnPath.parse(part, {name: name}) for part in parts)

    def sources(self, names: Sequence[str], where: str) -> Sources:
        if self._last is None or self._last[0] != names:
            self._last = names, self._resolve(names, where)
        return self._last[1]

    def _resolve(self, names: Sequence[str], where: str) -> Sources:
        free: dict[str, str] = {}
        for name in names:
            if (first := free.setdefault(normalised(name), name)) != name and self.knows(name):
                raise DataError(f"{where} has both {first!r} and {name!r}; rename one of them")
        sources = {field: _paths(text, free, where) for field, text in self._mapped.items() if text}
        # A column that only lends a label or a reference from inside it keeps its own meaning.
        taken = [
            path.column
            for field, paths in sources.items()
            for path in paths
            if field in _CONVERSATION or not path.steps
        ]
        free = {key: name for key, name in free.items() if key not in self._mapped and name not in taken}
        sources |= {field: _whole(free.pop(field)) for field in _SYNONYMS if field in free}
        self._take_synonyms(sources, free, where)
        self._take_numbered(sources, free, where)
        self._take_fallbacks(sources, free, where)
        sources = {_own_name(name): _whole(name) for name in free.values()} | sources
        return dict(sorted(sources.items(), key=lambda source: names.index(source[1][0].column)))

    def _take_synonyms(self, sources: Sources, free: dict[str, str], where: str) -> None:
        answered = any(form in sources for form in RESPONSE_FORMS)
        for field, synonyms in _SYNONYMS.items():
            found = [name for name in synonyms if name in free]
            if not found or field in (*sources, *self._mapped) or (answered and field.startswith("response")):
                continue
            if len(found) > 1:
                choices = " or ".join(free[name] for name in found)
                raise DataError(
                    f"{where}: the {field} could be {choices}; choose with --columns {field}=NAME"
                )
            sources[field] = _whole(free.pop(found[0]))

    def _take_numbered(self, sources: Sources, free: dict[str, str], where: str) -> None:
        """Joins columns such as `response1` and `response2`, in a row that has no other response."""
        if "responses" in self._mapped or any(form in sources for form in RESPONSE_FORMS):
            return
        if not (series := _numbered(free)):
            return
        if len(series) > 1:
            choices = " or ".join("+".join(free[name] for name in names) for names in series.values())
            raise DataError(f"{where}: the responses could be {choices}; choose with --columns responses=A+B")
        [(stem, names)] = series.items()
        sources["responses"] = tuple(ColumnPath(free.pop(name)) for name in names)
        has_prompt = stem == "conversation" or "input" in free or {"prompt", "messages"} & sources.keys()
        if "context" in free and not has_prompt:  # HelpSteer3's name for the conversation so far.
            sources["prompt"] = _whole(free.pop("context"))

    def _take_fallbacks(self, sources: Sources, free: dict[str, str], where: str) -> None:
        """Uses only the fallbacks of the first row, so a missing response never becomes the `answer`."""
        taken = []
        for field in self.fallbacks:
            forms = ("prompt",) if field == "prompt" else RESPONSE_FORMS
            resolved = field in self._mapped or any(name in sources for name in (*forms, "messages"))
            if (column := _FALLBACK_COLUMNS[field]) not in free:
                continue
            if not resolved:
                sources[field] = _whole(free.pop(column))
                taken.append(field)
            elif self._last is not None:
                raise DataError(
                    f"{where} has a {field} beside its {free[column]}, but the first row has only the "
                    f"{free[column]}; choose with --columns {field}=NAME"
                )
        if self._last is None:
            self.fallbacks = taken


def _own_name(column: str) -> str:
    return (
        normalised(column) if normalised(column) in (*_LABELS, *CONSTRAINT_KEYS) else column.strip().lower()
    )


def _whole(column: str) -> tuple[ColumnPath]:
    return (ColumnPath(column),)


def _paths(text: str, columns: Mapping[str, str], where: str) -> tuple[ColumnPath, ...]:
    paths = []
    for part in [text] if normalised(text) in columns else text.split("+"):
        if (path := ColumnPath.parse(part, columns)) is None:
            raise DataError(f"{where} has no column {part.strip()!r}; it has {', '.join(columns.values())}")
        paths.append(path)
    return tuple(paths)


def _numbered(names: Collection[str]) -> dict[str, list[str]]:
    """Returns each series of two or more names, by their stem and in the order of their endings."""
    series: dict[str, list[str]] = {}
    found = filter(None, map(_NUMBERED.fullmatch, names))
    for each in sorted(found, key=lambda each: (int(each[2] or 0), each[3] or "")):
        series.setdefault(each[1], []).append(each[0])
    return {stem: names for stem, names in series.items() if len(names) > 1}

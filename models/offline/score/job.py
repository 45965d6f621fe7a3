"""Scores a file in three streaming steps: check every row, score those not yet done, write the output."""

import hashlib
import json
import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from rewardserve.models.offline.data import DataError, Record
from rewardserve.models.offline.data.writing import UnwritableError, write_rows
from rewardserve.models.offline.score.grouping import FileGroups
from rewardserve.models.offline.score.resume import ResumeFile
from rewardserve.models.offline.score.selection import ScoredRow, Selection
from rewardserve.models.offline.score.shaping import InputRow, Shaper, Values
from rewardserve.models.offline.target import BatchingTarget, Scored, map_concurrently

log = logging.getLogger(__name__)

_ALWAYS_KEPT = ("tokens", "truncated_tokens", "warnings", "error")
_REMEDIES = "; --truncation can cut a long pair, and --on-error null goes on without a score"


@dataclass
class Summary:
    """The counts and score statistics that `score` prints when it finishes."""

    model: str = ""
    fingerprint: str = ""
    rows: int = 0
    resumed_rows: int = 0
    responses: int = 0
    tokens: int = 0
    failed: int = 0
    truncated: int = 0
    warned: int = 0
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    rows_written: int = 0
    left_out: Counter[str] = field(default_factory=Counter)

    def count(self, scored: Scored) -> None:
        self.responses += 1
        self.tokens += scored.details.get("tokens", 0)
        self.truncated += bool(scored.details.get("truncated_tokens"))
        self.warned += bool(scored.details.get("warnings"))
        if (score := scored.score) is None:
            self.failed += 1
            return
        mean = self.mean or 0.0
        self.mean = mean + (score - mean) / (self.responses - self.failed)
        self.min = min(score, math.inf if self.min is None else self.min)
        self.max = max(score, -math.inf if self.max is None else self.max)


@dataclass(frozen=True)
class _InputScan:
    digest: str
    rows: int
    responses: int
    has_chats: bool
    has_implied_reference: bool
    first_single: str | None
    """The location of the first row that has only one response."""
    sample: Values
    """The first row as it would be written, for the columns of an output without rows."""


@dataclass(frozen=True)
class ScoreJob:
    """A resumable job that scores one file into another."""

    read: Callable[[], Iterable[Record]]
    """Each call reads the input again from its start."""
    output: Path
    shaper: Shaper
    selection: Selection = field(default_factory=Selection)
    truncation: str | None = None
    """The target's truncation option, which a resumed job has to share."""
    types: Callable[[], Mapping[str, Any]] = dict
    """The Arrow types of the input's columns, which Parquet output keeps."""
    other_options: Mapping[str, Any] = field(default_factory=dict)
    """The target's other options, which a resumed job has to share too."""

    @property
    def resume_path(self) -> Path:
        return self.output.with_name(f"{self.output.name}.resume")

    def run(
        self, open_target: Callable[[], AbstractContextManager[BatchingTarget]], restart: bool = False
    ) -> Summary:
        """Runs the job. Every check that needs no model is made before the model is opened."""
        with ResumeFile.held(self.resume_path) as resume:
            scan = self._scan()
            earlier = None if restart else resume.job()
            if earlier and earlier["input"] != scan.digest and scan.has_implied_reference:
                self, scan = self._as_begun(earlier["input"], scan)
            job = {"input": scan.digest, "options": self._options()}
            done, responses_done = self._resumable(resume, earlier, job) if earlier else (0, 0)
            with open_target() as target:
                self._check_comparator(target, scan)
                groups = FileGroups.of(self._rows()) if target.scores_groups else None
                if not (earlier and done):
                    resume.begin({**job, "fingerprint": target.fingerprint, **_grouping(groups)})
                elif earlier["fingerprint"] != target.fingerprint:
                    raise self._refusal(
                        f"by a model of fingerprint {earlier['fingerprint']}, not {target.fingerprint}"
                    )
                elif groups:
                    done, responses_done = self._back_to_whole_groups(resume, earlier, groups, done)
                target.progress.expect(scan.responses - responses_done)
                self._score_from(done, target, resume, groups)
            summary = Summary(target.name, target.fingerprint, scan.rows, resumed_rows=done)
            self._write(self._output_rows(resume, scan, summary), scan.sample)
            resume.clear()
        return summary

    def _as_begun(self, digest: str, scan: _InputScan) -> tuple["ScoreJob", _InputScan]:
        """Returns the job without its implied reference if it was begun by a release that did not read it."""
        job = replace(self, read=lambda: map(_without_reference, self.read()))
        if (begun := job._scan()).digest != digest:
            return self, scan
        log.warning(
            "The job was begun without a reference, and goes on so; --restart scores every row with it"
        )
        return job, begun

    def _check_comparator(self, target: BatchingTarget, scan: _InputScan) -> None:
        if "score" not in target.can and scan.first_single:
            raise DataError(f"{scan.first_single} has one response, and {target.name} only ranks candidates")
        if target.is_comparator and self.selection.threshold is not None:
            raise DataError(
                f"{target.name} only ranks candidates, so --threshold means nothing for its scores; "
                "use --best, or --pairs with --min-margin"
            )

    def _write(self, rows: Iterable[Values], sample: Values) -> None:
        rewritten = () if self.selection == Selection() else ("prompt", "response", "chosen", "rejected")
        types = {name: kept for name, kept in self.types().items() if name not in rewritten}
        try:
            write_rows(self.output, rows, types, sample)
        except UnwritableError as error:
            raise DataError(
                f"{error}. The scores are kept in {self.resume_path}; for another output, rename it to match"
            ) from None

    def _options(self) -> dict[str, Any]:
        shaping = {"score_column": self.shaper.column, "details": self.shaper.details}
        return {**shaping, **asdict(self.selection), **self.other_options}

    def _rows(self) -> Iterator[InputRow]:
        return map(InputRow.of, self.read())

    def _scan(self) -> _InputScan:
        digest, rows, responses, has_chats, first_single = hashlib.sha256(), 0, 0, False, None
        sample: Values = {}
        has_implied_reference = False
        for row in self._rows():
            shaped = self.selection.dry_run(row, self.shaper)
            sample = sample or shaped
            digest.update(_content(row))
            rows, responses = rows + 1, responses + len(row.examples)
            has_chats = has_chats or any(
                isinstance(example.pair.get(name), list)
                for example in row.examples
                for name in ("prompt", "response", "messages")
            )
            first_single = first_single or (row.record.where if len(row.examples) < 2 else None)
            has_implied_reference = has_implied_reference or _has_implied_reference(row.record)
        return _InputScan(
            digest.hexdigest(), rows, responses, has_chats, has_implied_reference, first_single, sample
        )

    def _resumable(
        self, resume: ResumeFile, earlier: Mapping[str, Any], job: Mapping[str, Any]
    ) -> tuple[int, int]:
        """Returns how many rows and responses are done, or raises DataError if they cannot be reused."""
        rows, so_far, truncations = 0, Summary(), set()
        for _, truncation, results in resume.results():
            rows += 1
            for score, details in results:
                so_far.count(Scored(score, details))
                if score is None or details.get("truncated_tokens"):
                    truncations.add(truncation)
        if not rows:
            return 0, 0
        if earlier["input"] != job["input"]:
            raise self._refusal(
                "from other input: the file, --columns or --rows has changed, "
                "or this release reads the file differently"
            )
        if so_far.failed and not self.shaper.errors:
            raise self._refusal("with --on-error null, and some have failed")
        # A pair that fits scores the same under any truncation, so a job may gain the one that it lacked.
        if others := truncations - {self.truncation}:
            raise self._refusal(f"with another --truncation ({json.dumps(others.pop())})")
        for name, before in {**dict.fromkeys(self.other_options), **earlier["options"]}.items():
            if before != job["options"].get(name):
                raise self._refusal(f"with another --{name.replace('_', '-')} ({json.dumps(before)})")
        return rows, so_far.responses

    def _back_to_whole_groups(
        self, resume: ResumeFile, earlier: Mapping[str, Any], groups: FileGroups, done: int
    ) -> tuple[int, int]:
        """Drops the scores of groups that are only partly done. Returns the rows and responses left."""
        if earlier.get("groups") != groups.digest:
            raise self._refusal("with the rows in other groups")
        resume.keep(rows := max(count for count in groups.breaks() if count <= done))
        return rows, sum(len(results) for *_, results in resume.results())

    def _refusal(self, how: str) -> DataError:
        return DataError(f"cannot resume: {self.resume_path} has scores made {how}. --restart discards them")

    def _score_from(
        self, start: int, target: BatchingTarget, resume: ResumeFile, groups: FileGroups | None
    ) -> None:
        breaks = groups.breaks() if groups else None
        for first, batch in _batches(self._rows(), start, target.batch_pairs, breaks):
            results = []
            try:
                found = groups.score(target, batch, first) if groups else _score(target, batch)
                for row, scored in zip(batch, found, strict=True):
                    results.append([zlib.crc32(_content(row)), self.truncation, self._to_keep(row, scored)])
            finally:
                resume.add(results)

    def _to_keep(self, row: InputRow, scored: Sequence[Scored]) -> list[Any]:
        kept = []
        for example, each in zip(row.examples, scored, strict=True):
            if each.score is None and not self.shaper.errors:
                raise DataError(f"{example.where}: {each.details['error']['message']}{_REMEDIES}")
            few = {name: each.details[name] for name in _ALWAYS_KEPT if each.details.get(name)}
            if self.selection.compares_candidates and "raw" in each.details:
                few["raw"] = each.details["raw"]
            kept.append([each.score, each.details if self.shaper.details else few])
        return kept

    def _output_rows(self, resume: ResumeFile, scan: _InputScan, summary: Summary) -> Iterator[Values]:
        shaper = replace(self.shaper, fingerprint=summary.fingerprint, as_chats=scan.has_chats)
        for values in self.selection.apply(self._scored_rows(resume, summary), shaper, summary.left_out):
            summary.rows_written += 1
            yield values

    def _scored_rows(self, resume: ResumeFile, summary: Summary) -> Iterator[ScoredRow]:
        for row, result in zip_longest(self._rows(), resume.results()):
            if row is None or result is None or result[0] != zlib.crc32(_content(row)):
                raise DataError("the input changed while it was being scored; run again with --restart")
            scored = [Scored(*each) for each in result[2]]
            for each in scored:
                summary.count(each)
            yield row, scored


def _has_implied_reference(record: Record) -> bool:
    """Tells whether the reference comes from verl's `reward_model`, or from IFEval's columns."""
    if not (columns := record.columns.get("reference")):
        return "reference" in record.fields
    return any(column.startswith("reward_model") for column in columns)


def _without_reference(record: Record) -> Record:
    return replace(
        record, fields={name: value for name, value in record.fields.items() if name != "reference"}
    )


def _content(row: InputRow) -> bytes:
    """Serialises everything that decides the row's scores."""
    return json.dumps([example.pair for example in row.examples], sort_keys=True).encode()


def _grouping(groups: FileGroups | None) -> dict[str, str]:
    return {"groups": groups.digest} if groups else {}


def _batches(
    rows: Iterable[InputRow], start: int, pairs: int, breaks: Container[int] | None
) -> Iterator[tuple[int, list[InputRow]]]:
    """Yields each batch after the place of its first row. With `breaks`, it ends only at one of them."""
    batch, size = [], 0
    for row in islice(rows, start, None):
        batch.append(row)
        size += len(row.examples)
        if size >= pairs and (breaks is None or start + len(batch) in breaks):
            yield start, batch
            start, batch, size = start + len(batch), [], 0
    if batch:
        yield start, batch


def _score(target: BatchingTarget, rows: Sequence[InputRow]) -> Iterable[list[Scored]]:
    if target.is_comparator:
        return map_concurrently(lambda row: _rerank(target, row), rows)
    scored = iter(target.score([example.pair for row in rows for example in row.examples]))
    return [list(islice(scored, len(row.examples))) for row in rows]


def _rerank(target: BatchingTarget, row: InputRow) -> list[Scored]:
    """Sends each candidate with its own prompt, so that one whose prompt differs is refused."""
    pairs = [example.pair for example in row.examples]
    return target.rerank(pairs[0].get("prompt"), pairs)

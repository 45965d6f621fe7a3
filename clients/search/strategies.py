"""The two searches: the best of several whole responses, and a beam search over steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from typing_extensions import Unpack

from rewardserve.clients._encoding import Fields, TurnsLike
from rewardserve.clients.schemas import Options
from rewardserve.clients.search.generators import Generated
from rewardserve.clients.search.scoring import Draft, Scorer, SearchResult, SearchScoring

Steps = tuple[str, ...]


def sample_best(
    scorer: Scorer,
    generate: Callable[[Any], str | Generated],
    prompt: TurnsLike,
    *,
    n: int = 8,
    concurrency: int = 16,
    shared: Fields | None = None,
    **options: Unpack[Options],
) -> SearchResult:
    """Generates `n` responses, scores each while the others are being written, and puts the best first.

    `generate(prompt)` returns one response, and runs on up to `concurrency` threads. `shared` holds pair
    fields that all candidates have, such as `reference`, and `options` go to each scoring call.
    """
    _require_counts(n=n, concurrency=concurrency)

    def write_response() -> Draft:
        response = _as_generated(generate(prompt))
        return Draft(response.text, response.finish_reason)

    scoring = SearchScoring(scorer, prompt, shared, options)
    return scoring.result(scoring.generate_and_score([write_response] * n, concurrency))


def beam_search(
    scorer: Scorer,
    generate: Callable[[Any, Sequence[str]], str | Generated],
    prompt: TurnsLike,
    *,
    beams: int = 2,
    samples: int = 4,
    max_steps: int = 20,
    concurrency: int = 16,
    shared: Fields | None = None,
    **options: Unpack[Options],
) -> SearchResult:
    """Builds responses step by step, going on at each step from the `beams` best so far.

    `generate(prompt, steps)` returns a next step, or an empty string if the response is complete. It is
    called `samples` times for each beam. The search ends when the best of a step have all ended, or after
    `max_steps`. The other arguments are as in `sample_best`.
    """
    _require_counts(beams=beams, samples=samples, max_steps=max_steps, concurrency=concurrency)

    def write_step(steps: Steps) -> Draft | None:
        step = _as_generated(generate(prompt, steps), goes_on=True)
        if step.text.strip():
            return Draft((*steps, step.text), step.finish_reason)
        return Draft(steps, step.finish_reason or "stop") if steps else None

    scoring = SearchScoring(scorer, prompt, shared, options)
    parents: list[Steps] = [()] * beams
    ended: list[Draft] = []
    growing: list[Draft] = []
    for _ in range(max_steps):
        writers = [partial(write_step, steps) for steps in parents for _ in range(samples)]
        if not (drafts := scoring.generate_and_score(writers, concurrency)):
            break
        ended += [draft for draft in drafts if draft.finish_reason]
        growing = [draft for draft in drafts[:beams] if not draft.finish_reason]
        parents = [cast(Steps, draft.content) for draft in growing]
    return scoring.result([*ended, *growing])


def _as_generated(output: object, *, goes_on: bool = False) -> Generated:
    if isinstance(output, str):
        return Generated(output, None if goes_on else "stop")
    if not isinstance(output, Generated):
        raise TypeError(f"the generator must return a string or a Generated, not {type(output).__name__}")
    return output


def _require_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")

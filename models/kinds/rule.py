"""The rule kind, for verifiable rewards: code checks the response against the pair's reference."""

import asyncio
import json
import time
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault, UnavailableError
from rewardserve.models.core.groups import group_key, places_by_key
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.kinds.base.kind import Kind, Reward, reduce_each
from rewardserve.models.rules.answers.degenerate import why_degenerate
from rewardserve.models.rules.base import Case, Rule, Verdict, all_rules
from rewardserve.models.rules.execution.pool import Pool, batch_of, encode
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import reasoning
from rewardserve.models.text.limit import check_characters


@dataclass(frozen=True)
class RuleItem:
    text: str
    case: bytes
    warnings: list[str]
    degenerate: str | None
    """Why the response is to earn nothing, whatever the rule finds."""
    group: Hashable

    def details(self) -> dict[str, Any]:
        return {"tokens": 0, "truncated_tokens": 0, "warnings": list(self.warnings)}


class RuleKind(Kind[Rule, RuleItem]):
    name = "rule"
    Settings = Rule

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        self.reads_fields = self.config.reads_fields
        self._pool = Pool(self.config, resources.processes)
        self.scores_groups = self._pool.identity.get("batches", False)
        self._decided_batch: bytes | None = None
        """A recent batch that the rule decided. If that fails too, the fault is not in a later one."""
        if digest_of(self._pool.identity) != settings.digest:
            self._pool.close()
            raise LoadError(f"the code of {self} has changed since it was prepared; start again")

    @classmethod
    def setting_names(cls) -> list[str]:
        return ["rule", *sorted({name for rule in all_rules().values() for name in rule.names()})]

    @classmethod
    def parse_config(cls, settings: ModelSettings) -> Rule:
        given = dict(settings.kind_settings)
        name = given.pop("rule", None)
        if not isinstance(name, str) or name not in all_rules():
            raise LoadError(
                f"a rule model needs the setting rule: one of {', '.join(all_rules())}, not {name!r}"
            )
        rule = all_rules()[name]
        if message := unknown_keys(given, rule.names(), "setting"):
            raise LoadError(f"for the {name} rule, {message}")
        try:
            return rule(**json.loads(json.dumps(given)))  # Just as its workers will have them.
        except (TypeError, ValueError) as error:
            raise LoadError(f"the {name} rule's settings must be JSON values: {error}") from None

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        for key in ("path", "layout", "revision", "max_length"):
            if getattr(settings, key) is not None:
                raise LoadError(f"a rule model has no checkpoint, so it takes no {key}")
        return replace(settings, digest=_digest_of_code(cls.parse_config(settings)))

    def preprocess(self, pair: Pair, options: Options) -> RuleItem:
        if pair.text is not None:
            raise ItemError("invalid_pair", "a rule needs the response by itself, which text does not give")
        whole, warnings = self.config.reads_whole_response, list[str]()
        if options.reasoning == "strip" or (options.reasoning == "template" and not whole):
            pair, warnings = reasoning.stripped(pair)
        turns = [reasoning.inlined(each)["content"] for each in pair.response if each["role"] == "assistant"]
        text = "\n\n".join(turns) if whole or self.config.reads_every_turn else turns[-1]
        check_characters("the response", len(text), self.settings.max_characters)
        case = encode(Case(text, pair.reference, self.config.extras(pair)))
        degenerate = why_degenerate(self.config, pair, text)
        return RuleItem(text, case, warnings, degenerate, group_key(pair) if self.scores_groups else None)

    async def score(self, items: Sequence[RuleItem], call: Call) -> list[Reward | ItemError]:
        started = time.perf_counter()
        keys = [item.group for item in items] if self.scores_groups else range(len(items))
        groups = list(places_by_key(keys))
        results = await self._check([batch_of(items[at].case for at in places) for places in groups])
        verdicts = {
            at: result if isinstance(result, ItemError) else result[index]
            for places, result in zip(groups, results, strict=True)
            for index, at in enumerate(places)
        }
        call.inference_seconds += time.perf_counter() - started
        return reduce_each(self._reward, items, [verdicts[at] for at in range(len(items))])

    async def probe(self, call: Call) -> None:
        """Does nothing: a worker tried the rule as it started, and no one reference suits every rule."""

    def render(self, item: RuleItem) -> RenderedInput:
        return RenderedInput(item.text, [], item.details())

    def identity(self) -> dict[str, Any]:
        settings = {
            **asdict(self.config),
            "rule": self.config.name,
            **dict.fromkeys(self.config.local_settings),
        }
        versions = {"code": self.settings.digest, "reasoning": reasoning.VERSION}
        return {"kind": self.name, "settings": settings, **versions}

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "settings": {"rule": self.config.name, **asdict(self.config)}}

    def close(self) -> None:
        self._pool.close()
        super().close()

    async def _check(self, batches: Sequence[bytes]) -> list[list[Verdict] | ItemError]:
        """Checks the batches. A crash is held against one only if it recurs while the rule still works."""
        results = await self._pool.check(batches)
        crashed = [at for at, result in enumerate(results) if isinstance(result, ModelFault)]
        for at, result in zip(crashed, await self._pool.check([batches[at] for at in crashed]), strict=True):
            results[at] = result
        # A pass is best, as it has been through the whole rule, with any sandbox.
        outcomes = {
            one[0].outcome: batch
            for batch, one in zip(batches, results, strict=True)
            if isinstance(one, list)
        }
        decided = (
            outcomes[outcome] for outcome in ("passed", "scored", "partial", "wrong") if outcome in outcomes
        )
        self._decided_batch = next(decided, self._decided_batch)
        if any(isinstance(results[at], ModelFault) for at in crashed) and (cause := await self._outage()):
            raise UnavailableError("rule_unavailable", f"{self} has stopped working: {cause}")
        return results

    async def _outage(self) -> str | None:
        """Says why the rule fails whatever it is given, or returns None if it works."""
        if self._decided_batch is not None:
            (result,) = await self._pool.check([self._decided_batch])
            return result.message if isinstance(result, ModelFault) else None
        try:
            digest = await asyncio.to_thread(_digest_of_code, self.config)
        except LoadError as error:
            return str(error)
        return None if digest == self.settings.digest else "its code has changed since it was loaded"

    def _reward(self, item: RuleItem, verdict: Verdict) -> Reward | ItemError:
        if verdict.outcome == "timeout" and self.config.fail_reward is None:
            return ModelFault("rule_timeout", f"{verdict.reason}; set fail_reward to give that a score")
        if verdict.outcome == "declined":
            return ItemError("no_reward", f"{verdict.reason}; set none_reward to give that a score")
        failing = Verdict("wrong", reason=item.degenerate, details=verdict.details)
        if item.degenerate and self._score(verdict) > self._score(failing):  # A penalty stands.
            verdict = failing
        shown = ("outcome", "answer", "reason", "credit")
        found = {key: value for key in shown if (value := getattr(verdict, key)) is not None}
        score = self._score(verdict)
        return Reward(score, score, {**item.details(), **found, **verdict.details})

    def _score(self, verdict: Verdict) -> float:
        if verdict.score is not None:
            return verdict.score
        credit = verdict.credit or float(verdict.outcome == "passed")
        return credit * self.config.pass_reward + (1 - credit) * (self.config.fail_reward or 0)


def _digest_of_code(rule: Rule) -> str:
    """Starts a worker, which tries the rule, and digests the versions that it reports. Raises LoadError."""
    with closing(Pool(rule)) as pool:
        return digest_of(pool.identity)

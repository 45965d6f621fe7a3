"""The interface of every kind of reward model: preprocess each pair, then score the items together."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast

from rewardserve.models.config.settings import COMMON_KEYS, ModelSettings
from rewardserve.models.config.transforms import sigmoid as sigmoid
from rewardserve.models.core.errors import ItemError, LoadError, RequestError, ScoringError
from rewardserve.models.core.options import Options, OptionSet
from rewardserve.models.core.pairs import Pair, PairFields
from rewardserve.models.core.pooling import Pooled, PoolingInput
from rewardserve.models.core.records import Record
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.inputs import Head
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text.batching import Batchable, unbatched

Config = TypeVar("Config")
"""A kind's parsed `Settings`."""
Item = TypeVar("Item")
"""What a kind's `preprocess` makes of one pair."""
T = TypeVar("T")


@dataclass(frozen=True)
class Reward:
    """A kind's result for one pair."""

    score: float
    raw: float
    """The score before anything that could saturate. Ranking and comparing go by this."""
    details: dict[str, Any]


@dataclass(frozen=True)
class Preference:
    """A kind's result for a comparison of two responses."""

    prob_a: float
    details: list[dict[str, Any]]


class Kind(ABC, Generic[Config, Item]):
    """One way of turning pairs into rewards. A subclass needs a `name`, `preprocess` and `score`."""

    name: ClassVar[str]
    """Declaring this registers the class, as a value of the `kind` setting."""
    Settings: ClassVar[type[Record]] = Record
    """Declares the kind's own keys in a model's settings. `self.config` holds their values."""
    OwnOptions: ClassVar[type[OptionSet]] = OptionSet
    """Declares the request options that this kind takes, besides the common ones."""
    OwnFields: ClassVar[type[PairFields]] = PairFields
    """Declares the pair fields that this kind reads, besides the common ones."""
    generates: ClassVar[bool] = False
    """True for a kind that generates text. With local weights, all its work is done in their process."""

    # A kind sets these on its class, or on the instance where they depend on its settings.
    can: tuple[str, ...] = ("score", "rerank", "compare")
    reads_fields: tuple[str, ...] = ()
    """The optional common fields that it reads. An unread `principle` or `context` earns a warning."""
    max_candidates: int | None = None
    """The most responses in one ranking, for a kind that has to take them all in at once."""

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        """Loads the model from settings that have been through `prepare`."""
        self.settings = settings
        self.config = self.parse_config(settings)
        self.resources = resources
        self.takes_options = self.OwnOptions.names()
        self.reads_fields += self.OwnFields.names()
        members = [resources.built.get(name) for name in self.member_names(settings)]
        self.scores_groups: bool = any(member and member.kind.scores_groups for member in members)
        """True if a score depends on the other pairs of its group, which must then be scored with it."""
        self.backbones: list[Backbone] = []
        """The backbones acquired from `resources`. Closing releases them."""
        self.heads: list[tuple[Backbone, Head]] = []
        """The heads loaded so far. Another process names a head by its place in this list."""

    @classmethod
    def setting_names(cls) -> Sequence[str]:
        return cls.Settings.names()

    @classmethod
    def parse_config(cls, settings: ModelSettings) -> Config:
        given = settings.kind_settings
        if message := unknown_keys(given, [*COMMON_KEYS, *cls.setting_names()], "setting"):
            raise LoadError(f"for a {cls.name} model, {message}")
        if missing := cls.Settings.missing(given):
            raise LoadError(f"a {cls.name} model needs the setting {missing[0]}")
        return cast(Config, cls.Settings(**given))

    @classmethod
    def member_names(cls, settings: ModelSettings) -> Sequence[str]:
        """Names the models that this one is made of. They are built first, into `resources.built`."""
        return ()

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        """Checks the settings, and pins whatever could differ between replicas. Loads no weights."""
        cls.parse_config(settings)
        return settings

    def validate_options(self, options: Options) -> None:
        """Raises RequestError unless a call may have these options."""
        for name in options.for_kind:
            if name not in self.takes_options:
                raise RequestError("invalid_option", f"{self} does not take the option {name}")
        self.OwnOptions.pick(options.for_kind)

    def validate_pair(self, pair: Pair) -> None:
        """Raises ItemError for a pair whose score would mean nothing without what this kind cannot read."""
        if "images" not in self.reads_fields and (images := pair.images):
            raise ItemError("unsupported", f"{images[0].where} is an image, and {self} reads only text")
        if pair.token_ids is not None and "token_ids" not in self.reads_fields:
            raise ItemError("invalid_pair", f"{self} cannot take token_ids; send a prompt and a response")
        if pair.for_kind:
            self.OwnFields.pick(pair.for_kind)

    def refusal(self, action: str) -> RequestError:
        return RequestError("unsupported", f"{self} cannot {action}; it can {' and '.join(self.can)}")

    @abstractmethod
    def preprocess(self, pair: Pair, options: Options) -> Item:
        """Checks and tokenizes one pair, on any thread, without running the model. Raises ItemError."""

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[Item]:
        """Preprocesses one pair. A kind overrides this to share calls to the tokenizer with other pairs."""
        return unbatched(self.preprocess, pair, options)

    def compact(self, item: Item) -> int:
        """Frees what only `render` needs of an item that has long to wait. Returns about the bytes left.

        A kind whose items are no larger than their pairs need not count them.
        """
        return 0

    async def score(self, items: Sequence[Item], call: Call) -> Sequence[Reward | ItemError]:
        """Returns one result for each item. Only a kind that leaves `score` out of `can` does without it."""
        raise self.refusal("score")

    async def rank(self, items: Sequence[Item], call: Call) -> Sequence[Reward | ItemError]:
        """Returns one result for each of the candidate responses to one prompt."""
        return await self.score(items, call)

    async def compare(self, a: Item, b: Item, call: Call) -> Preference:
        """Returns the Bradley-Terry probability that `a` is better. Raises ScoringError if a side fails."""
        first, second = all_or_raise(await self.rank([a, b], call))
        return Preference(sigmoid(first.raw - second.raw), [first.details, second.details])

    async def pool(self, inputs: Sequence[PoolingInput], call: Call) -> list[Pooled]:
        """Gives the head's own outputs, for other servers' routes. Raises ScoringError if an input fails."""
        raise RequestError("unsupported", f"{self} has no head that can be read by itself; send it pairs")

    async def probe(self, call: Call) -> None:
        """Does a little real work, to show at the start that the model can. Raises RewardError."""
        pairs = [Pair.parse(("Hi", response)) for response in ("Hi", "No")]
        a, b = all_or_raise(await call.tokenize(lambda pair: self.preprocess(pair, call.options), pairs))
        if "score" in self.can:
            all_or_raise(await self.score([a], call))
        elif "compare" in self.can:
            await self.compare(a, b, call)
        else:
            all_or_raise(await self.rank([a, b], call))

    def render(self, item: Item) -> RenderedInput:
        """Returns the exact input that the model would read."""
        raise RequestError("unsupported", f"a {self.name} model has no single input to render")

    async def render_all(self, items: Sequence[Item], call: Call) -> Sequence[RenderedInput | ItemError]:
        return [self.render(item) for item in items]

    def identity(self) -> dict[str, Any]:
        """Returns all that decides this model's scores, as JSON. The fingerprint is made from it."""
        return {"kind": self.name, "settings": asdict(cast(Any, self.config))}

    def describe(self) -> dict[str, Any]:
        """Returns what `/models` shows of this model."""
        relative = {"scores_groups": True} if self.scores_groups else {}
        return {"kind": self.name, "settings": asdict(cast(Any, self.config)), **relative, "notes": []}

    def __str__(self) -> str:
        return f"the {self.name} model {self.settings.name}"

    def close(self) -> None:
        self.resources.built.pop(self.settings.name, None)
        self.heads.clear()
        while self.backbones:
            self.resources.release(self.backbones.pop())


def all_or_raise(results: Sequence[T | ItemError]) -> list[T]:
    """Returns the results, or raises a ScoringError that lists every failed item."""
    if errors := {index: each for index, each in enumerate(results) if isinstance(each, ItemError)}:
        raise ScoringError(errors)
    return cast("list[T]", list(results))


async def run_valid(
    run: Callable[[Sequence[Item], Call], Awaitable[Sequence[T | ItemError]]],
    items: Sequence[Item | ItemError],
    call: Call,
) -> list[T | ItemError]:
    """Runs the items that are not errors, and leaves the errors in their places."""
    fresh = iter(await run([item for item in items if not isinstance(item, ItemError)], call))
    return [item if isinstance(item, ItemError) else next(fresh) for item in items]


def reduce_each(
    reduce: Callable[[Item, T], Reward | ItemError], items: Sequence[Item], outputs: Sequence[T | ItemError]
) -> list[Reward | ItemError]:
    """Turns each item's output into its reward, and leaves the errors in their places."""
    return [
        output if isinstance(output, ItemError) else reduce(item, output)
        for item, output in zip(items, outputs, strict=True)
    ]

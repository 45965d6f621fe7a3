"""Reward functions for TRL's GRPOTrainer and RLOOTrainer."""

import re
import secrets
import sys
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from functools import cache, partial
from importlib import import_module
from typing import Any, Generic, TypeVar

from typing_extensions import Unpack

from rewardserve.clients._internal import reasoning
from rewardserve.clients._internal.gathering import score_across_processes
from rewardserve.clients._internal.settings import addresses
from rewardserve.clients.client import AsyncRewardClient, ClientSettings, RewardClient
from rewardserve.clients.columns import Columns, check_columns, fields_in, with_fields
from rewardserve.clients.rollouts import CLIENT_DEFAULTS, refuse_partial_groups, warn_of_failures
from rewardserve.clients.schemas import MAX_RUN_CHARACTERS, Options, ScoreReply, group_of

__all__ = ["AsyncRewardFunction", "RewardFunction"]

_DEFAULT_COLUMNS = ("reference", "task")
_EVAL_SUFFIX = "/eval"

Client = TypeVar("Client", RewardClient, AsyncRewardClient)


class _BaseRewardFunction(Generic[Client]):
    _client_type: type[Client]

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        name: str = "rewardserve",
        columns: Columns | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        prefill: str = "",
        token_ids: bool = False,
        gather_groups: bool = False,
        **client_settings: Unpack[ClientSettings],
    ) -> None:
        """Creates the function and its client, which is kept as `client`.

        Args:
            url: The server's URL, as `RewardClient` takes it.
            name: The function's name in TRL's log.
            columns: The data set's column for each pair field, as in `{"reference": "solution"}`.
                None keeps a field from being sent.
            eos_token_id: Stop tokens besides the trainer's own. A completion without one is unfinished.
            prefill: The mark with which the chat template opens each completion, such as `<think>`. It is
                needed only with a trainer that does not reveal its tokenizer.
            token_ids: Send the ids of each prompt and completion, for a model with the policy's tokenizer.
            gather_groups: Join a prompt's completions from all processes, for a model that grades them
                against each other. Only `RewardFunction` can.
            client_settings: Any other arguments of `RewardClient`, such as `api_key` and `truncation`.
        """
        if gather_groups and self._client_type is not RewardClient:
            raise ValueError("gather_groups needs RewardFunction, as processes must exchange data in order")
        self.__name__ = name
        self._gathers_groups = gather_groups
        self._columns: Columns = dict(columns or {})
        check_columns(self._columns)
        self._sends_ids: bool = token_ids
        self._eos_ids: list[int] = (
            [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or [])
        )
        self._prefill = prefill
        self.client: Client = self._client_type(url, **(CLIENT_DEFAULTS | client_settings))
        self._run: str | None = client_settings.get("run") or addresses(url)[0].options.get("run")

    def _pairs(
        self, prompts: Sequence[Any], completions: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        batch = secrets.token_hex(4)  # Several processes call at each step.
        trainer, count = _trainer(kwargs), len(prompts)
        tools = _tools(trainer, count)
        marked_prompts, responses = self._with_marks(prompts, completions, kwargs)
        pairs = [
            {"prompt": marked_prompts[at], "response": responses[at], "id": f"{batch}-{at}"}
            | {"group": group_of(prompts[at])}
            | ({"tools": tools[at]} if tools[at] else {})
            for at in range(count)
        ]
        if stops := self._eos_ids + list(getattr(trainer, "eos_token_ids", ())):
            for pair, ids in zip(pairs, kwargs["completion_ids"], strict=True):
                pair["finished"] = len(ids) > 0 and ids[-1] in stops
        rows = self._row_fields(count, kwargs)
        for at, ids in enumerate(kwargs["completion_ids"] if self._sends_ids else ()):
            rows[at]["token_ids"] = _prompt_ids(prompts[at], tools[at], trainer) + list(ids)
        return list(map(with_fields, pairs, rows))

    def _with_marks(
        self, prompts: Sequence[Any], completions: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        """Restores the marks of reasoning in each completion that TRL has only decoded, and not parsed."""
        trainer = _trainer(kwargs)
        processor = getattr(trainer, "processing_class", None)
        tokenizer = getattr(processor, "tokenizer", processor)
        new_prompts, new_completions, opening = list(prompts), list(completions), ""
        for at, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            if at == 0 or prompt != prompts[at - 1]:
                opening = _opening(prompt, trainer) or self._prefill
            if (text := _bare_text(completion)) is None:
                continue
            if tokenizer is None:
                text = reasoning.begun(opening, text)
            elif _is_only_decoded(text, ids := kwargs["completion_ids"][at], tokenizer):
                text = reasoning.restored(tokenizer, opening, ids, text)
            if isinstance(prompt, str):  # A model that reads the two joined must see the mark once.
                new_prompts[at] = prompt.removesuffix(opening)
            new_completions[at] = (
                text if isinstance(completion, str) else [{**completion[0], "content": text}]
            )
        return new_prompts, new_completions

    def _row_fields(self, count: int, kwargs: Mapping[str, Any]) -> list[dict[str, Any]]:
        columns = {**{name: name for name in _DEFAULT_COLUMNS if name in kwargs}, **self._columns}
        lists = {name: values for name, values in kwargs.items() if _is_column(values, count)}
        return [fields_in({name: lists[name][at] for name in lists}, columns) for at in range(count)]

    def _options(self, kwargs: Mapping[str, Any]) -> Options:
        state, policy = kwargs.get("trainer_state"), getattr(_trainer(kwargs), "model", None)
        options: Options = {} if state is None else {"step": state.global_step}
        if self._run and not getattr(policy, "training", True):
            options["run"] = self._run[: MAX_RUN_CHARACTERS - len(_EVAL_SUFFIX)] + _EVAL_SUFFIX
        return options

    def _log(self, pairs: Sequence[dict[str, Any]], reply: ScoreReply, kwargs: Mapping[str, Any]) -> None:
        warn_of_failures(reply)
        if log_extra := kwargs.get("log_extra"):
            log_extra(f"{self.__name__}/id", [pair["id"] for pair in pairs])
        if not (log_metric := kwargs.get("log_metric")):
            return
        with_components = _ranks_may_log_different_metrics(_trainer(kwargs))
        # One value for each item, so that TRL's mean over processes weighs them alike.
        for details in reply.details:
            log_metric(f"rewards/{self.__name__}/truncated", float(details.truncated_tokens > 0))
            log_metric(f"rewards/{self.__name__}/failed", float(details.error is not None))
            for component, score in getattr(details, "components", {}).items() if with_components else ():
                log_metric(f"rewards/{self.__name__}/components/{component}", score)


class RewardFunction(_BaseRewardFunction[RewardClient]):
    """A reward function that scores on a rewardserve server. Pass it to the trainer as `reward_funcs`."""

    _client_type = RewardClient

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **kwargs: Any
    ) -> list[float | None]:
        """Scores the completions. In `kwargs`, TRL passes the data set's columns and its own state."""
        pairs = self._pairs(prompts, completions, kwargs)
        trainer, score = _trainer(kwargs), partial(self.client.score, **self._options(kwargs))
        if self._gathers_groups and len(pairs) % (size := _group_size(trainer)):
            gather = import_module("accelerate.utils").gather_object
            start = trainer.accelerator.process_index * len(pairs)
            everyones, share = _grouped(gather(pairs), size), range(start, start + len(pairs))
            reply = score_across_processes(score, everyones, share, size, gather)
        else:
            reply = score(_grouped(pairs, _group_size(trainer)))
            _require_whole_groups(reply, trainer)
        self._log(pairs, reply, kwargs)
        return list(reply.scores)


class AsyncRewardFunction(_BaseRewardFunction[AsyncRewardClient]):
    """A `RewardFunction` that TRL awaits together with its other asynchronous reward functions."""

    _client_type = AsyncRewardClient

    async def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **kwargs: Any
    ) -> list[float | None]:
        """Scores the completions, like `RewardFunction`."""
        pairs = self._pairs(prompts, completions, kwargs)
        trainer = _trainer(kwargs)
        reply = await self.client.score(_grouped(pairs, _group_size(trainer)), **self._options(kwargs))
        _require_whole_groups(reply, trainer)
        self._log(pairs, reply, kwargs)
        return list(reply.scores)


def _trainer(kwargs: Mapping[str, Any]) -> Any:
    """Finds the trainer behind a bound method, since TRL passes neither its stop tokens nor its mode."""
    return getattr(kwargs.get("log_metric"), "__self__", None)


def _group_size(trainer: Any) -> int:
    size = getattr(trainer, "num_generations", 1)
    is_training = getattr(getattr(trainer, "model", None), "training", True)
    return size if is_training else getattr(trainer, "num_generations_eval", size)


def _grouped(pairs: list[dict[str, Any]], size: int) -> list[dict[str, Any]]:
    """Names the groups as TRL forms them, since two rows of a batch can have the same prompt."""
    if size == 1 or len(pairs) % size:
        return pairs
    grouped, seen = [], Counter[str]()
    for start in range(0, len(pairs), size):
        name = pairs[start]["group"]
        group = f"{name}-{seen[name]}" if seen[name] else name
        grouped += [{**pair, "group": group} for pair in pairs[start : start + size]]
        seen[name] += 1
    return grouped


def _require_whole_groups(reply: ScoreReply, trainer: Any) -> None:
    """TRL gives each process an equal run of the step's completions, which may end inside a group."""
    if (count := len(reply.scores)) % (size := _group_size(trainer)):
        advice = "use RewardFunction with gather_groups=True"
        refuse_partial_groups(reply, f"this process has {count} completions from groups of {size}; {advice}")


def _opening(prompt: Any, trainer: Any) -> str:
    """Finds the mark with which a prompt opens reasoning, by writing the prompt as the trainer did."""
    if isinstance(prompt, str):
        return reasoning.opened_by(prompt)
    if getattr(trainer, "processing_class", None) is None:
        return ""
    return reasoning.opened_by(_templated(prompt, None, trainer))


def _templated(prompt: Any, tools: Any, trainer: Any) -> str:
    settings = {
        "chat_template": getattr(trainer, "chat_template", None),
        **({"tools": tools} if tools else {}),
        **(getattr(trainer, "chat_template_kwargs", None) or {}),
    }
    write = trainer.processing_class.apply_chat_template
    return str(write(prompt, tokenize=False, add_generation_prompt=True, **settings))


def _prompt_ids(prompt: Any, tools: Any, trainer: Any) -> list[int]:
    """Tokenizes a prompt as the trainer did, since TRL passes only the completion's ids."""
    if (processor := getattr(trainer, "processing_class", None)) is None:
        raise ValueError("token_ids needs the trainer's tokenizer, which this trainer does not reveal")
    is_plain = isinstance(prompt, str)
    text = prompt if is_plain else _templated(prompt, tools, trainer)
    return list(getattr(processor, "tokenizer", processor)(text, add_special_tokens=is_plain)["input_ids"])


def _tools(trainer: Any, count: int) -> list[list[Any]]:
    """Gives the definitions of the tools that the trainer offered with each prompt."""
    if not getattr(trainer, "tools", None):
        return [[]] * count
    schema = cache(import_module("transformers.utils").get_json_schema)
    environments = getattr(trainer, "_batch_environments", None)
    offered = [trainer._env_tools[name] for name in environments] if environments else [trainer.tools] * count
    return [[schema(tool) if callable(tool) else tool for tool in tools] for tools in offered]


def _is_column(values: Any, count: int) -> bool:
    return isinstance(values, Sized) and not isinstance(values, str | Mapping) and len(values) == count


def _bare_text(completion: Any) -> str | None:
    """Gives a completion's text, unless it has more, such as `reasoning_content` or further turns."""
    if isinstance(completion, list) and len(completion) == 1:
        has_more = any(value for name, value in completion[0].items() if name not in ("role", "content"))
        completion = None if has_more else completion[0].get("content")
    return completion if isinstance(completion, str) else None


def _is_only_decoded(text: str, ids: Sequence[int], tokenizer: Any) -> bool:
    return bool(tokenizer.decode(ids, skip_special_tokens=True).strip() == text.strip())


def _ranks_may_log_different_metrics(trainer: object) -> bool:
    """Guards against a hang in TRL 1.0, which gathers each rank's metrics. Items may lack a component."""
    processes = getattr(getattr(trainer, "accelerator", None), "num_processes", 1)
    version = re.findall(r"\d+", getattr(sys.modules.get("trl"), "__version__", ""))
    return processes == 1 or [*map(int, version[:2])] >= [1, 20]

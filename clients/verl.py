"""Adapters for verl: `RewardManager`, and `compute_score` for runs that keep one of verl's own managers."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from typing_extensions import Unpack

from rewardserve.clients._internal import reasoning
from rewardserve.clients._internal.gathering import Gatherer
from rewardserve.clients.client import AsyncRewardClient, ClientSettings
from rewardserve.clients.columns import (
    PAIR_FIELDS,
    Columns,
    check_columns,
    fields_in,
    given_fields,
    with_fields,
)
from rewardserve.clients.errors import ClientError
from rewardserve.clients.rollouts import (
    CLIENT_DEFAULTS,
    cell,
    id_of,
    refuse_partial_groups,
    task_of,
    warn_of_failures,
)
from rewardserve.clients.schemas import Details, Options, ScoreReply, group_of

__all__ = ["compute_score"]

_PROMPT_END_TOKENS = 32
_GROUP_TIMEOUT_SECONDS = 1800.0
_MOST_WAITING_ROLLOUTS = 100_000


async def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    url: str | Sequence[str] | None = None,
    prompt_key: str = "raw_prompt",
    prefill: str = "",
    columns: Columns | None = None,
    reward_router_address: object = None,
    reward_model_tokenizer: object = None,
    **client_settings: Unpack[ClientSettings],
) -> dict[str, float]:
    """Scores one rollout, and gives its `score` with the flags `truncated` and `failed`.

    The prompt is read from `extra_info[prompt_key]`. `prefill` is the mark with which the policy's chat
    template opens each response, such as `<think>`. `columns` gives the key in `extra_info` for other pair
    fields. Set these, `url` and any other arguments of `RewardClient` in verl's `reward_kwargs`.
    """
    extra_info = extra_info or {}
    if (prompt := extra_info.get(prompt_key)) is None:
        raise ValueError(
            f"verl passes no prompt, and extra_info has no {prompt_key!r} (it has: {', '.join(extra_info)}); "
            "set prompt_key to the key that holds it, or use rewardserve.clients.verl.RewardManager"
        )
    opening = reasoning.opened_by(prompt) if isinstance(prompt, str) else ""
    pair = {
        "prompt": prompt.removesuffix(opening) if opening else prompt,
        "response": reasoning.begun(opening or prefill, solution_str),
        "reference": cell(ground_truth),
        "task": task_of(data_source),
        "group": group_of(prompt),
        "id": id_of(extra_info.get("index")),
    }
    check_columns(columns := columns or {})
    pair = with_fields(pair, fields_in(extra_info, columns))
    return await _score(_client({"url": url, **client_settings}), pair, extra_info.get("max_global_steps"))


class _Manager:
    """A verl reward manager.

    `reward.reward_kwargs` holds the client's arguments, and `columns`, `token_ids`, `group_tasks` and
    `group_timeout`. A rollout whose `data_source` is in `group_tasks` is scored with the rest of its group.
    """

    tokenizer: Any

    def __init__(self, config: Any, tokenizer: Any, compute_score: object = None, **_: object) -> None:
        super().__init__(config, tokenizer, compute_score)  # type: ignore[call-arg]
        settings = dict(config.reward.get("reward_kwargs") or {})
        self._columns = dict(settings.pop("columns", None) or {})
        self._sends_ids = settings.pop("token_ids", False)
        tasks = settings.pop("group_tasks", None) or ()
        self._group_tasks = {tasks} if isinstance(tasks, str) else {*map(task_of, tasks)}
        self._group_timeout = settings.pop("group_timeout", _GROUP_TIMEOUT_SECONDS)
        check_columns(self._columns)
        self._client = _client(settings)
        if self._group_tasks:
            self._groups = _shared_group_scorer(_as_json(settings), config.actor_rollout_ref.rollout.n)

    async def run_single(self, data: Any) -> dict[str, Any]:
        """Scores the rollout in a `DataProto`, and gives `reward_score` and `reward_extra_info`."""
        item = data[-1:][0]  # As verl's own managers do, where a rollout has several sequences.
        row, ids = item.non_tensor_batch, _response_ids(item)
        if "raw_prompt" not in row:
            raise ValueError("the sample has no raw_prompt; set data.return_raw_chat=True")
        response = await asyncio.to_thread(self._decode, _padded_prompt(item)[-_PROMPT_END_TOKENS:], ids)
        uid, session = id_of(row.get("uid")), row.get("session_id")
        pair = {
            "prompt": row["raw_prompt"],
            "response": response,
            "reference": cell((row.get("reward_model") or {}).get("ground_truth")),
            "task": task_of(row.get("data_source")),
            "finished": self._ends_with_special_token(ids),
            "group": group_of(row["raw_prompt"]) if uid is None else uid,
            "id": uid if uid is None or session is None else f"{uid}_{session}",
        }
        fields = self._fields(row) | ({"token_ids": _prompt_ids(item) + ids} if self._sends_ids else {})
        step = row.get("global_steps", (row.get("tool_extra_fields") or {}).get("max_global_steps"))
        if pair["task"] in self._group_tasks:
            result = await self._groups.score.remote(with_fields(pair, fields), step, self._group_timeout)
        else:
            result = await _score(self._client, with_fields(pair, fields), step)
        return {"reward_score": result["score"], "reward_extra_info": result}

    def _fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Looks wherever verl's data sets keep a row's values, and then in what the agent loop added."""
        nested = (row.get(name) or {} for name in ("extra_info", "reward_model"))
        values = {name: value for each in (row, *nested) for name, value in each.items()}
        added = given_fields((row.get("tool_extra_fields") or {}).get(PAIR_FIELDS))
        return fields_in(values, self._columns) | added

    def _decode(self, end_of_prompt: list[int], ids: list[int]) -> str:
        opening = reasoning.opened_by(self.tokenizer.decode(end_of_prompt, skip_special_tokens=False))
        decoded = self.tokenizer.decode(ids, skip_special_tokens=True)
        return reasoning.restored(self.tokenizer, opening, ids, decoded)

    def _ends_with_special_token(self, ids: list[int]) -> bool:
        bare, whole = (self.tokenizer.decode(ids[-1:], skip_special_tokens=skip) for skip in (True, False))
        return bool(bare != whole)


class _GroupScorer:
    """Scores each rollout with the others of its group. All of verl's reward workers share one."""

    def __init__(self, settings: str, size: int) -> None:
        self._client, self._size = _client_for(settings), size
        self._gatherer = Gatherer(self._score_group, size)

    async def score(self, pair: dict[str, Any], step: Any, seconds: float) -> dict[str, float]:
        try:
            return await self._gatherer.add(pair["group"], (pair, step), seconds)
        except asyncio.TimeoutError:
            raise ClientError(
                f"a group of {pair.get('task')!r} did not get its {self._size} rollouts within {seconds} s "
                "(group_timeout). Validation rows need a data_source outside group_tasks, and "
                "reward.num_workers must be high enough, as each holds at most 1,000 rollouts"
            ) from None

    async def _score_group(self, rollouts: list[tuple[dict[str, Any], Any]]) -> list[dict[str, float]]:
        pairs, steps = zip(*rollouts, strict=True)
        return _results(await self._client.score(pairs, **_options(steps[-1])))


def _shared_group_scorer(settings: str, size: int) -> Any:
    """Starts or finds an actor on verl's own cluster, since verl gives each rollout to a random worker."""
    import ray

    actor = ray.remote(_GroupScorer)
    options = {"get_if_exists": True, "num_cpus": 0, "max_concurrency": _MOST_WAITING_ROLLOUTS}
    return actor.options(name="rewardserve_groups", **options).remote(settings, size)


def __getattr__(name: str) -> type:
    """Makes `RewardManager` on first use, because its base class imports verl, torch and Ray."""
    if name != "RewardManager":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    base = import_module("verl.experimental.reward_loop.reward_manager.base").RewardManagerBase
    members = {"__module__": __name__, "__doc__": _Manager.__doc__}
    manager = globals()[name] = type(base)(name, (_Manager, base), members)
    return manager  # type: ignore[no-any-return]


def _padded_prompt(item: Any) -> list[int]:
    """Gives the ids to the prompt's end. verl pads on the right if it states a length, else on the left."""
    if (prompt := item.batch.get("prompts", None)) is None:
        return []
    return list(prompt[: item.non_tensor_batch.get("prompt_len")].tolist())


def _prompt_ids(item: Any) -> list[int]:
    if not (ids := _padded_prompt(item)):
        raise ValueError("token_ids needs the prompt's ids, and the sample has none")
    return ids[len(ids) - int(item.batch["attention_mask"][: len(ids)].sum()) :]


def _response_ids(item: Any) -> list[int]:
    responses = item.batch["responses"]
    if (length := item.non_tensor_batch.get("response_len")) is None:
        length = item.batch["attention_mask"][-len(responses) :].sum()
    return list(responses[: int(length)].tolist())


async def _score(client: AsyncRewardClient, pair: dict[str, Any], step: Any) -> dict[str, float]:
    reply = await client.score([pair], **_options(step))
    advice = "use RewardManager, and list the row's data_source in its group_tasks"
    refuse_partial_groups(reply, f"verl sends each rollout by itself; {advice}")
    return _results(reply)[0]


def _options(step: Any) -> Options:
    return {} if step is None or step < 0 else {"step": int(step)}


def _results(reply: ScoreReply) -> list[dict[str, float]]:
    warn_of_failures(reply)
    return list(map(_result, reply.scores, reply.details))


def _result(score: float | None, details: Details) -> dict[str, float]:
    """The keys never vary, because verl needs the same ones from every sample."""
    if score is None:
        raise ClientError(f"verl cannot use a null reward, so set on_error to a number: {details.error}")
    return {
        "score": score,
        "truncated": float(details.truncated_tokens > 0),
        "failed": float(details.error is not None),
    }


def _client(settings: Mapping[str, Any]) -> AsyncRewardClient:
    """Gives one client for each choice of settings, so that calls are merged and share a fingerprint."""
    if settings.get("on_error", "fail") is None:
        raise ValueError("verl cannot use a null reward; set on_error to a number, or to fail")
    return _client_for(_as_json(settings))


def _as_json(settings: Mapping[str, Any]) -> str:
    return json.dumps({"url": None, **settings}, sort_keys=True, default=_plain)


@cache
def _client_for(settings: str) -> AsyncRewardClient:
    return AsyncRewardClient(**{**CLIENT_DEFAULTS, **json.loads(settings)})


def _plain(config: Mapping[str, Any] | Sequence[Any]) -> object:
    """Converts OmegaConf's containers, which are neither dicts nor lists."""
    return dict(config) if isinstance(config, Mapping) else list(config)

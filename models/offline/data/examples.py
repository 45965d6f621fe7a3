"""Turns a row of a file into the pairs to score, one for each of its responses."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.images import Image
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.rubrics import lists_criteria
from rewardserve.models.offline.data.conversations import ends_with_response
from rewardserve.models.offline.data.messages import is_chat
from rewardserve.models.offline.data.pair_fields import (
    RESPONSE_COLUMNS,
    RESPONSE_FIELDS,
    SHARED_FIELDS,
)
from rewardserve.models.offline.data.record import DataError, Record
from rewardserve.models.offline.data.writing import to_json

_RESPONSE_FORMS = (["response"], ["responses"], ["chosen", "rejected"])
_FORMS_IN_WORDS = "prompt with response, responses, steps, or chosen and rejected; or messages"
_ERRORS_SHOWN = 5


@dataclass(frozen=True)
class Example:
    """A pair to score, and where in the file it came from."""

    pair: dict[str, Any]
    group: str
    """A key shared by all the responses to one prompt, whether or not they stood in one row."""
    where: str
    field: str = "response"
    """The field that held the response: `response`, `responses`, `chosen` or `rejected`."""


def conditions_of(pair: Mapping[str, Any]) -> tuple[str | None, ...]:
    """Returns the context, the principle and the rubric. Responses are compared only if they share all."""
    rubric = to_json(pair["rubric"]) if "rubric" in pair else None
    return pair.get("context"), pair.get("principle"), rubric


def candidate_set_key(example: Example, row: Mapping[str, Any]) -> str:
    """Returns a key shared by the single-response rows that are compared with each other."""
    return json.dumps([example.group, *conditions_of(example.pair), str(row.get("group"))])


def read_examples(records: Iterable[Record]) -> list[Example]:
    return [example for record in records for example in examples_of(record.fields, record.where)]


def examples_of(row: Mapping[str, Any], where: str, *, or_ids: bool = False) -> list[Example]:
    """Returns an example for each response of a row, which is given by its canonical fields.

    With `or_ids`, for a command that needs no text, a row without a response may have `token_ids`.
    """
    given = {name: value for name, value in row.items() if value is not None}
    # An empty field counts as absent, as it must in CSV.
    shared = {name: given[name] for name in SHARED_FIELDS if given.get(name, "") != ""}
    if not lists_criteria(shared.get("rubric")):
        shared.pop("rubric", None)
    if not isinstance(shared.get("context", ""), str):  # Some data sets keep their conversations there.
        del shared["context"]
    if "metadata" in given:
        shared["metadata"] = json.loads(to_json(given["metadata"]))
    if "responses" not in given and "chosen" not in given:
        shared |= {name: given[name] for name in RESPONSE_FIELDS if name in given}
    if or_ids and "token_ids" in given and not given.keys() & {"messages", "steps", *RESPONSE_COLUMNS}:
        shared.pop("tools", None)  # The ids have them already.
        return [_example({"token_ids": given["token_ids"], **shared}, where, prompt=given.get("prompt"))]
    if "steps" in given and not any(name in given for form in _RESPONSE_FORMS for name in form):
        return [_example({"prompt": _prompt(given, where), "steps": given["steps"], **shared}, where)]
    responses = _responses(given, where)
    if not responses:
        return [_example({"messages": given["messages"], **shared}, where)]
    return [
        _example({**_pair(given, response, where), **own}, f"{where}, {name}", name.partition("[")[0])
        for (name, response), own in zip(
            responses.items(), _for_each(shared, len(responses), where), strict=True
        )
    ]


def failed_examples(examples: Sequence[Example], errors: Mapping[int, object]) -> DataError:
    """Builds one error that names the rows of the first few failures. `errors` is keyed by index."""
    lines = [f"{examples[index].where}: {error}" for index, error in errors.items()]
    more = [f"and {len(lines) - _ERRORS_SHOWN} more"] if len(lines) > _ERRORS_SHOWN else []
    return DataError("\n".join(lines[:_ERRORS_SHOWN] + more))


def _for_each(shared: dict[str, Any], count: int, where: str) -> list[dict[str, Any]]:
    """Returns the other fields of each response. `finished` may be a list, with an entry for each."""
    if not isinstance(finished := shared.get("finished"), list):
        return [shared] * count
    if len(finished) != count:
        raise DataError(f"{where} has {count} response(s) but {len(finished)} in finished")
    return [{**shared, "finished": each} for each in finished]


def _responses(row: dict[str, Any], where: str) -> dict[str, Any]:
    """Returns the responses by field name, or none for a row that is one whole conversation."""
    names = [name for form in _RESPONSE_FORMS for name in form if name in row]
    if not names and "messages" in row:
        return {}
    if names not in _RESPONSE_FORMS:
        raise DataError(
            f"{where}: a row needs {_FORMS_IN_WORDS}. This one has {', '.join(row) or 'no fields'}. "
            "Other names can be mapped, as in --columns prompt=NAME,response=NAME"
        )
    responses = {}
    for name in names:
        if not is_listed(row, name):
            responses[name] = row[name]
        elif isinstance(row[name], list) and row[name]:
            responses |= {f"{name}[{index}]": response for index, response in enumerate(row[name])}
        else:
            raise DataError(f"{where}: {name} must be a list that is not empty")
    return responses


def is_listed(row: Mapping[str, Any], name: str) -> bool:
    """Tells whether a field holds several responses, as chosen and rejected do in some benchmarks."""
    value = row.get(name)
    return name == "responses" or (name != "response" and isinstance(value, list) and not is_chat(value))


def _pair(row: dict[str, Any], response: Any, where: str) -> dict[str, Any]:
    if _is_whole_conversation(response):
        return {"messages": response}
    if "prompt" in row and "messages" in row:
        raise DataError(f"{where} has both prompt and messages; keep the one that the responses answer")
    return {"prompt": _prompt(row, where), "response": response}


def _prompt(row: dict[str, Any], where: str) -> Any:
    if "prompt" not in row and ends_with_response(row.get("messages")):
        raise DataError(
            f"{where}: its messages end with an answer, and it has another beside them. Remove the one that "
            "is not to be scored, or give --columns prompt=messages if the second follows the first"
        )
    return row.get("prompt", row.get("messages"))


def _is_whole_conversation(response: Any) -> bool:
    """Detects a response that repeats the prompt's turns, as in many preference sets."""
    first = response[0] if isinstance(response, list) and response else None
    return isinstance(first, dict) and first.get("role") in ("system", "developer", "user")


def _example(pair: dict[str, Any], where: str, field: str = "response", prompt: Any = None) -> Example:
    """Checks the pair. `prompt` tells which pairs of token ids belong together, as they do not show it."""
    try:
        parsed = Pair.parse(pair)
    except ItemError as error:
        raise DataError(f"{where}: {error}") from None
    group = json.dumps([prompt or parsed.prompt, parsed.tools], sort_keys=True, default=_image_digest)
    return Example(pair, group, where, field)


def _image_digest(image: Image) -> str:
    return hashlib.sha256(image.file).hexdigest()

"""Encodes a caller's values as JSON. Each pair is encoded once, however often it is split or retried."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

TurnsLike = str | Sequence[Mapping[str, Any]]
Fields = Mapping[str, Any]
PairLike = tuple[TurnsLike, TurnsLike] | Fields
CandidateLike = str | Fields


class EncodedPair(NamedTuple):
    """A pair's JSON, and the group that it should be sent with."""

    text: str
    """The JSON is ASCII, so its length is its size in bytes."""
    group: int
    """A hash of the group or prompt. A collision only keeps two groups together."""


def _jsonable(value: Any) -> Any:
    """Converts the values that `json` cannot encode, such as NumPy's and torch's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


def native(value: Any) -> Any:
    """Converts an array or tensor to Python's own types, and leaves any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_jsonable).encode
canonical = json.JSONEncoder(sort_keys=True, default=_jsonable).encode


def encode_pairs(pairs: Iterable[PairLike]) -> list[EncodedPair]:
    if type(pairs) is not list and isinstance(pairs, str | Mapping):
        raise TypeError("pairs must be a list of pairs, not one pair")
    encoded = []
    for index, pair in enumerate(pairs):
        if type(pair) is tuple and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str:
            # The encoder is several times as fast on a string as on an object that holds it.
            text = f'{{"prompt":{encode(pair[0])},"response":{encode(pair[1])}}}'
            encoded.append(EncodedPair(text, hash(pair[0])))
            continue
        fields = _fields(index, pair)
        try:
            text = encode(fields)
            encoded.append(EncodedPair(text, _group(fields, text)))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"pairs[{index}] cannot be sent: {error}") from None
    return encoded


def _fields(index: int, pair: object) -> Fields:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        return {"prompt": pair[0], "response": pair[1]}
    if isinstance(pair, Mapping):
        return pair
    raise TypeError(f"pairs[{index}] must be (prompt, response) or a mapping, not {pair!r:.60}")


def _group(fields: Fields, text: str) -> int:
    if (group := fields.get("group")) is not None:
        return hash(("group", canonical(group)))
    prompt = fields.get("prompt")
    if prompt is None and isinstance(messages := fields.get("messages"), list | tuple):
        prompt = [*dropwhile(_is_tool_result, reversed(messages))][:0:-1]  # All before the last turn.
    if prompt is None:
        return hash(text)
    return hash(_words_of(prompt))


def _is_tool_result(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "tool"


def _words_of(turns: Any) -> str:
    """Returns a prompt's content, which is the same whether it is given as text, messages or parts."""
    if isinstance(turns, str):
        return turns
    if isinstance(turns := native(turns), list | tuple):
        return "".join(map(_words_of, turns))
    if isinstance(turns, Mapping) and "role" in turns:
        return _words_of("" if turns.get("content") is None else turns["content"])
    if isinstance(turns, Mapping) and turns.get("type") == "text":
        return _words_of(turns.get("text"))
    return canonical(turns)

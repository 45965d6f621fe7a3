"""The server's errors, and the one place where an error gets its HTTP status."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rewardserve.models.core.errors import (
    ItemError,
    ModelFault,
    RequestError,
    RewardError,
    ScoringError,
    UnavailableError,
)

_CODES_BY_STATUS = {
    400: ["invalid_json"],
    401: ["unauthorized"],
    403: ["cross_site", "unknown_host"],
    404: ["unknown_model", "unknown_route", "unknown_run"],
    405: ["method_not_allowed"],
    408: ["body_timeout"],
    409: ["does_not_fit", "fingerprint_mismatch", "reload_failed", "sleep_failed", "wake_failed"],
    413: ["too_large"],
    499: ["abandoned"],
    503: [
        "asleep",
        "collector_unavailable",
        "device_lost",
        "model_stuck",
        "model_unavailable",
        "not_ready",
        "overloaded",
        "reloading",
    ],
    504: ["deadline_exceeded"],
}
_STATUS = {code: status for status, codes in _CODES_BY_STATUS.items() for code in codes}


class StartError(RewardError):
    """The server cannot start, or cannot go on."""


@dataclass
class ServiceError(Exception):
    """The server refuses a request or cannot answer it. The code decides the status."""

    code: str
    message: str
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass
class HTTPError(Exception):
    """An error as the caller receives it."""

    status: int
    code: str
    message: str
    items: Mapping[int, ItemError] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        items = [
            {"index": index, "code": error.code, "message": error.message}
            for index, error in sorted(self.items.items())
        ]
        retryable = self.status in (408, 503, 504)
        return {"error": {"code": self.code, "message": self.message, "retryable": retryable, "items": items}}

    def reply_headers(self) -> Mapping[str, str]:
        return {"retry-after": "1", **self.headers} if self.status == 503 else self.headers


def too_large(what: str, setting: str) -> ServiceError:
    return ServiceError("too_large", f"{what}; the server's setting is {setting}")


def overloaded(what: str) -> ServiceError:
    return ServiceError("overloaded", f"the server's {what} is full; try again")


def as_http_error(error: Exception) -> HTTPError:
    """Gives any error its status. An unexpected error's message is withheld, as it may quote the input."""
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, ScoringError):
        return _failed_items(error)
    if isinstance(error, UnavailableError):
        wait = {"retry-after": str(max(1, math.ceil(error.retry_after or 0)))}
        return HTTPError(503, error.code, error.message, headers=wait)
    if isinstance(error, ServiceError | RequestError):
        status = _STATUS.get(error.code, 500 if isinstance(error, ModelFault) else 422)
        return HTTPError(status, error.code, error.message, headers=getattr(error, "headers", {}))
    message = "the server failed; its log has the cause under this request's id"
    return HTTPError(500, "internal_error", message)


def last_line(error: object) -> str:
    """Returns the cause from one of Ray's messages, which end with a remote traceback."""
    return str(error).strip().rpartition("\n")[2]


def _failed_items(error: ScoringError) -> HTTPError:
    faulty = any(isinstance(item, ModelFault) for item in error.items.values())
    status, code = (500, "model_fault") if faulty else (422, "invalid_items")
    if len(codes := {item.code for item in error.items.values()}) == 1:
        code = codes.pop()
    return HTTPError(status, code, str(error), error.items)

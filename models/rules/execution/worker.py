"""The process in which a rule runs. It reads and writes lines of JSON.

It is sent a rule's name and settings, and answers with the rule's identity. Each later line is a batch of
cases with tabs between them, and most batches have one. It answers a batch twice: once the references are
read, so that a slow reference is not held against the response, and with the verdicts.
An error takes the place of the next answer, and ends that exchange.
"""

import ctypes
import json
import math
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.rules.base import Case, Rule, all_rules, described
from rewardserve.models.rules.versions import version_identity

GRACE_SECONDS = 30
"""How long past its timeout a rule that keeps its own time may take."""

_PR_SET_PDEATHSIG = 1
_FOLDERS = re.compile(r"(?<![\w/:)])(/[\w.@+-]+)+/")
"""Matches the folders of an absolute path, which a fault must not show to the caller."""


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A rule's own `print` and `input` must not touch the exchange.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(reply: dict[str, Any]) -> None:
        print(json.dumps(reply), file=replies, flush=True)

    name, settings = json.loads(requests.readline())
    try:
        rule = all_rules()[name](**settings)
        send({**version_identity(rule), **rule.start()})
    except Exception as error:
        send({"fault": str(error) if isinstance(error, LoadError) else described(error)})
        return
    for line in requests:
        _answer(rule, [Case(**json.loads(case)) for case in line.split("\t")], send)
        signal.alarm(0)


def _end_after(seconds: float) -> None:
    """Stops an orphan that is stuck in a rule, where the system does not end it with its parent."""
    signal.alarm(2 * math.ceil(seconds + GRACE_SECONDS))


def _answer(rule: Rule, cases: list[Case], send: Callable[[dict[str, Any]], None]) -> None:
    try:
        _end_after(rule.timeout)
        expected = [rule.read_reference(case.reference) for case in cases]
        _end_after(seconds := sum(map(rule.seconds_for, expected)))
        send({"seconds": seconds})
        send({"verdicts": [asdict(verdict) for verdict in rule.check_batch(cases, expected)]})
    except ItemError as error:
        send({"refusal": [error.code, error.message]})
    except Exception as error:
        send({"fault": f"the {rule.name} rule failed with {_FOLDERS.sub('.../', described(error))}"})

"""What every route that runs a model does around the model's own work."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request

from rewardserve.clients.schemas import RequestOptions
from rewardserve.models.model import RewardModel
from rewardserve.models.options import OPTION_NAMES
from rewardserve.models.results import Scores
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.service import Service


async def score_pairs(
    request: Request, options: RequestOptions, pairs: Sequence[Any], patience: float = 0.0
) -> Scores:
    """`patience` is how many seconds to wait for room in the queue."""
    service: Service = request.app.state.service
    result = await chosen_model(request, options).ascore(pairs, **scoring_options(options))
    request.state.trace.timing = result.timing
    service.metrics.record_result(result, result.details)
    if options.run is not None:
        key = request.headers.get("idempotency-key")
        service.monitor.observe(options.run, options.step, key, pairs, result)
    return result


def chosen_model(request: Request, options: RequestOptions) -> RewardModel:
    service: Service = request.app.state.service
    model = service.choose(options.model)
    request.state.trace.model = model.name
    if options.expect_fingerprint not in (None, model.fingerprint):
        message = f"{model.name} has fingerprint {model.fingerprint}, not {options.expect_fingerprint!r:.100}"
        raise HTTPError(409, "fingerprint_mismatch", message)
    return model


def scoring_options(options: RequestOptions) -> dict[str, Any]:
    # Null is a value of `on_error`. For the others it means "not given".
    given = given_fields(options, OPTION_NAMES)
    return {name: value for name, value in given.items() if value is not None or name == "on_error"}


def given_fields(body: BaseModel, names: Iterable[str]) -> dict[str, Any]:
    given = body.model_fields_set
    return {name: getattr(body, name) for name in names if name in given}

"""Generates with transformers, on a thread and a copy of the weights that scoring does not use."""

import logging
import threading
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from transformers import GenerationConfig

from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import LoadError, ModelFault, RequestError
from rewardserve.models.core.watchdog import working
from rewardserve.models.engine.faults import device_lost, fault_from
from rewardserve.models.engine.hardware import batch_tokens
from rewardserve.models.engine.offload import Offloaded
from rewardserve.models.engine.weights.loading import load_weights
from rewardserve.models.engine.weights.trial import SpeedTrial
from rewardserve.models.generation.base import GenerationSettings, Generator, SampleRequest, SampleResult
from rewardserve.models.generation.batch import GenerationBatch, PendingSample
from rewardserve.models.runtime.resources import Resources

logger = logging.getLogger(__name__)

_MOST_ROWS = 32
_LEAST_BUDGET = 8192


class _Weights:
    """A model that several generators may use, one batch at a time."""

    def __init__(self, family: LanguageModel, engine: EngineSettings) -> None:
        try:
            self.model: Any = load_weights(family.load_language_model, family.config, engine)
        except torch.OutOfMemoryError:
            raise LoadError(
                "the copy of the model that generates does not fit in the GPU's memory: "
                "quantize it, use more GPUs, or name an endpoint"
            ) from None
        SpeedTrial.of_layers(self.model, engine).notes()  # It logs a warning if the quantization is slower.
        stated = self.model.generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), family.tokenizer.eos_token_id]
        self.stop_ids = {one for one in ends if one is not None}
        self.model.generation_config = GenerationConfig()  # Only the settings decide how it samples.
        self.in_use = threading.Lock()
        self.broken = False
        self._offloaded: Offloaded | None = None

    def sleep(self) -> None:
        with self.in_use:  # A batch whose callers have left may still be running.
            self._offloaded = self._offloaded or Offloaded(self.model)

    def wake(self) -> None:
        if self._offloaded:
            self._offloaded.restore()
            self._offloaded = None


class LocalGenerator(Generator):
    """Batches the samples of all callers on one thread."""

    def __init__(
        self,
        settings: GenerationSettings,
        family: LanguageModel,
        engine: EngineSettings,
        resources: Resources,
        also_stop_at: Collection[int] = (),
    ) -> None:
        super().__init__(settings)
        weights = resources.acquire_generating(family, engine, lambda: _Weights(family, engine))
        self._weights: _Weights | None = weights
        self._tokenizer = family.tokenizer
        self._stop_ids = {*also_stop_at, *weights.stop_ids}
        self._most_rows = 1 if engine.deterministic else _MOST_ROWS
        self._budget = engine.max_batch_tokens or max(_LEAST_BUDGET, batch_tokens(engine, family.config))
        self._calls: deque[deque[PendingSample]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="rewardserve-generation", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[SampleRequest]) -> list[Future[SampleResult]]:
        rows = [PendingSample(request) for request in requests]
        with self._changed:
            if self._closed:
                raise RequestError("closed", "this model has been closed")
            if rows:
                self._calls.append(deque(sorted(rows, key=lambda row: row.longest)))
                self._changed.notify()
        return [row.future for row in rows]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        self._weights = None

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closed)
                if not self._calls:
                    return
                rows = self._take()
            self._run_unless_broken(rows)

    def _run_unless_broken(self, rows: list[PendingSample]) -> None:
        assert self._weights is not None
        try:
            if not self._weights.broken:
                return self._run(rows)
        except Exception:
            logger.exception("the device cannot be used any more")
            self._weights.broken = True
        for row in rows:
            row.fail_its_call(device_lost())

    def _take(self) -> list[PendingSample]:
        """Takes a row from each call in turn, so that a small call does not wait out a huge one."""
        rows: list[PendingSample] = []
        while self._calls and len(rows) < self._most_rows:
            waiting = self._calls[0]
            if rows and (len(rows) + 1) * max(row.longest for row in (*rows, waiting[0])) > self._budget:
                break
            if not (row := waiting.popleft()).future.done():
                rows.append(row)
            self._calls.popleft()
            if waiting:
                self._calls.append(waiting)
        return rows

    def _run(self, rows: list[PendingSample]) -> None:
        """Runs a batch. One that fails is tried again in halves, so that only the row at fault is lost."""
        assert self._weights is not None
        try:
            with self._weights.in_use, working():
                # Only now, as the weights may have gone to sleep if all the callers left during the wait.
                if not (rows := [row for row in rows if not row.future.done()]):
                    return
                GenerationBatch(rows, self.settings, self._stop_ids, self._tokenizer).run(self._weights.model)
            fault = ModelFault("generation_failed", "the model stopped writing for no known reason")
        except Exception as error:
            fault = fault_from(error)
        if len(rows) == 1:
            rows[0].answer(fault)
        else:
            self._run(rows[: len(rows) // 2])
            self._run(rows[len(rows) // 2 :])

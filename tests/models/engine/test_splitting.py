"""Long sequences, run in pieces. Batches are counted, and calls arrive between them, so nothing is timed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rewardserve.models.core.errors import ModelFault
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.engine.prefix.cache import PrefixCache
from rewardserve.models.engine.prefix.packing import QuerySpan
from rewardserve.models.engine.prefix.pool import KeyValuePool
from rewardserve.models.engine.runners.tree import TreeRunner, TreeSplitter
from rewardserve.models.engine.scheduler import Scheduler
from tests.support.models.decoders import (
    VOCABULARY,
    backbone_of,
    group,
    plain_states,
    random_tree,
    run_on,
    variant,
    with_random_adapter,
)

BUDGET = 40
CRASHES, GIVES_NAN = VOCABULARY, VOCABULARY + 1
PRIME = 16_777_213  # below 2 ** 24, so that float32 holds every state


def histories(ids):
    """The right states: at each position, a hash of all the tokens up to it."""
    states = [0]
    for token in ids:
        states.append((states[-1] * 257 + int(token) + 1) % PRIME)
    return np.array(states[1:], np.float32)


class Engine:
    """The real scheduler, runner and cache, around a model whose key at a position is `histories`."""

    def __init__(self, capacity=0, most_held=10**6, **options):
        self.cache = PrefixCache(capacity, most_held)
        self.pool = KeyValuePool([torch.full((capacity + 1, 1), -1.0)], capacity)
        self.rows, self.sizes, self.during = [], [], {}
        self.finished_after = {}
        splitter = TreeSplitter(self.cache, BUDGET, [self.pool])
        self.overlaps = False  # as on a GPU, where a batch is launched before the last one is collected
        runner = TreeRunner(self.decode, self.cache, BUDGET, splitter=splitter)
        self.scheduler = Scheduler(
            SimpleNamespace(
                start=lambda batch: replace(runner.start(batch), still_running=self.overlaps),
                new_budget=runner.new_budget,
                recover=runner.recover,
                splitter=splitter,
            ),
            **options,
        )

    def decode(self, pack):
        self.rows.append(len(pack.token_ids))
        self.sizes.append(self.cache.size)
        self.during.pop(len(self.rows), lambda: None)()
        stored, states = self.pool.layers[0].numpy()[:, 0], np.empty(len(pack.token_ids))
        if CRASHES in pack.token_ids:
            stored[pack.keep_slots] = -1
            raise RuntimeError
        for span in map(QuerySpan._make, pack.spans.tolist()):
            mapping = pack.slot_mappings[span.mapping : span.mapping + span.position]
            seen = np.concatenate([[0], stored[mapping[: span.cached]], states[mapping[span.cached :]]])
            steps = (seen[1:] - seen[:-1] * 257) % PRIME  # Each is a token, if no slot was overwritten.
            state = seen[-1] if ((steps > 0) & (steps <= GIVES_NAN) | np.isnan(steps)).all() else -1
            rows = slice(span.row, span.row + span.queries)
            for row in range(rows.start, rows.stop):
                states[row] = state = (state * 257 + pack.token_ids[row] + 1) % PRIME
            if GIVES_NAN in pack.token_ids[rows]:  # As in a kernel, it spoils the rows before it too.
                states[rows] = np.nan
        stored[pack.keep_slots] = states[pack.keep_rows]
        return torch.from_numpy(states[pack.output_rows, None])

    def submit(self, sequences):
        future = self.scheduler.submit(sequences)
        future.add_done_callback(lambda _: self.finished_after.update({future: len(self.rows)}))
        return future

    def submit_during(self, batch, *calls):
        """Returns a list that gets the calls' futures while that batch runs, counted from 1."""
        futures = []
        self.during[batch] = lambda: futures.extend(map(self.submit, calls))
        return futures

    def assert_at_rest(self):
        self.scheduler.close()
        assert not self.scheduler.broken
        assert not self.cache.holds
        assert not self.pool.is_grown
        assert len(self.cache.allocate(10**6)) == self.cache.capacity == self.cache.size


def tokens(length, seed, last=None):
    ids = np.random.default_rng(seed).integers(VOCABULARY, size=length)
    ids[0] = seed % VOCABULARY
    return [EngineInput(ids if last is None else [*ids[:-1], last], [length - 1])]


def assert_right(future, sequences):
    for sequence, output in zip(sequences, future.result(20).outputs, strict=True):
        if CRASHES in sequence.token_ids or GIVES_NAN in sequence.token_ids:
            assert isinstance(output, ModelFault)
        else:
            np.testing.assert_array_equal(output[:, 0], histories(sequence.token_ids)[sequence.positions])


CAPACITIES = pytest.mark.parametrize("capacity", [0, 100, 10_000])


@CAPACITIES
def test_a_long_sequence_is_computed_once_in_batches_within_the_budget(capacity):
    engine, long = Engine(capacity), tokens(410, 0)
    future = engine.submit(long)
    assert_right(future, long)
    assert engine.rows == [BUDGET] * 10 + [10]
    assert future.result().computed_tokens == 410
    engine.assert_at_rest()


@CAPACITIES
@pytest.mark.parametrize("arrival", range(2, 32, 3))
def test_a_short_call_waits_for_two_batches_at_most(capacity, arrival):
    engine, longs = Engine(capacity), [tokens(length, length) for length in (400, 130, 401, 90, 402)]
    others, short = engine.submit_during(1, *longs[1:]), engine.submit_during(arrival, tokens(9, 7))
    assert_right(engine.submit(longs[0]), longs[0])
    for future, sequences in zip(others, longs[1:], strict=True):
        assert_right(future, sequences)
    engine.assert_at_rest()
    assert engine.finished_after[short[0]] <= arrival + 2  # the one under way, one more, and its own
    assert max(engine.rows) == BUDGET
    assert sum(engine.rows) == 400 + 130 + 401 + 90 + 402 + 9
    assert max(engine.sizes) <= max(capacity, 3 * 402)


@CAPACITIES
def test_a_stream_of_short_calls_starves_no_long_one(capacity):
    engine, longs = Engine(capacity), [tokens(200, 1), tokens(150, 2)]
    others = engine.submit_during(2, *longs)
    for batch in (1, *range(3, 60)):
        engine.submit_during(batch, tokens(BUDGET, 10 + batch) if batch != 3 else tokens(50, 5))
    while engine.during:
        engine.submit(tokens(5, 0)).result(20)
    engine.assert_at_rest()
    assert max(engine.finished_after[future] for future in others) < 40


@CAPACITIES
def test_an_abandoned_sequence_stops_after_the_batch_under_way(capacity):
    engine = Engine(capacity)
    futures = engine.submit_during(1, tokens(4000, 1))
    engine.during[4] = lambda: futures[0].cancel()
    engine.submit(tokens(5, 0)).result(20)
    engine.assert_at_rest()
    assert engine.rows == [5, BUDGET, BUDGET, BUDGET]


@CAPACITIES
@pytest.mark.parametrize("prompt", [35, 300])
@pytest.mark.parametrize("one_a_call", [False, True])
def test_responses_share_a_prompt_across_batches(capacity, prompt, one_a_call):
    engine, sequences = Engine(capacity), group(prompt, 30)
    calls = [[each] for each in sequences] if one_a_call else [sequences]
    futures = engine.submit_during(1, *calls)
    engine.submit_during(prompt // BUDGET + 4, tokens(30, 1))
    engine.submit(tokens(5, 0)).result(20)
    for future, call in zip(futures, calls, strict=True):
        assert_right(future, call)
    engine.assert_at_rest()
    assert max(engine.rows) <= BUDGET
    assert (
        sum(future.result().computed_tokens for future in futures) <= prompt + 30 * 10 + BUDGET * one_a_call
    )


@CAPACITIES
@pytest.mark.parametrize("poison", [CRASHES, GIVES_NAN])
def test_other_calls_that_fail_cost_a_long_one_nothing(capacity, poison):
    engine, long = Engine(capacity), group(400, 12)
    failing = [engine.submit_during(batch, tokens(9, batch, last=poison)) for batch in range(1, 22, 3)]
    future = engine.submit(long)
    assert_right(future, long)
    engine.assert_at_rest()
    assert future.result().computed_tokens == 400 + 12 * 10
    assert all(isinstance(each.result().outputs[0], ModelFault) for call in failing for each in call)


def test_a_nan_of_its_own_fails_a_long_sequence_with_no_second_run():
    engine = Engine()
    assert engine.submit(tokens(200, 0, last=GIVES_NAN)).result(20).outputs[0].code == "non_finite"
    assert sum(engine.rows) == 200


def test_a_sequence_whose_keys_would_not_fit_in_memory_runs_whole():
    engine, sequences = Engine(most_held=100), group(200, 5)
    assert_right(engine.submit(sequences), sequences)
    assert engine.rows == [200 + 5 * 10]


@pytest.mark.parametrize("most_slots", [0, 250])
def test_a_sequence_runs_whole_once_its_keys_turn_out_not_to_fit(monkeypatch, most_slots):
    def resize(pool, slots, resize=KeyValuePool.resize):
        if slots > most_slots:
            raise torch.OutOfMemoryError("CUDA out of memory")
        resize(pool, slots)

    monkeypatch.setattr(KeyValuePool, "resize", resize)
    engine, first, second = Engine(), group(290, 3), tokens(200, 1)
    later = engine.submit_during(1, second)
    assert_right(engine.submit(first), first)
    assert_right(later[0], second)
    engine.assert_at_rest()
    assert engine.rows == [290 + 3 * 10, *([BUDGET] * 5 if most_slots else [200])]


def test_a_sequence_that_fits_neither_in_pieces_nor_whole_fails():
    def too_large(*_):
        raise MemoryError

    engine = Engine()
    future = engine.submit([EngineInput(range(100), [0, 99], too_large)])
    assert future.result(20).outputs[0].code == "out_of_memory"
    engine.assert_at_rest()
    assert engine.rows == [BUDGET, 100]


@CAPACITIES
def test_reading_early_in_a_shared_prompt_does_not_compute_all_of_it_again(capacity):
    engine = Engine(capacity)
    sequences = [EngineInput(each.token_ids, [5, 409], reusable=400) for each in group(400, 6)]
    assert_right(engine.submit(sequences), sequences)
    engine.assert_at_rest()
    assert sum(engine.rows) == 410 + 5 * (BUDGET + 10)


def test_with_one_input_a_batch_nothing_is_cut():
    engine, sequences = Engine(10_000, one_per_batch=True), group(90, 2)
    assert_right(engine.submit(sequences), sequences)
    assert engine.rows == [100, 100]


def test_memory_is_given_back_although_short_calls_never_stop():
    engine = Engine()
    for batch in range(1, 40):
        engine.submit_during(batch, tokens(BUDGET, batch))
    engine.submit(tokens(70, 0))
    while engine.during:
        engine.submit(tokens(5, 0)).result(20)
    engine.assert_at_rest()
    assert (max(engine.sizes), engine.sizes[30]) == (70, 0)


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_sharing_reads_failures_and_cancellations_gets_the_right_outputs(seed):
    chance = np.random.default_rng(seed)
    one_per_batch = seed % 10 == 0
    engine = Engine(int(chance.choice([0, 30, 150, 5000])), one_per_batch=one_per_batch)
    engine.overlaps = seed % 2 == 1
    earlier, calls = [], []
    for turn in range(10):
        sequences = random_tree(
            [seed, turn], int(chance.integers(1, 7)), int(chance.choice([20, 130])), earlier[-6:]
        )
        earlier += [each.token_ids for each in sequences]
        for each in sequences:
            each.reusable = int(chance.integers(len(each) + 1))
        for poison in chance.choice([CRASHES, GIVES_NAN], chance.poisson(0.4)):
            ids = sequences[0].token_ids
            sequences.append(EngineInput([*ids, poison], [chance.integers(len(ids)), len(ids)]))
        calls.append(sequences)
    futures = []

    def arrive():
        futures.extend(engine.submit(call) for call in calls[len(futures) : len(futures) + 2])
        if chance.random() < 0.3:
            futures[chance.integers(len(futures))].cancel()

    engine.during = dict.fromkeys(range(1, 40, 1 + seed % 4), arrive)
    while len(futures) < len(calls):
        engine.during[len(engine.rows) + 1] = arrive
        engine.submit(tokens(5, 0)).result(20)
    engine.during.clear()
    engine.assert_at_rest()
    for future, call in zip(futures, calls, strict=True):
        if not future.cancelled():
            assert_right(future, call)
    assert max(engine.rows) <= BUDGET or one_per_batch


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
@pytest.mark.parametrize("settings", [{"prefix_cache_mb": 0}, {"prefix_cache_mb": 4}], ids=str)
def test_pieces_give_the_states_of_plain_transformers_under_windows_and_adapters(name, settings):
    model = variant(name)
    backbone, reports = backbone_of(model, max_batch_tokens=50, **settings), []
    backbone.observers.append(reports.append)
    ids = group(200, 1)[0].token_ids
    sequences = [*group(200, 3), EngineInput(ids, [209, 3, 49, 50, 49, 120]), EngineInput(ids, range(130))]
    adapter, merged = with_random_adapter(model, 1)
    for version, plain in ((backbone, model), (backbone.under(adapter), merged)):
        states = np.concatenate(run_on(version, sequences).outputs)
        np.testing.assert_allclose(states, plain_states(plain, sequences), atol=1e-4, rtol=0)
    assert max(report.computed_tokens for report in reports) == 50


def test_a_head_is_given_the_id_that_follows_a_cut():
    ids = group(120, 1)[0].token_ids
    everywhere = EngineInput(ids, range(len(ids)), lambda _, following: following[:, None])
    (output,) = run_on(backbone_of(variant("llama"), max_batch_tokens=50), [everywhere]).outputs
    assert output[:, 0].tolist() == [*ids[1:], -1]

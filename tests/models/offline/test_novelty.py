import numpy as np
import pytest
import torch

from rewardserve.models import LoadError
from rewardserve.models.checkpoints.novelty.file import NoveltyFile, Origin
from rewardserve.models.checkpoints.novelty.measure import Landmarks
from rewardserve.models.offline.data import DataError
from rewardserve.models.offline.data.examples import Example
from rewardserve.models.offline.novelty import ReferenceSplit
from tests.support.models.novelty import examples, excess, rows


def states(count, width, seed=0):
    return 1 + torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) * torch.linspace(
        0.1, 2, width
    )


def novelties_of(summary, new):
    return np.array([*map(summary.novelty, summary.landmarks.measure()(new)[:, 0].tolist())])


@pytest.mark.parametrize("count", [6, 30, 500])
def test_the_excess_distance_with_fewer_or_more_rows_than_the_width(count):
    reference, prompts = states(count, 48), torch.arange(count) // 3
    new = torch.cat([states(20, 48, seed=1), reference[:1]])
    expected = excess(reference.double().numpy(), prompts.tolist(), new.double().numpy())
    assert Landmarks.of(reference, prompts).measure()(new)[:, 0].numpy() == pytest.approx(expected, abs=0.01)


def test_a_thinly_spread_sort_of_usual_data_neither_is_novel_nor_hides_what_is():
    def dense(count, seed):
        return states(count, 48, seed)

    def thin(count, seed):
        return 10 + 1.7 * states(count, 48, seed)

    reference = torch.cat([dense(640, 0), thin(160, 1)])
    summary = ReferenceSplit.of(examples(rows(range(400)))).summarise(reference)
    assert novelties_of(summary, thin(200, 2)).mean() == pytest.approx(0.5, abs=0.15)
    # These are no farther from the dense states than the thin ones are from each other.
    assert novelties_of(summary, 1.7 * dense(200, 3) - 0.7).mean() > 0.9


def test_a_large_reference_is_sampled_from_end_to_end():
    every = [Example({"prompt": f"{at // 2}", "response": f"{at}"}, "", "") for at in range(20_000)]
    split = ReferenceSplit.of(every)
    summary = split.summarise(states(20_000, 4))
    assert (summary.landmarks.points.shape, summary.held_out.shape) == ((1024, 4), (4096,))
    for part in map(np.array, ([*split.summarised], split.held_out)):
        assert ((part % 2).mean(), part.mean() / 20_000) == pytest.approx((0.5, 0.5), abs=0.05)


def test_new_prompts_get_uniform_novelty_though_responses_cluster_by_prompt():
    def clustered(prompts, seed):
        return states(prompts, 400, seed).repeat_interleave(2, 0) + 0.05 * states(2 * prompts, 400, seed + 1)

    summary = ReferenceSplit.of(examples(rows(range(200)))).summarise(clustered(200, 0))
    found = novelties_of(summary, clustered(500, 2))
    assert np.quantile(found, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.15)


def test_a_prompt_is_on_one_side_however_it_is_spelt_and_a_repeated_pair_counts_once():
    given = rows(range(20))
    every = examples([*given, *given, *({**row, "prompt": f" {row['prompt'].upper()}"} for row in given)])
    split = ReferenceSplit.of(every)
    summarised, held_out = (
        {every[at].pair["prompt"].split()[1] for at in part} for part in (split.summarised, split.held_out)
    )
    assert (len(summarised), len(held_out), summarised & held_out) == (15, 5, set())
    assert len(split.summarised) + len(split.held_out) == 80


def test_too_few_prompts_are_refused():
    with pytest.raises(DataError, match="at least 5 prompts, and there are 4"):
        ReferenceSplit.of(examples(rows(range(4))))


def test_states_that_are_all_equal_make_any_other_novel():
    summary = ReferenceSplit.of(examples(rows(range(5)))).summarise(torch.ones(10, 8))
    assert novelties_of(summary, states(1, 8)).tolist() == [1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: b'{"prompt": "a"}', "not a novelty file"),
        (lambda content: content[:-9], "damaged"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "damaged"),
        (lambda content: content.replace(b"none", b"nine"), "damaged"),
        (lambda content: content.replace(b"F32", b"I32", 1), "damaged"),
        (lambda content: content.replace(b"novelty_version", b"another_version"), "not a novelty file"),
        (
            lambda content: content.replace(b'version":"1"', b'version":"2"'),
            "format 2, and this release reads 1",
        ),
    ],
)
def test_a_file_is_read_back_unless_it_is_spoilt(tmp_path, spoil, message):
    summary, file = ReferenceSplit.of(examples(rows(range(8)))).summarise(states(16, 8)), tmp_path / "file"
    NoveltyFile(summary, Origin("a", "b", "none")).write(file)
    found = NoveltyFile.read(file)
    assert (found.origin, found.summary.held_out.tolist()) == (
        Origin("a", "b", "none"),
        summary.held_out.tolist(),
    )
    assert [*tmp_path.iterdir()] == [file]
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(LoadError, match=message):
        NoveltyFile.read(file)

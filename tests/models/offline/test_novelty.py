import numpy as np
import pytest
import torch

from rewardserve.models import LoadError
from rewardserve.models.checkpoints.novelty_file import NoveltyFile, Origin, nearest_distances
from rewardserve.models.offline.data import DataError
from rewardserve.models.offline.novelty import ReferenceSplit, choose_landmarks
from tests.support.models.novelty import examples, nearest, rows


def states(count, width, seed=0):
    return 1 + torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) * torch.linspace(
        0.1, 2, width
    )


@pytest.mark.parametrize("count", [1, 30, 500])
def test_the_distance_is_to_the_nearest_state_with_fewer_or_more_rows_than_the_width(count):
    reference = states(count, 48)
    new = torch.cat([states(20, 48, seed=1), 3 * reference[:1] + 1e-3])
    expected = nearest(reference.double().numpy(), new.double().numpy())
    assert nearest_distances(choose_landmarks(reference), new)[:, 0].numpy() == pytest.approx(
        expected, rel=0.01
    )


def test_a_few_landmarks_still_cover_rare_sorts_of_data():
    centres = torch.eye(48)[[0] * 991 + [*range(1, 10)]]
    reference = centres + 0.001 * states(1000, 48)
    landmarks = choose_landmarks(reference, 10)
    assert sorted(landmarks.argmax(1).tolist()) == [*range(10)]


def test_new_prompts_get_uniform_novelty_though_responses_cluster_by_prompt():
    def clustered(prompts, seed):
        return states(prompts, 400, seed).repeat_interleave(2, 0) + 0.05 * states(2 * prompts, 400, seed + 1)

    summary = ReferenceSplit.of(examples(rows(range(200)))).summarise(clustered(200, 0))
    found = [*map(summary.novelty, nearest_distances(summary.landmarks, clustered(500, 2))[:, 0].tolist())]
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
    assert summary.novelty(nearest_distances(summary.landmarks, states(1, 8)).item()) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: b'{"prompt": "a"}', "not a novelty file"),
        (lambda content: content[:-9], "damaged"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "damaged"),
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

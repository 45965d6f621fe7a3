from rewardserve.models.engine.prefix.stems import with_stems
from tests.support.models.decoders import group

AS_ON_A_GPU = 1024


def stem_lengths(sequences):
    return {stem.length for each in with_stems(sequences, AS_ON_A_GPU) for stem in each.stems}


def test_a_small_call_forks_until_it_computes_little_more_than_a_tree():
    assert stem_lengths(group(100, 2, 50)) == {100}
    assert stem_lengths(group(20, 2, 100)) == set()


def test_a_large_call_forks_only_where_that_is_worth_a_pass():
    short = [each for seed in range(120) for each in group(100, 2, 100, seed)]
    assert stem_lengths([*short, *group(400, 4, seed=120)]) == {400}


def test_a_short_prompt_gets_no_pass_of_its_own_for_a_later_call():
    assert stem_lengths(group(400, 1)) == set()
    assert stem_lengths(group(2048, 1)) == {2048}

"""Searches for a good response: a generator writes candidates, and a reward model judges them."""

from rewardserve.clients.search.generators import Generated, OpenAIGenerator
from rewardserve.clients.search.scoring import Candidate, SearchFailed, SearchResult
from rewardserve.clients.search.strategies import beam_search, sample_best

__all__ = [
    "Candidate",
    "Generated",
    "OpenAIGenerator",
    "SearchFailed",
    "SearchResult",
    "beam_search",
    "sample_best",
]

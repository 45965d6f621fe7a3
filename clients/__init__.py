"""Clients for a rewardserve server. They import neither torch nor Ray."""

from rewardserve.clients.client import AsyncRewardClient, RewardClient
from rewardserve.clients.errors import (
    APIError,
    ClientError,
    ConnectionFailed,
    DeadlineExceeded,
    InvalidReply,
    ModelChanged,
)
from rewardserve.clients.groups import best_of_n, group_advantages
from rewardserve.clients.schemas import CompareReply, ModelsReply, RenderReply, RerankReply, ScoreReply

__all__ = [
    "APIError",
    "AsyncRewardClient",
    "ClientError",
    "CompareReply",
    "ConnectionFailed",
    "DeadlineExceeded",
    "InvalidReply",
    "ModelChanged",
    "ModelsReply",
    "RenderReply",
    "RerankReply",
    "RewardClient",
    "ScoreReply",
    "best_of_n",
    "group_advantages",
]

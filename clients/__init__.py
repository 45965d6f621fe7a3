"""Clients for a rewardserve server. They import neither torch nor Ray."""

from rewardserve.clients.client import AsyncRewardClient, RewardClient
from rewardserve.clients.errors import APIError, ClientError, ConnectionFailed, InvalidReply
from rewardserve.clients.schemas import CompareReply, ModelsReply, RenderReply, RerankReply, ScoreReply

__all__ = [
    "APIError",
    "AsyncRewardClient",
    "ClientError",
    "CompareReply",
    "ConnectionFailed",
    "InvalidReply",
    "ModelsReply",
    "RenderReply",
    "RerankReply",
    "RewardClient",
    "ScoreReply",
]

"""An asyncio, actor-based collective-communication runtime."""

from collective import train
from collective.client import Client
from collective.config import Config
from collective.errors import (
    AuthError,
    ClosedError,
    CollectiveError,
    CollectiveTimeoutError,
    ConfigError,
    MismatchError,
    PeerLostError,
    UsageError,
)
from collective.runner import run
from collective.startup import Coordinator, connect
from collective.values.registry import register_type
from collective.work import Work

__all__ = [
    "AuthError",
    "Client",
    "ClosedError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "Config",
    "ConfigError",
    "Coordinator",
    "MismatchError",
    "PeerLostError",
    "UsageError",
    "Work",
    "connect",
    "register_type",
    "run",
    "train",
]

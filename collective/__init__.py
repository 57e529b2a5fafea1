"""An asyncio, actor-based collective-communication runtime."""

from collective import train
from collective.channels.queue import Queue
from collective.channels.topic import Topic, Update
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
from collective.guest import Guest, attach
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
    "Guest",
    "MismatchError",
    "PeerLostError",
    "Queue",
    "Topic",
    "Update",
    "UsageError",
    "Work",
    "attach",
    "connect",
    "register_type",
    "run",
    "train",
]

"""The job's key-value store."""

from collections.abc import Callable, Iterable
from typing import Any

from collective.annotations import Timeout
from collective.errors import brief
from collective.requests.request import int64
from collective.values import plain
from collective.work import Work

# It is given a request's name, its time-out, and a function that returns its checked arguments.
Ask = Callable[[str, object, Callable[[], tuple[Any, ...]]], Work[Any]]


class Store:
    """Plain data under string keys, shared by all ranks, guests and epochs of a job.

        await client.store.set("checkpoint", path)

    It lives in the orchestrator. One client's requests are applied in the order of making. They
    take no place among the collectives, and a broken group does not stop them.

    A key is a string of up to 4,096 bytes. `timeout` is in seconds, and defaults to the option of
    that name. The `Work` of every request can raise these:

        UsageError: A key or a value is invalid.
        CollectiveTimeoutError: The deadline passed. The group goes on.
        PeerLostError: The orchestrator is lost.
        ClosedError: The client or the guest has closed.
    """

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def set(self, key: str, value: object, *, timeout: Timeout = None) -> Work[None]:
        """Give the key a value.

            await client.store.set("best", {"step": 7, "loss": 0.25})

        Args:
            key: The key, which may already have a value.
            value: None, a number, `str` or `bytes`, or lists, tuples and dicts of those.
            timeout: The seconds to wait for the orchestrator's answer.

        Raises:
            UsageError: The value holds something else, such as an array.

        After a cancelled await the value is still set.
        """
        return self._ask("set", timeout, lambda: (_key(key), plain.pack(value)))

    def get(self, key: str, *, timeout: Timeout = None) -> Work[Any]:
        """Return the key's value, once it has one.

            best = await client.store.get("best")

        Args:
            key: The key.
            timeout: The seconds to wait for somebody to set it.

        Raises:
            CollectiveTimeoutError: Nobody has set it. The group goes on.

        After a cancelled await the request goes on until its deadline, and changes nothing.
        """
        return self._ask("get", timeout, lambda: (_key(key),))

    def add(self, key: str, n: int, *, timeout: Timeout = None) -> Work[int]:
        """Add to the key's integer in one step, and return the sum.

            ticket = await client.store.add("tickets", 1)

        Args:
            key: The key. One that is not set counts as 0.
            n: The amount.
            timeout: The seconds to wait for the orchestrator's answer.

        Raises:
            UsageError: The key's value is no integer, or the sum would not fit 64 bits.

        After a cancelled await the amount is still added, and the `Work` still holds the sum.
        """
        return self._ask(
            "add", timeout, lambda: (_key(key), int64(n, "n must be an integer of 64 bits"))
        )

    def check(self, keys: Iterable[str], *, timeout: Timeout = None) -> Work[bool]:
        """Return whether all of the keys are set now.

            if await client.store.check(["stop"]):
                return

        Args:
            keys: The keys, or a single one.
            timeout: The seconds to wait for the orchestrator's answer.

        Raises:
            UsageError: A key is no string.

        Cancelling an await changes nothing.
        """
        return self._ask("check", timeout, lambda: (_keys(keys),))

    def wait(self, keys: Iterable[str], *, timeout: Timeout = None) -> Work[None]:
        """Wait until all of the keys have been set.

            await client.store.wait(["data ready", "model ready"])

        Args:
            keys: The keys, or a single one.
            timeout: The seconds to wait for them.

        Raises:
            CollectiveTimeoutError: Some were not set. The group goes on.

        After a cancelled await the request goes on until its deadline, and changes nothing.
        """
        return self._ask("wait", timeout, lambda: (_keys(keys),))

    def delete(self, key: str, *, timeout: Timeout = None) -> Work[bool]:
        """Remove the key, and return whether it was set.

            await client.store.delete("best")

        Args:
            key: The key.
            timeout: The seconds to wait for the orchestrator's answer.

        Raises:
            UsageError: The key is no string.

        After a cancelled await the key is still removed.
        """
        return self._ask("delete", timeout, lambda: (_key(key),))


def _key(key: object) -> str:
    if not isinstance(key, str) or len(key.encode()) > 4096:
        raise ValueError(f"a key must be a string of up to 4,096 bytes, not {brief(key)}")
    return plain.plain_text(key)


def _keys(keys: Iterable[str]) -> list[str]:
    return [_key(keys)] if isinstance(keys, str) else [_key(key) for key in keys]

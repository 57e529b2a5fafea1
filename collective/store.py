"""The job's key-value store."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from collective.actors.call import Call
from collective.actors.lifecycle import Lifecycle
from collective.actors.member import Member
from collective.values import plain
from collective.work import Work


class Store:
    """Plain data under string keys, shared by all ranks and all epochs of a job.

    It lives in the orchestrator. One client's requests are applied in the order of making. They
    take no place among the collectives, and a broken group does not stop them.
    """

    def __init__(self, lifecycle: Lifecycle, member: Member) -> None:
        self._lifecycle, self._member = lifecycle, member

    def set(self, key: str, value: Any, *, timeout: float | None = None) -> Work[None]:
        """`value` is None, a number, `str` or `bytes`, or lists, tuples and dicts of those."""
        return self._ask("set", timeout, lambda: (_key(key), plain.pack(value)))

    def get(self, key: str, *, timeout: float | None = None) -> Work[Any]:
        """The key's value, once it has one."""
        return self._ask("get", timeout, lambda: (_key(key),))

    def add(self, key: str, n: int, *, timeout: float | None = None) -> Work[int]:
        """Add to the key's integer, or to 0, in one step. Returns the sum."""
        return self._ask("add", timeout, lambda: (_key(key), _amount(n)))

    def check(self, keys: Iterable[str], *, timeout: float | None = None) -> Work[bool]:
        """Whether all of the keys are set now."""
        return self._ask("check", timeout, lambda: (_keys(keys),))

    def wait(self, keys: Iterable[str], *, timeout: float | None = None) -> Work[None]:
        """Done once all of the keys are set."""
        return self._ask("wait", timeout, lambda: (_keys(keys),))

    def delete(self, key: str, *, timeout: float | None = None) -> Work[bool]:
        """Returns whether the key was set."""
        return self._ask("delete", timeout, lambda: (_key(key),))

    def _ask(self, op: str, timeout: object, check: Callable[[], tuple[Any, ...]]) -> Work[Any]:
        lifecycle = self._lifecycle

        def make() -> Callable[[Call], None]:
            args = check()

            async def ask() -> Any:
                answer = await lifecycle.rendezvous.store(op, *args)
                return plain.unpack(answer) if op == "get" else answer

            waits = op in ("get", "wait")
            what = f"{args[0]!r:.500} had not been set" if waits else "there was no answer"
            return partial(lifecycle.errands.start, what, ask)

        return self._member.errand(f"store.{op}", timeout, make)


def _key(key: object) -> str:
    if not isinstance(key, str) or len(key.encode()) > 4096:
        raise ValueError(f"a key must be a string of up to 4,096 bytes, not {key!r:.60}")
    return key


def _keys(keys: Iterable[str]) -> list[str]:
    return [_key(keys)] if isinstance(keys, str) else [_key(key) for key in keys]


def _amount(n: int) -> int:
    if not -(1 << 63) <= (amount := operator.index(n)) < 1 << 63:
        raise ValueError("n must fit 64 bits")
    return amount

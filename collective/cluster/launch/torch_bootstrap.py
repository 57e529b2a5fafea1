"""A bootstrap store in somebody else's key-value store, such as torch's."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from collective.cluster.launch.bootstrap import BootstrapStore
from collective.errors import ConfigError, printable
from collective.transport.waiting import on_own_thread

T = TypeVar("T")

# A cancelled wait gives the store this long to answer the request in hand. A thread that is still
# inside a C++ store when the interpreter exits can abort the process.
_PARTING_SECONDS = 0.2


class KeyValueStore(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...


class TorchBootstrap(BootstrapStore):
    """Meets through the three keys that begin with `key`:

        config = Config(num_nodes=size, node_rank=rank)
        Coordinator(config, TorchBootstrap(lambda: store, "collective/0", near=store_host))

    `open_store` and the store's methods may block, as they run on a thread of their own. `get` is
    only asked for a key that exists. Jobs that start at the same time need different keys, but a
    later one may reuse a key: a reader takes a number, and trusts the notice only once node 0 has
    called that number, which the node 0 of an earlier run never will.
    """

    def __init__(
        self,
        open_store: Callable[[], KeyValueStore],
        key: str,
        *,
        near: str | None = None,
        name: str = "the launcher's store",
    ) -> None:
        super().__init__(name, near)
        self._open_store = open_store
        self._notice, self._taken, self._called = (
            f"{key}/{part}" for part in ("notice", "taken", "called")
        )

    async def show(self, notice: bytes) -> None:
        def call_numbers(store: KeyValueStore, turns: Iterator[None]) -> None:
            store.set(self._notice, notice)
            called = store.add(self._called, 0)
            for _ in turns:
                if (taken := store.add(self._taken, 0)) > called:
                    called = store.add(self._called, taken - called)

        await self._in_thread(call_numbers)

    async def read(self) -> bytes:
        def await_number(store: KeyValueStore, turns: Iterator[None]) -> bytes:
            number = store.add(self._taken, 1)
            called = any(store.add(self._called, 0) >= number for _ in turns)
            return bytes(store.get(self._notice)) if called else b""

        return await self._in_thread(await_number)

    async def _in_thread(self, poll: Callable[[KeyValueStore, Iterator[None]], T]) -> T:
        """Run `poll` on a daemon thread. Its turns end when this is cancelled."""
        stop = threading.Event()

        def turns(seconds: float = 0.001) -> Iterator[None]:
            while not stop.wait(seconds := min(seconds * 1.2, 0.1)):
                yield

        outcome = on_own_thread(lambda: poll(self._open_store(), turns()), "collective-bootstrap")
        try:
            return await asyncio.wrap_future(outcome)
        except Exception as error:
            cause = printable(str(error).partition("\n")[0], 300).rstrip(".")
            text = f"cannot meet the other nodes through {self.name}: {cause}."
            raise ConfigError(text) from error
        finally:
            stop.set()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(asyncio.wrap_future(outcome), _PARTING_SECONDS)

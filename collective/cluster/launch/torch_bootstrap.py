"""A bootstrap in somebody else's key-value store, such as torch's."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, Protocol

from collective.cluster.launch.bootstrap import BootstrapStore
from collective.errors import ConfigError, printable

# How long a cancelled wait gives the store to answer the request in hand. A thread that is still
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
        def call_numbers(store: KeyValueStore, pause: Callable[[], bool]) -> bytes:
            store.set(self._notice, notice)
            called = store.add(self._called, 0)
            while pause():
                if (taken := store.add(self._taken, 0)) > called:
                    called = store.add(self._called, taken - called)
            return b""

        await self._in_thread(call_numbers)

    async def read(self) -> bytes:
        def await_turn(store: KeyValueStore, pause: Callable[[], bool]) -> bytes:
            number = store.add(self._taken, 1)
            while pause():
                if store.add(self._called, 0) >= number:
                    return bytes(store.get(self._notice))
            return b""

        return await self._in_thread(await_turn)

    async def _in_thread(self, poll: Callable[[KeyValueStore, Callable[[], bool]], bytes]) -> bytes:
        loop = asyncio.get_running_loop()
        stop, done = threading.Event(), asyncio.Event()
        outcome: bytes | Exception = b""
        seconds = 0.001

        def pause() -> bool:
            nonlocal seconds
            seconds = min(seconds * 1.2, 0.1)
            return not stop.wait(seconds)

        def attempt() -> None:
            nonlocal outcome
            try:
                outcome = poll(self._open_store(), pause)
            except Exception as error:
                outcome = error
            with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(done.set)

        threading.Thread(target=attempt, name="collective-bootstrap", daemon=True).start()
        try:
            await done.wait()
        finally:
            stop.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _PARTING_SECONDS)
        if isinstance(outcome, Exception):
            cause = printable(str(outcome).partition("\n")[0], 300).rstrip(".")
            raise ConfigError(
                f"cannot meet the other nodes through {self.name}: {cause}."
            ) from outcome
        return outcome

"""The job's store as one of torch's, for groups of other backends beside ours."""

# Each method takes all of torch's overloads at once, which its stubs cannot express.
# mypy: disable-error-code="override"

from collections.abc import Iterable
from datetime import timedelta

from torch._C._distributed_c10d import Store

from collective.torch.clients import Clients


class JobStore(Store):
    """Each epoch has keys of its own, since torch's groups do not outlive one."""

    def __init__(self, clients: Clients) -> None:
        super().__init__()
        self._clients = clients

    def set(self, key: str, value: bytes | str) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._clients.cpu.store.set(self._key(key), data).wait()

    def get(self, key: str) -> bytes:
        value: bytes | int = self._clients.cpu.store.get(self._key(key)).wait()
        return value if isinstance(value, bytes) else b"%d" % value

    def add(self, key: str, value: int) -> int:
        return self._clients.cpu.store.add(self._key(key), value).wait()

    def wait(self, keys: Iterable[str], timeout: timedelta | None = None) -> None:
        self._clients.cpu.store.wait(map(self._key, keys), timeout=timeout or None).wait()

    def check(self, keys: Iterable[str]) -> bool:
        return self._clients.cpu.store.check(map(self._key, keys)).wait()

    def delete_key(self, key: str) -> bool:
        return self._clients.cpu.store.delete(self._key(key)).wait()

    def _key(self, key: str) -> str:
        self._clients.refuse_newcomer()
        return f"collective/torch/{self._clients.cpu.epoch}/{key}"

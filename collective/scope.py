"""What `with`, `async with` and `await` mean for a coordinator and for a guest."""

from collections.abc import Generator
from types import TracebackType
from typing import Any, Protocol, Self

from collective.work import Work


class Lifetime(Protocol):
    """A runtime that enters a job, and later closes."""

    entered: Work[None]

    def close(self, grace: object = None, error: BaseException | None = None) -> Work[None]: ...


class Scope:
    """Entering waits until the runtime is in its job, and leaving closes it."""

    _system: Lifetime

    def __enter__(self) -> Self:
        try:
            self._system.entered.wait()
        except BaseException as error:
            self._leave(error).wait()
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._leave(error).wait()
        except KeyboardInterrupt as interrupt:
            self._leave(interrupt).wait()
            raise

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._system.entered
        except BaseException as error:
            await self._leave(error)
            raise
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self._leave(error)
        except BaseException as interrupt:
            self._leave(interrupt)
            raise

    def _leave(self, error: BaseException | None) -> Work[None]:
        return self._system.close(error=None if is_success(error) else error)


def is_success(error: BaseException | None) -> bool:
    """Return whether leaving with this exception is an ordinary way to end."""
    return (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    )

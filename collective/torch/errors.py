"""Our errors as torch's too, so that `except RuntimeError` around a collective goes on working."""

from torch.distributed import DistBackendError

import collective.errors as errors


class AuthError(errors.AuthError, DistBackendError):
    pass


class ClosedError(errors.ClosedError, DistBackendError):
    pass


class CollectiveTimeoutError(errors.CollectiveTimeoutError, DistBackendError):
    pass


class ConfigError(errors.ConfigError, DistBackendError):
    pass


class MismatchError(errors.MismatchError, DistBackendError):
    pass


class PeerLostError(errors.PeerLostError, DistBackendError):
    pass


class UsageError(errors.UsageError, DistBackendError):
    pass


class WaitTimeoutError(TimeoutError, DistBackendError):
    """`Work.wait(timeout)` gave up. The call goes on."""


_KINDS = (
    ConfigError,
    AuthError,
    ClosedError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    UsageError,
)


def for_torch(error: Exception) -> Exception:
    """The same text, ranks and class, with torch's class added."""
    if isinstance(error, errors.CollectiveError):
        for kind in _KINDS:
            if isinstance(error, kind.__bases__[0]):
                return kind(str(error), error.ranks)
    return error

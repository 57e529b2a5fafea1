"""Our errors as torch's too, so that `except RuntimeError` around a collective goes on working."""

from torch.distributed import DistBackendError

import collective.errors as ours


class _AlsoTorchs(DistBackendError):
    """Each subclass stands for its first base. Of two that fit an error, the earlier one wins."""


class ConfigError(ours.ConfigError, _AlsoTorchs):
    """The options are bad, or conflict with another rank's."""


class AuthError(ours.AuthError, _AlsoTorchs):
    """The token is wrong or missing."""


class ClosedError(ours.ClosedError, _AlsoTorchs):
    """The process group was used after it was destroyed, or in a forked child."""


class CollectiveTimeoutError(ours.CollectiveTimeoutError, _AlsoTorchs):
    """The time-out of the call, or of its process group, has passed."""


class MismatchError(ours.MismatchError, _AlsoTorchs):
    """The ranks made different calls. No tensor was changed."""


class PeerLostError(ours.PeerLostError, _AlsoTorchs):
    """A rank that was needed has gone."""


class UsageError(ours.UsageError, _AlsoTorchs):
    """This rank's arguments are invalid."""


class WaitTimeoutError(TimeoutError, DistBackendError):
    """`Work.wait(timeout)` gave up. The call goes on."""


def for_torch(error: Exception) -> Exception:
    """Return an error of the same cause, ranks and class, with torch's class added."""
    for kind in _AlsoTorchs.__subclasses__():
        if isinstance(error, ours.CollectiveError) and isinstance(error, kind.__bases__[0]):
            # torch has no `reform()`.
            return kind(str(error).replace("on after reform()", "on in a new group"), error.ranks)
    return error

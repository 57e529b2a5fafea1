"""What the tests of the C core's way in share."""

import contextlib
import importlib.util
import os
import sys
from unittest import mock

import numpy as np
import pytest

from collective import CollectiveError
from collective.calls.call import Call

needs_core = pytest.mark.skipif(
    "_COLLECTIVE_NO_CORE" in os.environ or not importlib.util.find_spec("collective._core"),
    reason="needs the C core",
)


@contextlib.contextmanager
def checked():
    """The ranks whose arguments Python looks at meanwhile, once for each time."""
    ranks, check = [], Call.check

    def counting(call):
        # The coordinator asks again when it describes a call, and then nothing is looked at.
        if not (call.request or call.refusal):
            ranks.append(call.rank)
        check(call)

    with mock.patch.object(Call, "check", counting):
        yield ranks


@contextlib.contextmanager
def in_core():
    """Every call in here is made, launched and ended by the core."""
    with checked() as ranks:
        yield
    assert ranks == []


def exactly(value):
    """Plain data that is equal for two values only if their types, orders and bits are."""
    torch = sys.modules.get("torch")
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    if torch and isinstance(value, torch.Tensor):
        dense = (
            value.detach()
            .resolve_conj()
            .resolve_neg()
            .reshape(-1)
            .clone(memory_format=torch.contiguous_format)
        )
        bits = dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return type(value), value.dtype, tuple(value.shape), value.requires_grad, bits
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.flags.writeable, value.tobytes()
    return type(value), repr(value)


def outcome(work):
    try:
        return exactly(work.wait(30))
    except CollectiveError as error:
        return type(error), error.ranks, str(error)

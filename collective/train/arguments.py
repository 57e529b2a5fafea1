"""The checks that this package's functions share."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from collective.client import Client
from collective.errors import UsageError, brief
from collective.extension import reraise_from_handler


def refusal(what: str, client: Client | None, complaint: object) -> UsageError:
    if client is None:
        return UsageError(f"{what}: {complaint}.")
    return UsageError(f"{what} on rank {client.rank}: {complaint}.", [client.rank])


@contextmanager
def checking(what: str, client: Client | None = None) -> Iterator[None]:
    """Turn a `TypeError` or `ValueError` into a `UsageError`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        reraise_from_handler(error)
        raise refusal(what, client, error) from None


def integer(value: Any, name: str, least: int | None = None, *, any_size: bool = False) -> int:
    try:
        number = operator.index(value)
    except TypeError as error:
        reraise_from_handler(error)
        raise ValueError(f"{name} must be an integer, not {brief(value)}") from None
    if number.bit_length() > 63 and not any_size:
        raise ValueError(f"{name} must be an integer of 64 bits, not {brief(number)}")
    if least is not None and number < least:
        raise ValueError(f"{name} must be {least} or more, not {number}")
    return number

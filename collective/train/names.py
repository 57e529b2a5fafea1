"""Tells one helper's calls from those of its client's other helpers."""

from collections import Counter
from weakref import WeakKeyDictionary

from collective.client import Client

_counts: WeakKeyDictionary[Client, Counter[str]] = WeakKeyDictionary()


def next_kind(client: Client, noun: str) -> str:
    """A client's k-th helper of one sort works with the k-th on the other ranks."""
    counts = _counts.setdefault(client, Counter())
    counts[noun] += 1
    return f"{noun} {counts[noun]}"

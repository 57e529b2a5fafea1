"""Bugs for `--plant`. Each is patched into the library in every node, and must fail the run."""

import itertools
import os
import threading

from msgspec.structs import replace

from collective import Client
from collective.protocol.fault import Fault

_PLANTED_CALL = 20


def wrong_value():
    """One element of one input is off by one."""
    all_reduce, calls = Client.all_reduce, itertools.count()

    def spoilt(client, x, *args, **terms):
        if terms.get("out") is x and next(calls) == _PLANTED_CALL:
            x[-1] += 1
        return all_reduce(client, x, *args, **terms)

    Client.all_reduce = spoilt


def repeated_message():
    send, calls = Client.send, itertools.count()

    def twice(client, *args, **terms):
        if next(calls) == _PLANTED_CALL:
            send(client, *args, **terms)
        return send(client, *args, **terms)

    Client.send = twice


def wrong_blame():
    """An error also names the rank after those at fault."""
    error = Fault.error

    def unjust(fault, label, group):
        following = {(rank + 1) % len(group.ranks) for rank in fault.ranks}
        return error(replace(fault, ranks=tuple(sorted({*fault.ranks, *following}))), label, group)

    Fault.error = unjust


def leak():
    """Each reform leaves a descriptor, a thread and 256 KiB behind."""
    reform, kept = Client.reform, []

    def leaky(client, **terms):
        kept.append((os.dup(1), os.urandom(256 << 10)))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return reform(client, **terms)

    Client.reform = leaky


PLANTS = {"value": wrong_value, "message": repeated_message, "blame": wrong_blame, "leak": leak}

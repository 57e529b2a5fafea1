"""Several nodes in this process, over real connections. Calls do not block, so one thread drives
all."""

import contextlib
import os
from unittest import mock

import collective
from collective.transport.hosts import host_identity
from tests.meeting import free_address
from tests.variant import varied


@contextlib.contextmanager
def nodes(layout, *, without_core=(), hosts=None, **options):
    """The coordinators of one job. `layout` has each node's `devices`; `without_core` run without
    C.

    `hosts` names the host that each node pretends to be on.
    """
    options = varied({"timeout": 30, "connect_timeout": 30, "environ": False, **options})
    if len(layout) > 1:
        options = {"address": free_address(), "num_nodes": len(layout), **options}
    coordinators = []
    try:
        for rank, devices in enumerate(layout):
            host = f"host {hosts[rank]}" if hosts else host_identity()
            with (
                mock.patch.dict(
                    os.environ, {"_COLLECTIVE_NO_CORE": "1"} if rank in without_core else {}
                ),
                mock.patch("collective.transport.hosts.host_identity", return_value=host),
            ):
                coordinators.append(collective.connect(node_rank=rank, devices=devices, **options))
        for coordinator in coordinators:
            coordinator.__enter__()
        yield coordinators
    finally:
        for closing in [coordinator.close(timeout=0) for coordinator in coordinators]:
            closing.wait(30)


@contextlib.contextmanager
def cluster(layout, **options):
    """The clients of one job, by rank."""
    with nodes(layout, **options) as coordinators:
        yield [client for coordinator in coordinators for client in coordinator.clients]


def each(clients, call):
    """The results of `call(client)`, made on every client before any is waited for."""
    return [work.wait(60) for work in [call(client) for client in clients]]


def errors(clients, call):
    """As `each`, but what every client raises, or None."""
    raised = []
    for work in [call(client) for client in clients]:
        try:
            work.wait(60)
            raised.append(None)
        except collective.CollectiveError as error:
            raised.append(error)
    return raised

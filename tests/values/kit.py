"""What the tests of values share: pairs of ranks, and every way to move a value between them."""

import pytest

from tests.jobs import cluster, each

# Between them, these have the C core's messages, a node of several ranks, and the Python executor.
JOBS = {"core": ([1, 1], ()), "one node": ([2], ()), "python": ([1, 1], (1,))}


@pytest.fixture(scope="module", params=JOBS)
def pair(request):
    layout, without_core = JOBS[request.param]
    with cluster(layout, without_core=without_core) as clients:
        yield clients


def _message(clients, x, out, *, posted):
    a, b = clients
    if posted:
        receive = b.recv(0, out=out)
    a.send(x, 1).wait(30)
    return (receive if posted else b.recv(0, out=out)).wait(30)


def _broadcast(clients, x, out):
    return each(clients, lambda c: c.broadcast(out=out) if c.rank else c.broadcast(x))[1]


def _gather(clients, x, out):
    outs = None if out is None else [out, []]
    return each(clients, lambda c: c.gather([] if c.rank else x, root=1, ragged=True, out=outs))[1][
        0
    ]


def _all_gather(clients, x, out):
    outs = [None, None if out is None else [out, []]]
    return each(clients, lambda c: c.all_gather([x, []][c.rank], ragged=True, out=outs[c.rank]))[1][
        0
    ]


def _scatter(clients, x, out):
    return each(clients, lambda c: c.scatter(out=out) if c.rank else c.scatter([[], x]))[1]


def _all_to_all(clients, x, out):
    parts, outs = [[[], x], [[], []]], [None, None if out is None else [out, []]]
    return each(clients, lambda c: c.all_to_all(parts[c.rank], out=outs[c.rank]))[1][0]


# Each moves `x` from rank 0 to rank 1 of a pair, into `out` unless that is None.
MOVES = {
    "posted recv": lambda *given: _message(*given, posted=True),
    "late recv": lambda *given: _message(*given, posted=False),
    "broadcast": _broadcast,
    "gather": _gather,
    "all_gather": _all_gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
}
every_move = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)

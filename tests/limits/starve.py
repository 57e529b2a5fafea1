"""Runs a job once for each of the core's allocations, which then fails. Needs failing_malloc.c.

Its arguments are the transport, how many allocations fail in a row, and the stride. It prints a
line of JSON for each job, with the errors of its calls and what it logged.
"""

import ctypes
import faulthandler
import itertools
import json
import logging.handlers
import sys

import numpy as np

from collective import CollectiveError
from tests.jobs import cluster
from tests.processes import PROMPT

fail_allocations = ctypes.CDLL(None).fail_allocations
SHORT, LONG = np.arange(8.0), np.arange(200_000.0)


def exchange(client, x):
    return [(client.send(x, 1 - client.rank), None), (client.recv(), x)]


# Each makes a rank's calls, and gives them with their right results.
STEPS = [
    lambda client: [(client.all_reduce(SHORT), 2 * SHORT)],
    lambda client: [(client.all_reduce(LONG, "mean", weight=1), LONG)],
    lambda client: [(client.all_gather(SHORT, ragged=True), [SHORT] * 2)],
    lambda client: exchange(client, SHORT),
    lambda client: exchange(client, LONG),
]


def errors_of(clients):
    """Every step is made twice, since the core makes a repeat by itself."""
    errors = []
    for step in STEPS * 2:
        for work, right in [call for client in clients for call in step(client)]:
            try:
                assert np.array_equal(work.wait(PROMPT), right)
            except CollectiveError as error:
                errors.append(str(error))
        if errors:
            break
    return errors


def main(transport, in_a_row, stride):
    logged = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("collective").addHandler(logged)
    for passing in itertools.count(0, stride):
        faulthandler.dump_traceback_later(3 * PROMPT, exit=True)
        with cluster([1, 1], transport=transport, timeout=60) as clients:
            fail_allocations(passing, in_a_row)
            try:
                errors = errors_of(clients)
            finally:
                failed = fail_allocations(0, 0)
        if not failed:
            return
        print(json.dumps([errors, [each.getMessage() for each in logged.buffer]]), flush=True)
        logged.flush()


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))

"""One node of the job. It reports each event as a line of JSON, with the host's monotonic time."""

import json
import os
import time

import numpy as np

import collective
from collective.train import sync_state

SIZES = [1, 1000, 40_000, 300_000]
RAMP = np.arange(max(SIZES), dtype=np.float32) % 1021
STEPS_BETWEEN_LOOKS = 4


def tell(event, client, **more):
    place = {"pid": os.getpid(), "rank": client.rank, "epoch": client.epoch}
    line = json.dumps({"event": event, "time": time.monotonic(), **place, **more})
    os.write(1, f"{line}\n".encode())


def expect(got, wanted):
    if not np.array_equal(got, wanted):
        raise AssertionError(f"wrong result: {got!r} for {wanted!r}")


def take_step(client, step, shared):
    """Calls of several kinds in flight at once. Every value is exact in float32."""
    rank, size, n = client.rank, client.world_size, SIZES[step % len(SIZES)]

    def own(rank):
        return RAMP[:n] + (step % 1000 + 3 * rank)

    everybody, root = np.stack([own(r) for r in range(size)]), step % size
    hop = 1 + step % max(size - 1, 1)
    shared[:n] = own(rank)
    checks = [
        (client.all_reduce(shared[:n], out=shared[:n]), everybody.sum(0)),
        (client.all_reduce(own(rank), "max", name="aside"), own(size - 1)),
        (client.broadcast(own(rank) if rank == root else None, root=root), own(root)),
        (client.all_gather(own(rank)[:100]), everybody[:, :100]),
        (client.recv((rank - hop) % size, tag=step), own((rank - hop) % size)),
        (client.send(own(rank), (rank + hop) % size, tag=step), None),
    ]
    failures = []
    for work, wanted in checks:
        try:
            expect(work.wait(), wanted)
        except collective.PeerLostError as error:
            failures.append(error)
    shared[:n] = np.nan  # a peer that still read it would get a wrong result
    if failures:
        raise failures[0]


def work(client):
    shared = client.empty(max(SIZES))
    state, step = (RAMP[:1000], 0) if client.epoch == 0 else (None, -1)
    while True:
        try:
            reached = step
            state, step = sync_state(client, state, step).wait()
            expect([step >= reached, *state], [True, *RAMP[:1000] + step])
            while True:
                take_step(client, step, shared)
                state, step = state + 1, step + 1
                tell("working", client, size=client.world_size)
                if step % STEPS_BETWEEN_LOOKS == 0 and client.joiners().wait():
                    break
                time.sleep(0.002)
        except collective.PeerLostError as error:
            tell("failed", client, ranks=error.ranks, text=str(error))
        try:
            client = client.reform().wait()
        except collective.CollectiveError as error:
            return tell("out", client, text=str(error))


def main(client):
    try:
        work(client)
    except collective.ClosedError as error:  # by Ctrl-C; a survivor that did so would count as hung
        tell("out", client, text=str(error))
    except Exception as error:
        tell("wrong", client, text=repr(error))
        raise

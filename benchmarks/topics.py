"""Topics, measured by the nodes of a job: node 0 publishes, and the others subscribe.

The processes are all on one machine, so they share a clock. Every value that arrives is checked.
"""

import statistics
import sys
import time
from collections import defaultdict
from typing import Any

import ml_dtypes
import numpy as np
import xxhash

import collective
from benchmarks.timing import run_scenario

_TENSORS = 64
_SHARE = 0.02


class Model:
    """A state dict of bfloat16 tensors with random bits, NaNs among them, in one flat array."""

    def __init__(self, nbytes: int) -> None:
        self._random = np.random.default_rng(0)
        self.bits = self._random.integers(0, 1 << 16, nbytes // 2, np.uint16)
        tensors = np.split(self.bits.view(ml_dtypes.bfloat16), _TENSORS)
        self.state = {f"layers.{index}.weight": each for index, each in enumerate(tensors)}

    def change(self, share: float) -> None:
        if share == 1:
            self.bits += 1
        else:
            places = self._random.choice(self.bits.size, int(share * self.bits.size), replace=False)
            self.bits[places] += 1

    def check(self, client: collective.Client, ranks: Any = None) -> None:
        digests = client.all_gather(xxhash.xxh3_64_intdigest(self.bits) >> 1).wait()
        if len(set(digests[ranks or slice(None)])) != 1:
            raise SystemExit("a subscriber got a wrong value")


def _publish(
    client: collective.Client, topic: Any, model: Model, gets: bool
) -> tuple[float, float]:
    """Return the seconds of `publish`, and from its end until the last subscriber has the value."""
    newest = client.broadcast(topic.version if client.is_main else 0).wait()
    waiting = topic.handle.get(after=newest, out=model.state) if gets else None
    client.barrier().wait()
    began = ended = 0.0
    if client.is_main:
        time.sleep(0.01)
        began = time.monotonic()
        topic.version = topic.handle.publish(model.state).wait()
        ended = time.monotonic()
    elif waiting is not None:
        waiting.wait()
        ended = time.monotonic()
    # The store's waiters sleep, where a collective's would take a core from the transfer.
    key = f"{topic.name} {newest}"
    if client.store.add(key, 1).wait() == client.world_size:
        client.store.set(f"{key} is over", True)
    client.store.wait(f"{key} is over").wait()
    times = client.all_gather(np.array([began, ended])).wait()
    return times[0, 1] - times[0, 0], times[1:, 1].max() - times[0, 1]


class _Topic:
    def __init__(self, owner: Any, name: str) -> None:
        self.handle, self.name, self.version = owner.topic(name), name, 0


def _sent_bytes() -> int:
    """Return all that loopback has carried, headers and the orchestrator's messages included."""
    with open("/proc/net/dev") as devices:
        return next(int(line.split()[1]) for line in devices if line.split()[0] == "lo:")


def _seconds(call: Any) -> float:
    began = time.monotonic()
    call()
    return time.monotonic() - began


def versions(client: collective.Client, rounds: int, nbytes: int) -> dict[str, float]:
    """Each round has new guests, so a first version finds no connection and no memory ready."""
    model, samples, gets = Model(nbytes), defaultdict(list), not client.is_main
    copy = model.bits.copy()
    for turn in range(-1, rounds):
        found = {}
        for _ in range(2):
            client.barrier().wait()
            seconds = _seconds(lambda: client.broadcast(model.state, out=model.state).wait())
            found["broadcast"] = client.all_reduce(seconds, "max").wait()
        if client.is_main:
            found["copy"] = _seconds(lambda: np.copyto(copy, model.bits))
            found["new copy"] = _seconds(model.bits.copy)
        with collective.attach() as guest:
            topic = _Topic(guest, f"round {turn}")
            for name, share in ("first", 1), ("all", 1), ("again", 1), ("few", _SHARE):
                if client.is_main:
                    model.change(share)
                before = _sent_bytes()
                found[f"publish {name}"], found[name] = _publish(client, topic, model, gets)
                found[f"bytes {name}"] = _sent_bytes() - before
                model.check(client)
        for name, figure in found.items() if turn >= 0 else ():
            samples[name].append(figure)
    return {name: statistics.median(figures) for name, figures in samples.items()}


def fan_out(client: collective.Client, rounds: int, nbytes: int) -> dict[str, float]:
    """All of the value changes with each version."""
    model, samples = Model(nbytes), defaultdict(list)
    topics = {name: _Topic(client, name) for name in ("one", "all")}
    pair = client.split(0 if client.rank < 2 else None).wait()
    for _ in range(rounds):
        client.barrier().wait()
        seconds = _seconds(lambda: pair and pair.broadcast(model.state, out=model.state).wait())
        samples["broadcast"].append(client.all_reduce(seconds, "max").wait())
        for name, topic in topics.items():
            ranks = list(range(2 if name == "one" else client.world_size))
            if client.is_main:
                model.change(1)
            samples[name].append(_publish(client, topic, model, client.rank in ranks[1:])[1])
            model.check(client, ranks)
    return {name: statistics.median(figures) for name, figures in samples.items()}


def memory(client: collective.Client, count: int, nbytes: int) -> dict[str, list[int]]:
    """The resident bytes of both ends, after a tenth of the versions and after all."""
    model, topic, found = Model(nbytes), client.topic("policy"), {}
    updates = topic.updates()
    for version in range(1, count + 1):
        if client.is_main:
            model.bits[version % 50 :: 50] += 1
            topic.publish(model.state).wait()
        elif next(updates).version != version:
            raise SystemExit("the subscriber got a wrong version")
        client.barrier().wait()
        if version in (count // 10, count):
            with open("/proc/self/status") as status:
                kib = next(int(line.split()[1]) for line in status if line.startswith("VmRSS"))
            found["last" if found else "early"] = client.all_gather(kib << 10).wait().tolist()
    return found


if __name__ == "__main__":
    run_scenario(globals()[sys.argv[1]], sys.argv[2:])

"""Reinforcement learning with workers that come and go, and that nobody waits for.

    pip install '.[examples]'
    python examples/async_rl.py

Two trainer ranks learn to balance CartPole's pole. They publish the policy on a topic, and workers
send episodes back through a queue. The workers are guests, so the trainers carry on as they were
when one is killed and another starts. A worker is `async_rl.py ADDRESS NAME`.
"""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

import gymnasium
import numpy as np
from numpy.typing import NDArray

import collective

STEPS, EPISODES_PER_RANK, LONGEST_EPISODE = 30, 8, 200
LEARNING_RATE, DISCOUNT = 15.0, 0.95
# A trainer drops an episode whose policy is more than this many versions old.
MAX_LAG = 3
# These are typical sizes of the cart's place and speed, and of the pole's angle and speed.
SCALES = np.array([1.0, 1.0, 0.1, 1.0])

Array = NDArray[np.float64]
Fate = Callable[[int, collective.Topic], Awaitable[None]]


class Episode(TypedDict):
    worker: str
    version: int
    fell: bool
    # Each step has its observation, negated if the cart was pushed left, and its action's chance.
    features: Array
    chances: Array


def chance(weights: Array, features: Array) -> Any:
    """The policy: how likely it is to push right."""
    return 1 / (1 + np.exp(-features @ weights))


def work(address: str, name: str) -> None:
    env, rng = gymnasium.make("CartPole-v1", LONGEST_EPISODE), np.random.default_rng()
    with collective.attach(address=address, name=name) as guest:
        # With so little room a worker waits for the trainers, rather than pile up old episodes.
        policy, rollouts = guest.topic("policy"), guest.queue("rollouts", max_bytes=16 << 10)
        while (update := policy.get().wait()).value is not None:
            observation, _ = env.reset()
            steps, fell, is_over = [], False, False
            while not (fell or is_over):
                features = observation / SCALES
                right = rng.random() < chance(update.value, features)
                steps.append(features if right else -features)
                observation, _, fell, is_over, _ = env.step(int(right))
            features = np.array(steps)
            chances = chance(update.value, features)
            episode = Episode(
                worker=name, version=update.version, fell=fell, features=features, chances=chances
            )
            rollouts.put(episode).wait()


def gradient(weights: Array, batch: list[Episode]) -> Array:
    """The policy gradient. As in IMPALA, capped ratios correct for the older policies."""
    features = np.concatenate([each["features"] for each in batch])
    # The closer a step came before a fall, the more it is to blame.
    blame = np.concatenate(
        [each["fell"] * DISCOUNT ** np.arange(len(each["chances"]))[::-1] for each in batch]
    )
    advantage, now = blame.mean() - blame, chance(weights, features)
    ratio = np.minimum(now / np.concatenate([each["chances"] for each in batch]), 1)
    return np.asarray((advantage * ratio * (1 - now)) @ features / len(features))


async def train(client: collective.Client, fate: Fate) -> None:
    policy, rollouts = client.topic("policy"), client.queue("rollouts")
    weights, used = np.zeros(4), Counter[str]()
    for version in range(1, STEPS + 1):
        if client.is_main:
            await policy.publish(weights, version)
        batch: list[Episode] = []
        while len(batch) < EPISODES_PER_RANK:
            episode = await rollouts.get()
            if version - episode["version"] <= MAX_LAG:
                batch.append(episode)
        used.update(episode["worker"] for episode in batch)
        length = np.mean([len(episode["chances"]) for episode in batch])
        slope, length = await client.all_reduce((gradient(weights, batch), length), "mean")
        weights += LEARNING_RATE * slope
        if client.is_main:
            if version == 1 or version % 5 == 0:
                workers = ", ".join(await policy.holders())
                print(f"version {version}: mean return {length:.0f}, with {workers}", flush=True)
            await fate(version, policy)
    if client.is_main:
        print(f"rank 0 used these episodes: {dict(sorted(used.items()))}", flush=True)
        # None tells the workers to leave, which each does once its last episodes were taken.
        await policy.publish(None)
        while await policy.holders():
            with contextlib.suppress(collective.CollectiveTimeoutError):
                await rollouts.get(timeout=0.05)


# The rest stages the show. On a cluster, something else starts the workers, and kills them.


def show() -> None:
    # While this socket lives, the kernel gives its port only to a listener that names it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    workers: dict[str, subprocess.Popen[bytes]] = {}

    def start(name: str) -> None:
        workers[name] = subprocess.Popen([sys.executable, __file__, address, name])

    async def fate(version: int, policy: collective.Topic) -> None:
        if version == 10:
            print(f"kill -9 {workers['worker-0'].pid} (worker-0)", flush=True)
            workers["worker-0"].kill()
            workers.pop("worker-0").wait()
        if version == 15:
            print("starting worker-3", flush=True)
            start("worker-3")
        # This training could be over before a new Python has started, so it pauses for that.
        while workers.keys() - await policy.holders():
            if any(each.poll() is not None for each in workers.values()):
                raise RuntimeError("a worker has failed")
            await asyncio.sleep(0.02)

    try:
        for index in range(3):
            start(f"worker-{index}")
        collective.run(train, fate, devices=2, address=address)
        if any(each.wait() for each in workers.values()):
            sys.exit("a worker has failed")
        print(f"all {len(workers)} workers have left")
    finally:
        holder.close()
        for each in workers.values():
            each.kill()
            each.wait()


if __name__ == "__main__":
    work(*sys.argv[1:]) if sys.argv[1:] else show()

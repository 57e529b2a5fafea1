"""Tools for testing the rendezvous: nodes on one uvloop loop, checked for leaks."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import os
import socket
import threading

import uvloop

from collective.cluster.orchestrator.service import query_status, serve
from collective.cluster.rendezvous import Rendezvous
from collective.config import Config
from collective.errors import PeerLostError
from collective.transport import overlay, sharing, sockets
from collective.transport.mesh import discard

_nodes = contextvars.ContextVar("nodes")


def descriptors(kinds=("socket:", "memfd:")):
    """This process's open files of these kinds."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return {entry for entry in found if any(kind in entry[1] for kind in kinds)}


def on_uvloop(test):
    """Run an async test, close its nodes, and fail it on a leak or a stray loop error."""

    async def checked(*args, **kwargs):
        stray, nodes = [], []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: stray.append(context))
        _nodes.set(nodes)
        before, threads = descriptors(), set(threading.enumerate())
        # The collector would close forgotten sockets, and so hide them.
        gc.disable()
        try:
            async with asyncio.timeout(60):
                await test(*args, **kwargs)
        finally:
            await asyncio.gather(*(node.close() for node in nodes))
            left = descriptors() - before
            gc.enable()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert not left
        assert set(threading.enumerate()) <= threads
        assert not stray

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(checked(*args, **kwargs))

    return run


class Node(Rendezvous):
    """A rendezvous that keeps its latest formation, and closes the connections with itself.

    `probes` holds a fake probe for each member id. A member without one has no connection.
    """

    def __init__(self, *, arena=None, compiled=True, report=lambda _: None, **options):
        async def probe(probe):
            return probe.member in self.probes and await self.probes[probe.member]()

        config = Config(**options)
        super().__init__(config, arena=arena, compiled=compiled, report=report, probe=probe)
        self.probes = {}
        self.formation = None
        self._meshes = []
        _nodes.get([]).append(self)

    async def enter(self, devices=("cpu",)):
        return self._keep(await super().enter(devices))

    async def reform(self, devices=("cpu",), min_nodes=1, timeout=20):
        return self._keep(await super().reform(devices, min_nodes, timeout))

    store = Rendezvous.request

    async def joiners(self, group, count):
        epoch = self.formation.epoch if self.formation else 0
        return await self.request("joiners", epoch, group, count)

    async def close(self):
        self._keep(None)
        await super().close()
        for mesh in self._meshes:
            await mesh.tasks.close()
            await mesh.connector.listener.tasks.close()

    @property
    def id(self):
        return self.formation.members[self.formation.node_rank].id

    def crash(self):
        """Every socket closes with no goodbye, as when a process is killed."""
        self._keep(None)
        self._stop()

    def _keep(self, formation):
        for connection in self.formation.connections.values() if self.formation else ():
            discard(connection)
        if self.formation:
            self.formation.mesh.close()
            self._meshes.append(self.formation.mesh)
        self.formation = formation
        return formation


def free_address(host="127.0.0.1"):
    """An address that the kernel gives to no other test meanwhile.

    Its port is left in TIME_WAIT, so for a minute only a listener that names it can have it.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection((host, port)):
            listener.accept()[0].close()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def start(count, address=None, devices=("cpu",), **options):
    options |= {"address": address or free_address(), "num_nodes": count}
    nodes = [Node(node_rank=rank, **options) for rank in range(count)]
    await asyncio.gather(*(node.enter(devices) for node in nodes))
    return nodes


@contextlib.asynccontextmanager
async def background(work):
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


@contextlib.asynccontextmanager
async def standalone(address="127.0.0.1:0", **options):
    bound = asyncio.get_running_loop().create_future()
    async with background(serve(Config(address=address, **options), bound.set_result)):
        yield await bound


async def job_status(address, holds=lambda job: True, name="default", **options):
    """The job's status, once there is one that `holds`."""
    while True:
        with contextlib.suppress(PeerLostError):
            job = (await query_status(Config(address=address, **options)))["jobs"].get(name)
            if job and holds(job):
                return job
        await asyncio.sleep(0.005)


async def check_mesh(*nodes):
    """The nodes agree on the epoch, and each connection reaches its node with no stray byte."""
    formations = [node.formation for node in nodes]
    assert [f.node_rank for f in formations] == list(range(len(formations[0].members)))
    assert len({(f.epoch, f.members, f.key) for f in formations}) == 1
    for f in formations:
        assert list(f.connections) == sorted(overlay.neighbours(f.node_rank, len(nodes)))
        for peer, connection in f.connections.items():
            await sockets.send(connection.socket, bytes([f.node_rank, peer]))
    for f in formations:
        for peer, connection in f.connections.items():
            assert await sockets.receive(connection.socket, 2) == bytes([peer, f.node_rank])


def lose_shared_memory_answers(monkeypatch):
    """From now on, only the listener succeeds in setting up shared memory."""
    receive = sharing.receive_descriptors

    async def lose_the_answer(sock, undo, most):
        held = await receive(sock, undo, most)
        if most == 1:
            raise OSError(24, "Too many open files")
        return held

    monkeypatch.setattr(sharing, "receive_descriptors", lose_the_answer)

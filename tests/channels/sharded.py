"""Ranks with sharded models, in processes that a test directs. It needs torch."""

import contextlib
import os
import pickle
import tempfile
import traceback
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import collective
from tests.torch_backend.ranks import PATIENCE, context, join


class Model(nn.Module):
    """Its sizes divide evenly by few counts of ranks, and `gate` has fewer rows than ranks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(1001, 64), nn.Linear(64, 1001, bias=False)
        self.up, self.down, self.gate = nn.Linear(64, 22), nn.Linear(22, 64), nn.Linear(64, 1)
        self.norm = nn.BatchNorm1d(64)
        self.head.weight = self.embedding.weight
        self.register_buffer("table", torch.randn(100, 64).T)

    def forward(self, tokens):
        hidden = self.norm(self.embedding(tokens))
        return self.head(self.down(self.up(hidden).relu()) * self.gate(hidden))


class Ranks(contextlib.ExitStack):
    """Processes in one torch job, which are guests of the party, or else its nodes."""

    def __init__(self, party, count, *, as_nodes=False):
        super().__init__()
        folder, forking = self.enter_context(tempfile.TemporaryDirectory()), context()
        self.processes, self._pipes = [], []
        for rank in range(count):
            ours, theirs = forking.Pipe()
            role = {"node_rank": rank, "num_nodes": count, "serve": False} if as_nodes else {}
            options = party.options | (role or {"name": f"trainer {rank}"})
            process = forking.Process(target=_serve, args=(theirs, folder, rank, count, options))
            with theirs:
                process.start()
            self.callback(process.join)
            self.callback(process.kill)
            self.processes.append(process)
            self._pipes.append(self.enter_context(ours))

    def do(self, function, *arguments, on=None, **named):
        """What `function(own, ...)` returns on these ranks, or its CollectiveError."""
        pipes = self._pipes if on is None else [self._pipes[rank] for rank in on]
        for pipe in pipes:
            pipe.send((function, arguments, named))
        answers = [pickle.loads(pipe.recv_bytes()) for pipe in pipes if pipe.poll(PATIENCE)]
        assert not (failures := [text for text, _ in answers if text]), failures[0]
        assert len(answers) == len(pipes), "a rank hung"
        return [answer for _, answer in answers]


def _serve(pipe, folder, rank, count, options):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join(folder, rank, count)
    with (collective.attach if "name" in options else collective.connect)(**options) as scope:
        own = SimpleNamespace(rank=rank, seat=getattr(scope, "client", scope), meshes={})
        while True:
            function, arguments, named = pipe.recv()
            try:
                answer = None, function(own, *arguments, **named)
            except collective.CollectiveError as error:
                answer = None, error
            except Exception:
                answer = traceback.format_exc(), None
            # A pipe's own pickler would move tensors to shared memory.
            pipe.send_bytes(pickle.dumps(answer))


# The rest runs on the ranks.


def use_mesh(own, ranks):
    """Every process must take part, even one that is not in the mesh."""
    if (key := repr(ranks)) not in own.meshes:
        names = ("dp", "tp")[: torch.tensor(ranks).ndim]
        own.meshes[key] = DeviceMesh("cpu", ranks, mesh_dim_names=names)
    own.mesh = own.meshes[key]


def _hold(own, model):
    own.model, own.value = model, model.state_dict()


def fsdp(own):
    """On a mesh with two axes this is HSDP."""
    _hold(own, fully_shard(Model(), mesh=own.mesh))


def fsdp_by_columns(own):
    def place(parameter):
        return Shard(1) if parameter.shape[1:] == (64,) else None

    _hold(own, fully_shard(Model(), mesh=own.mesh, shard_placement_fn=place))


def fsdp_and_tp(own):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(Model(), own.mesh["tp"], plan)
    _hold(own, fully_shard(model, mesh=own.mesh["dp"]))
    assert isinstance(own.value["up.weight"].placements[0], _StridedShard)
    assert own.value["gate.weight"].device_mesh == own.mesh["dp"]


def odd_placements(own):
    torch.manual_seed(0)

    def spread(shape, *placements, mesh=own.mesh):
        return distribute_tensor(torch.randn(shape).double(), mesh, placements, src_data_rank=None)

    own.value = {
        "both axes": spread((5, 7), Shard(0), Shard(1)),
        "one axis twice": spread((3, 9), Shard(-1), Shard(1)),
        "strided": spread((3, 13, 2), _StridedShard(1, split_factor=3), Replicate()),
        "transposed": spread((5, 7), Replicate(), Shard(0)).T,
        "replicated": spread((3,), Replicate(), Replicate()),
        "on a slice": spread((2, 5), Shard(1), mesh=own.mesh["tp"]),
        "one element": spread((1, 1), Shard(0), Shard(1)),
        "empty": spread((0, 4), Shard(0), Shard(1)),
        "no axes": spread((), Replicate(), Replicate()),
        "scalars": [spread((), Replicate(), Replicate()) for _ in range(3)],
    }


def tied_on_one_rank(own, rank):
    a, b = (torch.full((2,), own.rank + shift) for shift in (0.0, 10.0))
    shards = {"a": a, "b": a if own.rank == rank else b}
    own.value = {key: DTensor.from_local(x, own.mesh, [Shard(0)]) for key, x in shards.items()}


def counting(own, step, rows=2):
    """Each shard says at which step it was published."""
    shard = torch.full((rows,), float(step))
    own.value = {"w": DTensor.from_local(shard, own.mesh, [Shard(0)]), "rank": own.rank}


def partial(own, listed):
    tensor = DTensor.from_local(torch.ones(() if listed else 2).double(), own.mesh, [Partial()])
    own.value = {"w": [1.0, tensor] if listed else tensor}


def too_short(own):
    shard = torch.ones(1)
    own.value = {"w": DTensor.from_local(shard, own.mesh, [Shard(0)], shape=(8,), stride=(1,))}


def learn(own):
    """Take a step of training, which changes only a few rows of the embedding."""
    torch.manual_seed(own.rank)
    own.model(tokens := torch.randint(20, (8,)))[:, tokens].sum().backward()
    torch.optim.SGD(own.model.parameters(), 0.01).step()
    own.model.zero_grad()
    own.value = own.model.state_dict()


def gathered(own):
    def whole(x):
        if isinstance(x, list):
            return list(map(whole, x))
        return x.full_tensor() if isinstance(x, DTensor) else x

    return {key: whole(x) for key, x in own.value.items()}


def publish(own, topic, version=None, **named):
    return own.seat.topic(topic).publish(own.value, version, **named).wait()


def publish_steps(own, topic, steps, explicit):
    versions = []
    for step in steps:
        counting(own, step)
        versions.append(publish(own, topic, step if explicit else None))
    return versions


def get_into(own, topic):
    return own.seat.topic(topic).get(out=own.value).wait()


def put(own, queue):
    return own.seat.queue(queue).put(own.value).wait()

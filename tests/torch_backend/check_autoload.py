"""What the installed package does to a process that imports only torch: `make test-torch`.

`import torch` takes seconds, so there is one new interpreter for each way of starting, and every
job is forked from one of them. They import this module too, so it imports nothing of ours.
"""

import contextlib
import functools
import importlib
import inspect
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.xdist_group("autoload")

PATIENCE = 40
REPLACE = "COLLECTIVE_REPLACE"
REPLACED = f"{REPLACE}=gloo: torch.distributed runs on collective in place of Gloo."
HEAVY = {"collective", "ml_dtypes", "msgpack", "msgspec", "uvloop", "xxhash"}
_BREAK = "import sys; sys.modules.update(numpy=None, uvloop=None)"
# Each way of starting has its variables, and what it runs before `import torch`.
STARTS = {
    "plain": ({}, ""),
    "unhooked": ({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, ""),
    "replacing": ({REPLACE: "gloo"}, ""),
    "broken": ({REPLACE: "gloo"}, _BREAK),
    "ours first": ({REPLACE: "gloo"}, "import collective.torch"),
}


@pytest.fixture(scope="module")
def job():
    """`job(start, size, body, ...)` gives what each rank returned, and all that they logged."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("COLLECTIVE_", "TORCH_"))
    }
    with contextlib.ExitStack() as stack:

        @functools.cache
        def interpreter(start):
            variables, prelude = STARTS[start]
            code = f"{prelude}\nimport torch\nfrom {__name__} import serve\nserve()"
            child = subprocess.Popen(
                [sys.executable, "-c", code],
                cwd=Path(__file__).parents[2],
                env=inherited | variables | {"GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            return stack.enter_context(child)

        def run(start, size, body, *arguments):
            child = interpreter(start)
            print(json.dumps([size, body.__name__, arguments]), file=child.stdin, flush=True)
            codes, answers, log = json.loads(child.stdout.readline())
            assert codes == [0] * size, log
            return answers, log

        yield run


def serve():
    """Fork a job for each line of the input."""
    for line in sys.stdin:
        size, name, arguments = json.loads(line)
        with tempfile.TemporaryDirectory() as path:
            folder, forking = Path(path), multiprocessing.get_context("fork")
            ranks = [
                forking.Process(target=_rank, args=(rank, size, folder, name, arguments))
                for rank in range(size)
            ]
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + PATIENCE
            for rank in ranks:
                rank.join(max(0, deadline - time.monotonic()))
                rank.kill()
            answers = [json.loads(file.read_text()) for file in sorted(folder.glob("answer*"))]
            log = "".join(file.read_text() for file in sorted(folder.glob("log*")))
            print(json.dumps([[rank.exitcode for rank in ranks], answers, log]), flush=True)


def _rank(rank, size, folder, name, arguments):
    log = os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT)
    for stream in 1, 2:
        os.dup2(log, stream)
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=PATIENCE / 2)}
    join = functools.partial(
        dist.init_process_group, init_method=f"file://{folder}/store", **options
    )
    function = globals()[name]
    try:
        answer = getattr(function, "body", function)(join, *arguments)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    (folder / f"answer{rank}").write_text(json.dumps(answer))


def forked(start, size=1, says=()):
    """The body runs on each rank and gets `join(backend)`. The job must log the lines of `says`."""

    def decorate(body):
        def test(job, **parameters):
            _, log = job(start, size, test, parameters)
            assert [line for line in log.splitlines() if "collective" in line.lower()] == [*says]

        functools.update_wrapper(test, body)
        del test.__wrapped__
        # pytest gives the test a `job` where the body has its `join`.
        first, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="job"), *others])
        test.body = lambda join, parameters: body(join, **parameters)
        return test

    return decorate


def loaded():
    return sorted(name for name in HEAVY if sys.modules.get(name))


def runs_on(group=None):
    """Show that the group works, and return the name of what it runs on."""
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total.item() == dist.get_world_size(group)
    return (group or dist.group.WORLD).name()


def hook():
    """Do in an "unhooked" interpreter what `import torch` has left undone."""
    torch._import_device_backends()
    assert "_collective_torch" in sys.modules


def imports(join):
    return "_collective_torch" in sys.modules, loaded()


@pytest.mark.parametrize("start", ["plain", "replacing", "broken"])
def test_importing_torch_loads_only_the_hook(job, start):
    assert job(start, 1, imports)[0] == [[True, []]]


def traits(join, backend):
    join(backend)
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")]
    return {
        "classes": [repr(type(group)) for group in groups],
        "names": [runs_on(group) for group in groups],
        "backends": [dist.get_backend(group) for group in groups],
        "configs": [dist.get_backend_config(group) for group in groups],
        "known": dist.Backend.backend_list,
        "plugins": list(dist.Backend._plugins),
        "defaults": dist.Backend.default_device_backend_map,
        "available": [dist.is_backend_available(name) for name in ("gloo", "cpu:gloo", "other")],
        "loaded": loaded(),
    }


@pytest.mark.parametrize("backend", ["gloo", None, "cpu:gloo"])
def test_a_job_that_did_not_ask_is_unchanged(job, backend):
    answers, log = job("plain", 2, traits, backend)
    assert answers == job("unhooked", 2, traits, backend)[0]
    assert "collective" not in log.lower()


@pytest.mark.parametrize("backend", ["collective", "COLLECTIVE", "cpu:collective"])
@forked("plain", 2)
def test_the_name_needs_no_import(join, backend):
    join(backend)
    assert runs_on() == "collective" and dist.get_backend() == backend.lower()


@forked("plain", 2)
def test_a_sub_group_of_a_job_on_gloo_needs_no_import(join):
    join("gloo")
    assert runs_on(dist.new_group(backend="collective")) == "collective"
    assert runs_on() == runs_on(dist.new_group()) == "gloo"


@pytest.mark.parametrize("backend", ["collective", "cpu:collective"])
@forked("plain")
def test_the_backend_is_available_before_it_is_used(join, backend):
    assert dist.is_backend_available(backend)


@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo", None])
@forked("replacing", 2, says=[REPLACED])
def test_gloo_is_replaced_in_every_group_and_one_line_says_so(join, backend):
    join(backend)
    groups = [None, dist.new_group(), dist.new_group(backend="gloo")]
    assert [runs_on(group) for group in groups] == ["collective"] * 3
    dist.monitored_barrier(groups[-1])


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
def test_a_replaced_job_sees_the_names_that_it_expects(job, backend):
    (ours,), (gloos,) = (job(start, 1, traits, backend)[0] for start in ("replacing", "unhooked"))
    for trait in "backends", "configs", "defaults", "available":
        assert ours[trait] == gloos[trait]


@forked("replacing", 4, says=[REPLACED])
def test_a_device_mesh_is_replaced(join):
    join(None)
    mesh = init_device_mesh("cpu", (2, 2))
    assert [runs_on(group) for group in mesh.get_all_groups()] == ["collective"] * 2


@forked("replacing", says=[REPLACED])
def test_a_device_mesh_that_makes_the_default_group_is_replaced(join):
    # torch's own way of meeting would listen on every interface.
    torch.distributed.device_mesh.init_process_group = join
    assert runs_on(init_device_mesh("cpu", (1,)).get_group()) == "collective"


@pytest.mark.parametrize("backend", ["gloo", None, "cpu:gloo"])
@forked("replacing", says=[REPLACED])
def test_a_sharded_tensor_of_a_replaced_job_stays_on_the_cpu(join, backend):
    from torch.distributed._shard import sharded_tensor

    join(backend)
    shard = sharded_tensor.Shard.from_tensor_and_offsets(torch.ones(2), [0], 0)
    sharded_tensor.init_from_local_shards([shard], 2).gather(0, whole := torch.zeros(2))
    assert whole.tolist() == [1, 1]


@forked("replacing", says=[REPLACED])
def test_a_replaced_job_makes_no_group_of_gloos(join):
    # The tests of the frameworks rely on this: without its interface, Gloo cannot make a group.
    os.environ["GLOO_SOCKET_IFNAME"] = "missing"
    join("gloo")
    os.environ[REPLACE] = ""
    with pytest.raises(RuntimeError, match="missing"):
        dist.new_group(backend="gloo")


def register_fake():
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


MIXED = "cpu:gloo,cuda:fake"
KEPT = f"{REPLACE}=gloo: a group of {MIXED} mixes backends, so it keeps Gloo."


@forked("replacing", says=[KEPT])
def test_a_group_that_mixes_backends_keeps_gloo_and_says_so_once(join):
    register_fake()
    join(MIXED)
    for group in dist.group.WORLD, dist.new_group():
        dist.all_reduce(torch.ones(1), group=group)
        assert group._get_backend(torch.device("cpu")).name() == "gloo"
    assert loaded() == []


@forked("replacing")
def test_another_backend_is_not_replaced(join):
    register_fake()
    join("fake")
    assert type(dist.group.WORLD) is dist.ProcessGroup and loaded() == []


@pytest.mark.parametrize("value", ["nccl", "1", "gloo,nccl", " "])
@forked("unhooked")
def test_a_bad_value_fails_the_group_and_not_the_import(join, value):
    os.environ[REPLACE] = value
    hook()
    with pytest.raises(dist.DistBackendError, match=f"{REPLACE} must be .*{value!r}") as caught:
        join("gloo")
    assert isinstance(caught.value, sys.modules["collective"].ConfigError)
    assert not dist.is_initialized()


@forked("unhooked")
def test_an_empty_value_is_none(join):
    os.environ[REPLACE] = ""
    hook()
    join("gloo")
    assert runs_on() == "gloo" and loaded() == []


@forked("unhooked", says=[REPLACED])
def test_the_value_may_be_in_capitals(join):
    os.environ[REPLACE] = "GLOO"
    hook()
    join("gloo")
    assert runs_on() == "collective"


@forked("ours first", 2, says=[REPLACED])
def test_our_module_may_be_imported_before_torch(join):
    join("gloo")
    assert runs_on() == runs_on(dist.new_group(backend="collective")) == "collective"


@forked("unhooked", 2, says=[REPLACED])
def test_our_import_does_what_a_disabled_hook_would_have(join):
    os.environ[REPLACE] = "gloo"
    import collective.torch  # noqa: F401

    join("gloo")
    assert runs_on() == "collective"


@pytest.mark.parametrize("backend", ["gloo", "collective"])
@forked("broken")
def test_a_broken_installation_fails_only_a_job_that_asks_for_it(join, backend):
    with pytest.raises((ImportError, RuntimeError)) as caught:
        join(backend)
    assert (caught.value.__cause__ or caught.value).name.startswith(("numpy", "uvloop"))
    del os.environ[REPLACE]
    join("gloo")
    assert runs_on() == "gloo"


def hook_into_strange_torch(join, change, value):
    os.environ[REPLACE] = value
    with pytest.MonkeyPatch.context() as patch:
        exec(change, {"patch": patch, "torch": torch, "dist": dist})
        hook()
    assert loaded() == []


@pytest.mark.parametrize(
    "change",
    [
        "patch.delattr(dist, 'Backend')",
        "patch.delattr(dist, 'BackendConfig')",
        "patch.delattr(dist, 'is_available')",
        "patch.setattr(dist, 'is_available', lambda: False)",
        "patch.setattr(torch, '__version__', '3.0a0+git')",
        "patch.setattr(torch, '__version__', 'unknown')",
    ],
)
def test_a_strange_torch_is_imported_without_a_word(job, change):
    assert job("unhooked", 1, hook_into_strange_torch, change, "")[1] == ""


def test_a_job_is_told_if_gloo_cannot_be_replaced(job):
    change = "patch.delattr(dist.BackendConfig, 'get_device_backend_map')"
    _, log = job("unhooked", 1, hook_into_strange_torch, change, "gloo")
    assert "collective cannot hook into torch" in log and "get_device_backend_map" in log

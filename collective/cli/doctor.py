"""`collective doctor`. Each check returns a verdict and a line, or raises what is wrong."""

import contextlib
import importlib.metadata
import os
import platform
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

import collective.extension as extension
from collective.cli.cases import Inputs, on_host
from collective.client import Client
from collective.config import Options, choose
from collective.errors import CollectiveError, ConfigError, printable
from collective.runner import run
from collective.startup import connect

Finding = tuple[str, str]

OK, ABSENT, SLOW, FAILED = "ok", "--", "slow", "FAIL"
_STYLES = {OK: "green", ABSENT: "dim", SLOW: "yellow", FAILED: "bold red"}
_SELF_TEST_SECONDS = 20


def examine() -> int:
    """Print every check. Returns 1 if any failed; what is merely absent is no failure."""
    console = Console(soft_wrap=True)
    verdicts = []
    for name, check in _checks():
        try:
            verdict, text = check()
        except Exception as error:
            verdict, text = FAILED, f"{type(error).__name__}: {error}"
        verdicts.append(verdict)
        label = f"{verdict:<5}", _STYLES[verdict]
        console.print(Text.assemble(label, f"{name:<15}", printable(text)))
    return int(FAILED in verdicts)


def _checks() -> Iterator[tuple[str, Callable[[], Finding]]]:
    yield "collective", _versions
    yield "compiled core", _core
    yield "shared memory", _shared_memory
    yield "encryption", _encryption
    yield "CuPy", _cupy
    yield "GPUs", _gpus
    # If there are none, `_gpus` has just said why.
    with contextlib.suppress(ConfigError):
        for index in range(extension.count_gpus()):
            yield f"cuda:{index}", partial(check_gpu, index)
        yield "CUDA IPC", check_cuda_ipc
    yield "launcher", _launcher
    yield "settings", _settings
    for transport in "tcp", "shm":
        yield f"self-test, {transport}", partial(_transport, transport)


def _versions() -> Finding:
    try:
        version = importlib.metadata.version("collective-runtime")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    python, cores = platform.python_version(), len(os.sched_getaffinity(0))
    return OK, f"{version}; Python {python}, NumPy {np.__version__}, {cores} cores"


def _core() -> Finding:
    if not extension.has_compiled_core():
        return (
            SLOW,
            "none, so the slower Python executor runs. Reinstall with a C compiler present.",
        )
    return OK, f"in use, with {extension.instruction_set()} kernels"


def _shared_memory() -> Finding:
    if not extension.has_compiled_core():
        return SLOW, "needs the compiled core; the nodes of a host will use TCP"
    try:
        extension.check_shared_memory()
    except OSError as error:
        return SLOW, f"memory files do not work here: {error}"
    return OK, "anonymous memory files; the size of /dev/shm does not matter"


def _encryption() -> Finding:
    try:
        version = extension.require_tls().version
    except ConfigError as error:
        is_wanted = choose(None, True, {}, ["encrypt"]).get("encrypt")
        return FAILED if is_wanted else ABSENT, str(error)
    return OK, f"TLS 1.3 from {version}; {self_test([1, 1], transport='tcp', encrypt=True)}"


def _cupy() -> Finding:
    try:
        import cupy
    except ImportError:
        return ABSENT, f"not usable; only GPUs need it. {extension.cupy_advice()}"
    return OK, str(cupy.__version__)


def _gpus() -> Finding:
    try:
        count = extension.count_gpus()
    except ConfigError as error:
        return ABSENT, str(error)
    return OK, f"{count} visible; {self_test([[f'cuda:{index}' for index in range(count)]] * 2)}"


def check_gpu(index: int) -> Finding:
    """Compare a mean in place, of numbers from the subnormal to the large, with NumPy's."""
    description = extension.describe_gpu(index)
    bits = np.random.default_rng(0).integers(0, 0x7E00_0000, (2, 100_003), np.uint32)
    bits[:, ::2] >>= 8
    values = bits.view(np.float32)

    def is_right(client: Client) -> bool:
        x = Inputs(client, values.dtype, shared=False).place(values[client.rank])
        mean = on_host(client.all_reduce(x, "mean", out=x).wait())
        return np.array_equal(mean, (values[0] + values[1]) / np.float32(2))

    # The GPU before it takes part, so that the path between GPUs is tried too.
    devices = [f"cuda:{index}", f"cuda:{max(index - 1, 0)}"]
    try:
        if all(run(is_right, devices=devices, timeout=_SELF_TEST_SECONDS, environ=False)):
            return OK, f"{description}; its kernel gives the CPU's bits"
    except (CollectiveError, RuntimeError) as error:
        return FAILED, f"{description}; {error}"
    return FAILED, f"{description}; its mean of two arrays differs from the CPU's"


def check_cuda_ipc() -> Finding:
    """Say which way GPU data takes between nodes: one on each GPU, or two on the only one."""
    count, options = extension.count_gpus(), choose(None, True, {}, ["cuda_ipc", "transport"])
    layout = [[f"cuda:{index % count}"] for index in range(max(count, 2))]
    with _job(layout, **options) as clients:
        works = [client.all_gather(np.full(64, client.rank)) for client in clients]
        if any(on_host(work.wait())[:, -1].tolist() != [*range(len(layout))] for work in works):
            return FAILED, "an all-gather between GPUs gave wrong numbers"
        troubles = [why for client in clients for why in extension.why_staged(client).values()]
    if not troubles:
        return OK, "between the nodes of a host, data goes from GPU to GPU"
    share = "all" if len(troubles) == len(layout) * (len(layout) - 1) else "some"
    return SLOW, f"between {share} nodes of a host, data passes through the host: {troubles[0]}"


def _launcher() -> Finding:
    """Say what this process would join, given its variables."""
    place = extension.place_node()
    config = place.config
    if config.address is None and place.launcher is None and place.meeting is None:
        return ABSENT, "none; this process would be a job's only node"
    node = "a node" if config.node_rank is None else f"node {config.node_rank}"
    text = f"{node} of {config.num_nodes} in job {config.job!r}"
    if config.address or place.meeting:
        text += f", meeting {place.meeting.place}" if place.meeting else f" at {config.address}"
    return OK, f"{place.launcher.name}: {text}" if place.launcher else text


def _settings() -> Finding:
    known = {f"COLLECTIVE_{name.upper()}" for name in [*Options.__annotations__, "trace"]}
    given = sorted(name for name in os.environ if name.startswith("COLLECTIVE_"))
    if unknown := [name for name in given if name not in known]:
        return FAILED, f"no option is called {', '.join(unknown)}"
    shown = [name if "TOKEN" in name else f"{name}={os.environ[name]}" for name in given]
    return (OK, " ".join(shown)) if given else (ABSENT, "no COLLECTIVE_* variable is set")


def _transport(transport: str) -> Finding:
    if transport == "shm" and _shared_memory()[0] != OK:
        return ABSENT, "not run"
    return OK, self_test([2, 2], transport=transport)


def self_test(layout: Sequence[Any], **options: Any) -> str:
    """All-reduce among nodes in this process, which have these `devices`. Raises if it is wrong."""
    with _job(layout, **options) as clients:
        for dtype, count in (("int64", 3), ("float32", 300_001), ("bfloat16", 70_001)):
            makers = [Inputs(client, extension.dtype_of(dtype), shared=False) for client in clients]
            inputs = [maker.place(maker.of(rank, count)) for rank, maker in enumerate(makers)]
            works = [client.all_reduce(x) for client, x in zip(clients, inputs, strict=True)]
            for rank, work in enumerate(works):
                if not np.array_equal(on_host(work.wait()), makers[0].total(count)):
                    raise CollectiveError(f"rank {rank} got a wrong {dtype} sum", [rank])
    return f"{len(clients)} ranks on {len(layout)} nodes got the right sums"


@contextlib.contextmanager
def _job(layout: Sequence[Any], **options: Any) -> Iterator[list[Client]]:
    with contextlib.ExitStack() as stack:
        # Bound but not listening, it keeps the port for the orchestrator, which may share it.
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        options |= {
            "address": f"127.0.0.1:{holder.getsockname()[1]}",
            "num_nodes": len(layout),
            "token": secrets.token_hex(16),
            "timeout": _SELF_TEST_SECONDS,
            "connect_timeout": _SELF_TEST_SECONDS,
            "environ": False,
        }
        nodes = []
        for rank, devices in enumerate(layout):
            nodes.append(connect(node_rank=rank, devices=devices, **options))
            stack.callback(lambda node: node.close().wait(), nodes[-1])
        yield [client for node in nodes for client in node.clients]

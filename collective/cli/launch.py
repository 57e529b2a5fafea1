"""`collective run`: the node processes of one job, from their start to the end of the last one."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from collective.cli.output import Output
from collective.config import Config, resolve
from collective.errors import ConfigError
from collective.extension import serve, share_of_gpus

# After a failure, the other nodes get this long to hear of it and report it.
_FAILURE_SECONDS = 2.0
# After a signal, they get this long before they are killed.
_SIGNAL_SECONDS = 0.5
_POLL_SECONDS = 0.01
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# It leads the nodes' process group, and kills it when the launcher's end of its input closes.
_GUARD = "trap '' INT TERM HUP QUIT TSTP; echo; read line; kill -s KILL 0"


def python_command(script: Sequence[str], module: bool) -> list[str]:
    if not module and not os.path.exists(script[0]):
        hint = " Leave out `python`." if script[0].startswith("python") else ""
        raise ConfigError(f"there is no script {script[0]!r}.{hint}")
    return [sys.executable, "-m" if module else "--", *script]


def launch(command: Sequence[str], options: dict[str, Any], *, label_stdout: bool = True) -> int:
    """Run `command` once for each node, and return the exit code. No process outlives this one."""
    own_address = not (options.get("address") or os.environ.get("COLLECTIVE_ADDRESS", "").strip())
    if own_address:
        options = {**options, "address": "127.0.0.1:0"}
    config = resolve(node_rank=None, **options)
    if own_address and config.token is None:
        config = resolve(config, token=secrets.token_hex(16))

    job = _Job(label_stdout)
    with _guarded_group() as group:
        code = asyncio.run(job.run(command, config, group, own_address))
    job.conclude()
    return code


class _Job:
    def __init__(self, label_stdout: bool) -> None:
        self._label_stdout = label_stdout
        self._output = Output()
        self._nodes: list[Popen[bytes]] = []
        # This maps nodes to their exit codes, in the order in which they ended.
        self._ended: dict[int, int] = {}
        self._signal = 0
        self._verdict: list[str] = []

    async def run(self, command: Sequence[str], config: Config, group: int, host: bool) -> int:
        loop = asyncio.get_running_loop()
        for number in _STOPPING:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, setattr, self, "_signal", number)
        loop.add_signal_handler(signal.SIGTSTP, _suspend, group)
        async with _orchestrator(config) if host else contextlib.nullcontext(config.address) as at:
            for node, variables in enumerate(_environments(config, str(at))):
                label = f"[node {node:>{len(str(config.num_nodes - 1))}}] "
                self._start(command, variables, label, group)
            await self._until(lambda: self._signal or any(self._ended.values()))
            await self._until(lambda: self._signal, _FAILURE_SECONDS)
            failed = {node: code for node, code in self._ended.items() if code}
            running = len(self._nodes) - len(self._ended)
            os.killpg(group, self._signal or signal.SIGTERM)
            await self._until(lambda: False, _SIGNAL_SECONDS)
        if self._signal:
            return 128 + self._signal
        # A node's failure makes the others raise, and so exit with 1, perhaps before it has.
        ordered = sorted(failed.items(), key=lambda item: item[1] == 1)
        self._verdict = [f"node {node} {_fate(code)}" for node, code in ordered]
        if running:
            self._verdict.append(f"stopped the {running} still running")
        return next((code if code > 0 else 128 - code for _, code in ordered), 0)

    def conclude(self) -> None:
        """Reap the dead process group, and pass on the rest of its output."""
        for node in self._nodes:
            # It may have left the group.
            node.kill()
            node.wait()
        self._output.close(0.2 if self._signal else None)
        if self._verdict:
            self._output.say("; ".join(self._verdict) + ".")

    def _start(
        self, command: Sequence[str], variables: dict[str, str], label: str, group: int
    ) -> None:
        out_label = label if self._label_stdout else ""
        with self._output.open(out_label, 1) as out, self._output.open(label, 2) as err:
            node = Popen(
                command, env=variables, stdin=DEVNULL, stdout=out, stderr=err, process_group=group
            )
            self._nodes.append(node)

    async def _until(self, condition: Callable[[], object], seconds: float = float("inf")) -> None:
        """Wait until the condition holds, the time is up, or every node has ended."""
        deadline = time.monotonic() + seconds
        while True:
            for number, node in enumerate(self._nodes):
                if (code := node.poll()) is not None:
                    self._ended.setdefault(number, code)
            if len(self._ended) == len(self._nodes) or condition() or time.monotonic() > deadline:
                return
            await asyncio.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _guarded_group() -> Iterator[int]:
    """Make a process group that dies at the end of the block, or when this process does."""
    with Popen(["/bin/sh", "-c", _GUARD], stdin=PIPE, stdout=PIPE, process_group=0) as sh:
        assert sh.stdout is not None
        sh.stdout.readline()
        yield sh.pid


@contextlib.asynccontextmanager
async def _orchestrator(config: Config) -> AsyncIterator[str]:
    """The launcher keeps the port that it was given, so nothing can take it in between."""
    bound: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve(config, bound.set_result))
    either: list[asyncio.Future[Any]] = [bound, serving]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if serving.done():
        serving.result()
    try:
        yield bound.result()
    finally:
        serving.cancel()
        await asyncio.wait([serving])


def _environments(config: Config, address: str) -> Iterator[dict[str, str]]:
    nodes, devices = config.num_nodes, config.devices
    shares = [share_of_gpus(node, nodes) if devices == "cuda" else devices for node in range(nodes)]
    ranks = sum(share if isinstance(share, int) else len(share) for share in shares)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
        "PYTHONUNBUFFERED": "1",
    }
    for node, share in enumerate(shares):
        yield {
            **defaults,
            **os.environ,
            "COLLECTIVE_ADDRESS": address,
            "COLLECTIVE_TOKEN": config.token or "",
            "COLLECTIVE_NUM_NODES": str(nodes),
            "COLLECTIVE_NODE_RANK": "" if config.join else str(node),
            "COLLECTIVE_DEVICES": str(share) if isinstance(share, int) else ",".join(share),
        }


def _suspend(group: int) -> None:
    """Pass on Ctrl-Z, which reaches only the launcher."""
    os.killpg(group, signal.SIGTSTP)
    os.kill(os.getpid(), signal.SIGSTOP)
    os.killpg(group, signal.SIGCONT)


def _fate(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"

"""Looking at jobs as their user does, on hosts of a test's own.

Without an address the commands find all of this user's jobs in their network namespace. So whatever
runs them that way first enters a host of `tests/network.py`, where only the test's jobs are.
"""

import contextlib
import ctypes
import json
import os
import urllib.request

import pytest

from tests.commands import invoke, started


def namespaces(host):
    """The folder of a host's namespaces, which another process can `enter` too."""
    return f"/proc/{host.prefix[host.prefix.index('-t') + 1]}/ns"


def enter(folder):
    """Move this thread, and those that it starts, to that network and host name."""
    for kind in "net", "uts":
        with open(f"{folder}/{kind}") as file:
            _set_namespace(file)


@contextlib.contextmanager
def on(host):
    with open("/proc/thread-self/ns/net") as net, open("/proc/thread-self/ns/uts") as uts:
        try:
            enter(namespaces(host))
            yield
        finally:
            _set_namespace(net)
            _set_namespace(uts)


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def text_on(host, capsys, *arguments):
    """The lines of `collective status`, with single spaces."""
    with on(host):
        code, out, err = invoke(capsys, "status", *arguments)
    assert (code, err) == (0, "")
    return [" ".join(line.split()) for line in out.splitlines()]


def status_on(host, capsys, *arguments):
    return json.loads("".join(text_on(host, capsys, "--json", *arguments)))


def functions(rank):
    """The functions in each of a rank's stacks."""
    return [[frame["function"] for frame in stack["frames"]] for stack in rank["stacks"]]


class Samples(list):
    def by(self, label, name, **labels):
        """The values of the metric `collective_NAME` that have these labels, by one more."""
        return {
            each.labels.get(label): each.value
            for each in self
            if each.name == f"collective_{name}" and labels.items() <= each.labels.items()
        }


@contextlib.contextmanager
def exporter(*arguments, **variables):
    """The process of `collective metrics`, and a function that scrapes it."""
    parser = pytest.importorskip("prometheus_client.parser", reason="needs the metrics extra")
    with started("metrics", *arguments, "--listen", "127.0.0.1:0", **variables) as process:
        line = process.stdout.readline()
        assert line.startswith("serving at http://127.0.0.1:"), process.stderr.read()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            with opener.open(line.split()[-1], timeout=30) as response:
                families = parser.text_string_to_metric_families(response.read().decode())
            return Samples(sample for family in families for sample in family.samples)

        yield process, scrape

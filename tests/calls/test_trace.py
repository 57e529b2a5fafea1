"""The timeline that COLLECTIVE_TRACE writes."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import collective
from tests.jobs import cluster, each, errors


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTIVE_TRACE", str(tmp_path / "new"))
    return tmp_path / "new"


def spans(path):
    """By rank, in order of beginning. Fails if a row's spans overlap or run backwards."""
    found, rows, latest, ranks = {}, {}, {}, {}
    for event in json.loads(path.read_text() + "]"):
        if event["ph"] == "M":
            if event["name"] == "process_name":
                ranks[event["pid"]] = event["args"]["name"]
            continue
        row = event["pid"], event["tid"]
        assert event["ts"] >= latest.get(row, 0)
        latest[row] = event["ts"]
        if event["ph"] == "B":
            assert row not in rows
            rows[row] = {"name": event["name"], "row": row, "began": event["ts"], **event["args"]}
            found.setdefault(int(ranks[row[0]].removeprefix("rank ")), []).append(rows[row])
        else:
            rows.pop(row).update(event["args"], ended=event["ts"])
    return found


@pytest.mark.parametrize("layout", [[1, 1], [2, 1]])
def test_every_call_of_every_rank_is_one_span_in_one_file(directory, layout):
    with cluster(layout) as clients:
        for _ in range(5):
            each(clients, lambda client: client.all_reduce(np.ones(6, np.float32)))
        each(clients, lambda client: client.barrier(name='a "name"'))
        clients[0].send(np.ones(3), 1).wait()
        clients[1].recv().wait()
    (path,) = directory.iterdir()
    found = spans(path)
    assert sorted(found) == list(range(sum(layout)))
    for own in found.values():
        assert [(s["call"], s["bytes"]) for s in own[:6]] == [
            *[(f"all_reduce #{n}", 24) for n in range(1, 6)],
            ("barrier 'a \"name\"' #1", 0),
        ]
        assert all(s["at"].startswith("test_trace.py:") and "ended" in s for s in own)
    assert [(s["name"], s["bytes"]) for s in found[0][6:]] == [("send", 24)]
    assert [(s["name"], s["bytes"], s["source"]) for s in found[1][6:]] == [("recv", 24, 0)]


@pytest.mark.parametrize("layout", [[1, 1], [2]])
def test_calls_in_flight_get_rows_of_their_own_and_name_the_straggler(directory, layout):
    with cluster(layout) as (early, late):
        works = [early.all_reduce(np.ones(2)) for _ in range(3)]
        time.sleep(0.05)
        works += [late.all_reduce(np.ones(2)) for _ in range(3)]
        for work in works:
            work.wait()
    own = spans(*directory.iterdir())[0]
    assert len({span["row"] for span in own}) == 3
    assert all(span["waited_for"] == 1 and span["waited_us"] > 0 for span in own)


def test_errors_are_on_their_spans(directory):
    with cluster([1, 1]) as clients:
        errors(clients, lambda client: client.all_reduce(np.ones(2), ["sum", "up"][client.rank]))
        errors(clients, lambda client: client.send(1, 7))
    errors(clients, lambda client: client.barrier())
    found = spans(*directory.iterdir())
    assert [[span["error"].partition(":")[0] for span in found[rank]] for rank in (0, 1)] == [
        ["MismatchError", "UsageError", "ClosedError"],
        ["UsageError", "UsageError", "ClosedError"],
    ]


def test_each_epoch_has_a_file_and_nothing_is_kept(directory):
    with cluster([1, 1]) as clients:
        clients = each(clients, lambda client: client.reform())
        for _ in range(50):
            each(clients, lambda client: client.barrier())
    first, second = sorted(directory.iterdir())
    assert [(s["name"], "ended" in s) for s in spans(first)[1]] == [("reform", True)]
    assert len(spans(second)[1]) == 50
    assert not any(client._queue.pending for client in clients)
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    assert not any(os.path.realpath(link).startswith(str(directory)) for link in links)


def test_a_killed_process_leaves_the_call_that_it_was_in(directory):
    script = """if True:
        import os, collective
        client = collective.connect().client
        client.barrier().wait()
        client.recv()
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    own = spans(*directory.iterdir())[0]
    assert [(s["name"], "ended" in s) for s in own] == [("barrier", True), ("recv", False)]


def test_a_path_that_is_no_directory_is_refused_at_once(directory):
    directory.write_text("mine")
    with pytest.raises(collective.ConfigError, match="COLLECTIVE_TRACE must name a directory"):
        collective.connect()
    assert directory.read_text() == "mine"


def test_the_job_goes_on_if_the_file_cannot_be_written(directory, caplog):
    with cluster([2]) as clients:
        directory.rmdir()
        assert each(clients, lambda client: client.all_reduce(2)) == [4, 4]
    assert caplog.text.count("tracing has stopped") == 1

"""`collective bench` and `collective doctor`."""

import json
import re

import pytest

from collective import Client
from collective.cli.bench import read_sizes
from collective.cli.cases import OPERATIONS
from tests.commands import finished, invoke, started
from tests.meeting import free_address

BUS = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1, "send_recv": 1, "barrier": 1}


@pytest.fixture
def off_by_one(monkeypatch):
    """Rank 1's all-reduces of arrays come out wrong in one element."""
    real = Client.all_reduce

    def all_reduce(self, x, *args, **options):
        if self.rank == 1 and hasattr(x, "shape"):
            x = x.copy()
            x[-1] += 1
        return real(self, x, *args, **options)

    monkeypatch.setattr(Client, "all_reduce", all_reduce)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("op", OPERATIONS)
def test_every_operation_is_timed_and_right(capsys, op, dtype):
    options = ["--devices", 3, "--dtype", dtype, "--sizes", "6,3K", "--iters", 2, "--json"]
    code, out, _ = invoke(capsys, "bench", op, *options)
    report = json.loads(out)
    assert (code, report["wrong"], report["ranks"]) == (0, 0, 3)
    assert [row["bytes"] for row in report["rows"]] == ([0] if op == "barrier" else [6, 3072])
    row = report["rows"][-1]
    timed = row["out_of_place"]
    assert timed["algbw"] == pytest.approx(row["bytes"] / timed["time_us"] / 1e3)
    assert timed["busbw"] == pytest.approx(timed["algbw"] * BUS.get(op, 2 / 3))


def test_wrong_elements_are_counted_and_fail_the_command(capsys, off_by_one):
    code, out, err = invoke(capsys, "bench", "allreduce", "-d", 2, "--sizes", "1K", "--iters", 1)
    columns = out.splitlines()[4].split()
    assert columns[:5] == ["1024", "256", "float32", "sum", "-1"]
    assert (columns[8], columns[12]) == ("2", "2")
    assert (code, err) == (1, "collective: 4 elements were wrong.\n")


def test_it_starts_two_nodes_and_draws(tmp_path):
    pytest.importorskip("matplotlib", reason="needs the plots extra")
    plot = tmp_path / "sweep.svg"
    code, out, _ = finished(
        "bench", "all_gather", "--sizes", "1M", "--shared", "--json", "--plot", plot
    )
    assert (code, json.loads(out)["nodes"], json.loads(out)["wrong"]) == (0, 2, 0)
    assert "bus bandwidth" in plot.read_text()


def test_with_a_launchers_settings_it_is_one_node(capsys, monkeypatch):
    arguments = "bench", "send_recv", "--sizes", "64K", "--iters", 2, "--json"
    variables = {"COLLECTIVE_ADDRESS": free_address(), "COLLECTIVE_NUM_NODES": "2"}
    for name, value in {**variables, "COLLECTIVE_NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with started(*arguments, COLLECTIVE_NODE_RANK="1", **variables) as other:
        code, out, _ = invoke(capsys, *arguments)
        assert (*other.communicate(timeout=60), other.returncode) == ("", "", 0)
    assert (code, json.loads(out)["ranks"]) == (0, 2)


def test_sizes_are_read_as_people_write_them():
    assert read_sizes("8, 1.5k,2MiB,1 GB", "", "", 2) == [8, 1536, 2 << 20, 1 << 30]
    assert read_sizes(None, "8", "100", 4) == [8, 32, 100]


def test_doctor_tests_the_machine_and_keeps_the_token_to_itself(capsys, monkeypatch):
    monkeypatch.setenv("COLLECTIVE_TOKEN", "hunter2")
    monkeypatch.setenv("COLLECTIVE_JOB", "[bold]mine")
    code, out, _ = invoke(capsys, "doctor")
    assert code == 0 and "hunter2" not in out and "COLLECTIVE_JOB=[bold]mine" in out
    assert re.search(r"ok +self-test, tcp +4 ranks on 2 nodes got the right sums", out)


def test_doctor_reports_wrong_sums_bad_variables_and_no_core(capsys, monkeypatch, off_by_one):
    monkeypatch.setenv("_COLLECTIVE_NO_CORE", "1")
    monkeypatch.setenv("COLLECTIVE_ADRESS", "localhost:1")
    monkeypatch.setenv("COLLECTIVE_TIMEOUT", "soon")
    code, out, _ = invoke(capsys, "doctor")
    assert code == 1 and "slower Python executor" in out
    for words in ("got a wrong int64 sum", "COLLECTIVE_ADRESS", "COLLECTIVE_TIMEOUT must be"):
        assert re.search(f"FAIL .*{words}", out)

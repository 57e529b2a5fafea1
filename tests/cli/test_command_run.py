"""`collective run`, with real processes."""

import json
import os
import re
import signal

import psutil
import pytest

from collective.cli import launch
from collective.cli.output import Output, Stream
from collective.config import Config
from tests.commands import ROOT, finished, invoke, started, wait_until
from tests.variant import needs_tls

STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
time.sleep(100)
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "a script.py").write_text(text)
        return tmp_path / "a script.py"

    return write


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_demo_learns_and_its_ranks_agree():
    pytest.importorskip("sklearn", reason="needs the examples extra")
    code, out, err = finished(
        "run", "--nodes", 2, "--devices", 2, ROOT / "examples/train_digits.py"
    )
    assert (code, err) == (0, "")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", out)[1]) >= 95
    assert "All 4 ranks hold identical weights" in out


@needs_tls
def test_its_fresh_token_is_a_key_for_encryption(script):
    path = script(
        "import collective\nwith collective.connect() as c: print(c.client.all_reduce(1).wait())"
    )
    code, out, err = finished(
        "run", "-n", 2, path, COLLECTIVE_ENCRYPT="1", COLLECTIVE_TRANSPORT="tcp"
    )
    assert (code, sorted(out.splitlines()), err) == (0, ["[node 0] 2", "[node 1] 2"], "")


def test_nodes_get_their_settings_and_the_arguments_untouched(script):
    arguments = ["--nodes", "9", "--", "-h", "[b]a b[/b]", "", "*", "$HOME"]
    path = script("import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    code, out, _ = finished("run", "-n", 2, path, *arguments, COLLECTIVE_DEVICES="64")
    first, second = (json.loads(line[len("[node 0] ") :]) for line in sorted(out.splitlines()))
    assert (code, first[0], second[0]) == (0, arguments, arguments)
    assert first[1] | {"COLLECTIVE_NODE_RANK": "1"} == second[1]
    assert len(first[1]["COLLECTIVE_TOKEN"]) == 32
    assert re.fullmatch(r"127\.0\.0\.1:[1-9]\d+", first[1]["COLLECTIVE_ADDRESS"])
    assert first[1]["COLLECTIVE_DEVICES"] == "64"
    assert int(first[1]["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 128)


def test_lines_stay_whole_in_order_and_on_their_own_stream(script):
    path = script("import sys\nfor n in range(3000): print(n, 'x' * 50)\nsys.stderr.write('last')")
    code, out, err = finished("run", "-n", 2, path)
    assert (code, sorted(err.splitlines())) == (0, ["[node 0] last", "[node 1] last"])
    for label in ("[node 0]", "[node 1]"):
        own = [line for line in out.splitlines() if line.startswith(label)]
        assert own == [f"{label} {n} {'x' * 50}" for n in range(3000)]


@pytest.mark.parametrize(
    ("ending", "expected", "words"),
    [("sys.exit(3)", 3, "exited with code 3"), ("os.kill(os.getpid(), 9)", 137, "was killed")],
)
def test_the_cause_of_a_failure_gives_the_exit_code(script, ending, expected, words):
    path = script(f"""if True:
        import os, sys, collective
        with collective.connect() as coordinator:
            coordinator.client.barrier().wait()
            if coordinator.client.rank == 1:
                {ending}
            coordinator.client.barrier().wait()
    """)
    code, _, err = finished("run", "-n", 2, path)
    assert code == expected
    assert err.splitlines()[-1].startswith(f"collective: node 1 {words}")


def test_a_failure_stops_a_node_that_would_never_notice(script):
    path = script(
        "import os, time\nif os.environ['COLLECTIVE_NODE_RANK'] == '0': time.sleep(200)\n1/0"
    )
    code, _, err = finished("run", "-n", 2, path)
    assert code == 1 and "[node 1] ZeroDivisionError" in err
    assert err.endswith("node 1 exited with code 1; stopped the 1 still running.\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(script, number):
    with started("run", "-n", 2, script(STUBBORN)) as process:
        pids = [int(pid) for _ in range(2) for pid in process.stdout.readline().split()[2:]]
        process.send_signal(number)
        assert process.wait(30) == (-number if number == signal.SIGKILL else 128 + number)
        assert len(pids) == 4
        wait_until(lambda: all(map(is_gone, pids)))
        assert process.stderr.read() == ""


def test_on_a_terminal_a_node_has_one_too_and_its_unfinished_line_shows(script):
    path = script(
        "import sys, time; print('terminal', sys.stdout.isatty(), end=''); time.sleep(99)"
    )
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as shown, open(terminal), started("run", path, streams=terminal):
        seen = b""
        while not re.search(rb"terminal (True|False)", seen):
            seen += shown.read(4096)
    assert b"[node 0] terminal True" in seen


def test_a_progress_bar_leaves_only_its_last_state_in_a_log():
    output, stream = Output(), Stream(b"> ", 1, terminal=False)
    written = b"\x1b[?25l 10%\r 50%\r\x1b[2K\x1b[32m100%\x1b[0m\r\n\xff\n"
    drawn = b"".join(output.render(stream, bytes([byte])) for byte in written)
    assert drawn == b"> \x1b[32m100%\x1b[0m\n> \xff\n"


def test_a_progress_bar_stays_below_other_lines_and_cannot_erase_them():
    output, bar, other = Output(), Stream(b"0 ", 1, True), Stream(b"1 ", 1, True)
    output.render(bar, b"title\n50%")
    assert output.render(bar, b"\r\x1b[2K\x1b[1Atitle\n60%").count(b"\x1b[A") == 1
    assert output.render(other, b"news\n") == b"\r\x1b[2K1 news\n\x1b[?7l0 60%\x1b[?7h"
    assert b"\x1b[A" not in output.render(bar, b"\r\x1b[2K\x1b[1Atitle\n70%")


@pytest.mark.parametrize(
    ("gpus", "shares"), [(4, [[0, 1], [2, 3]]), (3, [[0], [1, 2]]), (1, [[0], [0]])]
)
def test_the_gpus_are_divided_among_the_nodes(monkeypatch, gpus, shares):
    monkeypatch.setattr("collective.devices.cuda.device_count", lambda: gpus)
    nodes = launch._environments(Config(devices="cuda", num_nodes=2), "127.0.0.1:1")
    expected = [",".join(f"cuda:{index}" for index in share) for share in shares]
    assert [variables["COLLECTIVE_DEVICES"] for variables in nodes] == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "[red]gone.py"], "there is no script '[red]gone.py'"),
        (["run", "python", "x.py"], "Leave out `python`"),
        (["run", "--nodes", "0", __file__], "num_nodes must be"),
        (["run", "--devices", "gpu", __file__], "devices must be"),
        (["serve"], "Pass --address"),
        (["metrics", "--listen", "localhost"], "has no port"),
        (["status", "localhost"], "has no port"),
        (["bench", "all_sum"], "Choose from all_reduce"),
        (["bench", "reduce", "--dtype", "bool"], "--dtype must be one of"),
        (["bench", "reduce", "--sizes", "8,,9"], "is not a size"),
        (["bench", "reduce", "-b", "2M", "-e", "1M"], "is above"),
        (["bench", "reduce", "--plot", "no/such/directory.png"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, words):
    code, out, err = invoke(capsys, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("collective: ") and words in err

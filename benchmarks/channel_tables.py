"""The benchmark's sections on topics and queues."""

import subprocess
import sys
import tempfile

from benchmarks import shaped
from benchmarks.launching import ENVIRONMENT, ROOT, json_lines, loopback_only, run_nodes
from benchmarks.tables import MIB, TRANSPORTS, Table

_MODEL_BYTES = 128 * MIB
_FAN_OUT_BYTES, _FAN_OUT_RATE, _SUBSCRIBERS = 32 * MIB, 200e6, 8
_VERSIONS, _VERSION_BYTES = 1000, 8 * MIB


def _millis(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _scenario(transport: str, *arguments: object) -> dict:
    output = run_nodes(2, transport, "-m", "benchmarks.topics", *map(str, arguments))
    return json_lines(output)[0]


def _column(transport: str, rounds: int) -> dict[str, str]:
    t = _scenario(transport, "versions", rounds, _MODEL_BYTES)
    resident = _scenario(transport, "memory", _VERSIONS, _VERSION_BYTES)
    risen = (f"{(b - a) / MIB:+.1f}" for a, b in zip(*resident.values(), strict=True))

    def rate(case: str) -> str:
        return f"{_millis(t[case])}: {t['broadcast'] / t[case]:.0%} of that rate"

    def times(case: str, other: str, words: str) -> str:
        return f"{_millis(t[case])}: {t[case] / t[other]:.2f}x {words}"

    travelled = t["bytes few"] / _MODEL_BYTES
    return {
        "our broadcast, in place": _millis(t["broadcast"]),
        "a first version": rate("first"),
        "the second, all changed": times("all", "first", "the first"),
        "the third, all changed": rate("again"),
        "the fourth, 2% changed": f"{_millis(t['few'])}, and {travelled:.1%} of the bytes travel",
        "`publish` of the first": times("publish first", "new copy", "a copy into new memory"),
        "`publish` of the fourth": times("publish few", "copy", "a copy"),
        f"MiB that each end gains over {_VERSIONS:,} versions": " and ".join(risen),
    }


def topics(rounds: int) -> list[Table]:
    columns = [_column(transport, rounds) for transport in TRANSPORTS]
    rows = [[case, *(column[case] for column in columns)] for case in columns[0]]
    title = f"A topic: {_MODEL_BYTES // MIB} MiB of bfloat16 in 64 tensors, to one subscriber"
    return [Table(title, ["case", *TRANSPORTS.values()], rows), _fan_out(min(rounds, 3))]


def _fan_out(rounds: int) -> Table:
    title = f"A version of {_FAN_OUT_BYTES // MIB} MiB on {_FAN_OUT_RATE / 1e6:.0f} Mbit/s links"
    header = ["one subscriber", f"{_SUBSCRIBERS} subscribers on {_SUBSCRIBERS} hosts"]
    if not shaped.available():
        return Table(title, header, [[shaped.UNAVAILABLE, ""]])
    scenario = "benchmarks.topics", "fan_out", str(rounds), str(_FAN_OUT_BYTES)
    (t,) = shaped.shaped_nodes(_SUBSCRIBERS + 1, _FAN_OUT_RATE, *scenario)
    return Table(
        title, header, [[f"{t['one']:.2f} s", f"{t['all']:.2f} s: {t['all'] / t['one']:.2f}x"]]
    )


def queues(rounds: int) -> list[Table]:
    prefix = loopback_only()
    command = [sys.executable, "-m", "benchmarks.queues", str(rounds), *["ray"] * bool(prefix)]
    # Ray writes its logs and a token, which go with this folder.
    with tempfile.TemporaryDirectory() as home:
        output = subprocess.run(
            [*prefix, *command],
            cwd=ROOT,
            env=ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            timeout=900,
        ).stdout
    (rates,) = json_lines(output)
    cells = [
        f"{rates[name]:,.0f} ({rates['ours'] / rates[name]:.2f}x)"
        if name in rates
        else "not run: it takes Ray, and root for a network of its own"
        for name in ("multiprocessing", "ray")
    ]
    header = ["`multiprocessing.Queue`", "Ray's queue", "collective"]
    title = "Rollouts of 256 tokens a second, from 4 putters"
    return [Table(title, header, [[*cells, f"{rates['ours']:,.0f}"]])]

"""The benchmark's sections on topics and queues."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence

from benchmarks import shaped
from benchmarks.launching import ENVIRONMENT, ROOT, json_lines, loopback_only, run_nodes
from benchmarks.tables import MIB, TRANSPORTS, Table, size_text

_SIZES = 128 * MIB, 512 * MIB
_FAN_OUT_BYTES, _FAN_OUT_RATE, _SUBSCRIBERS = 32 * MIB, 200e6, 8
_VERSIONS, _VERSION_BYTES = 1000, 8 * MIB


def _millis(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def _scenario(transport: str, *arguments: object) -> dict:
    output = run_nodes(2, transport, "-m", "benchmarks.topics", *map(str, arguments))
    return json_lines(output)[0]


def _column(transport: str, nbytes: int, rounds: int) -> dict[str, str]:
    t = _scenario(transport, "versions", rounds, nbytes)

    def rate(case: str) -> str:
        return f"{_millis(t[case])}: {t['broadcast'] / t[case]:.0%} of that rate"

    def times(case: str, other: str, words: str) -> str:
        return f"{_millis(t[case])}: {t[case] / t[other]:.2f}x {words}"

    travelled = t["bytes few"] / nbytes
    return {
        "our broadcast, in place": _millis(t["broadcast"]),
        "a first version": rate("first"),
        "the second, all changed": times("all", "first", "the first"),
        "the third, all changed": rate("again"),
        "the fourth, 2% changed": f"{_millis(t['few'])}, and {travelled:.1%} of the bytes travel",
        "`publish` of the first": times("publish first", "new copy", "a copy into new memory"),
        "`publish` of the fourth": times("publish few", "copy", "a copy"),
    }


def topics(
    rounds: int, sizes: Sequence[int] = _SIZES, transports: Sequence[str] = tuple(TRANSPORTS)
) -> list[Table]:
    columns = {
        f"{TRANSPORTS[transport]}, {size_text(nbytes)}": _column(transport, nbytes, rounds)
        for transport in transports
        for nbytes in sizes
    }
    cases = next(iter(columns.values()))
    rows = [[case, *(each[case] for each in columns.values())] for case in cases]
    table = Table("A topic: bfloat16 in 64 tensors, to one subscriber", ["case", *columns], rows)
    others = [_memory(transport) for transport in transports] + _on_slow_links(min(rounds, 3))
    return [table, Table("More subscribers, and more versions", ["case", "result"], others)]


def _memory(transport: str) -> list[str]:
    resident = _scenario(transport, "memory", _VERSIONS, _VERSION_BYTES)
    publisher, subscriber = ((b - a) / MIB for a, b in zip(*resident.values(), strict=True))
    case = f"{_VERSIONS:,} versions of {size_text(_VERSION_BYTES)} over {TRANSPORTS[transport]}"
    gains = f"the publisher gains {publisher:.1f} MiB, and the subscriber {subscriber:.1f} MiB"
    return [case, f"after the first {_VERSIONS // 10}, {gains}"]


def _on_slow_links(rounds: int) -> list[list[str]]:
    if not shaped.available():
        return [[shaped.UNAVAILABLE, ""]]
    scenario = "benchmarks.topics", "fan_out", str(rounds), str(_FAN_OUT_BYTES)
    (t,) = shaped.shaped_nodes(_SUBSCRIBERS + 1, _FAN_OUT_RATE, *scenario)
    one = (
        f"{size_text(_FAN_OUT_BYTES)} to one subscriber, on {_FAN_OUT_RATE / 1e6:.0f} Mbit/s links"
    )
    many = f"the same to {_SUBSCRIBERS} subscribers on {_SUBSCRIBERS} hosts"
    return [
        [one, f"{t['one']:.2f} s: {t['broadcast'] / t['one']:.0%} of the rate of our broadcast"],
        [many, f"{t['all']:.2f} s: {t['all'] / t['one']:.2f}x the time of one"],
    ]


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

"""What long-lived processes hold, which must stay flat.

It goes up and down with the number of peers and with what is in flight. So the first quarter of a
life is left to warm up, and the medians of its second and last quarters are compared.
"""

import os
import re
import statistics
from pathlib import Path
from typing import NamedTuple

# A process that has lived through fewer faults is not judged.
SHORTEST_LIFE = 100
FAULTS_PER_SAMPLE = 5
ALLOWED_GROWTH = {"MiB": 4, "threads": 1, "descriptors": 3, "mappings": 16}


class Trend(NamedTuple):
    """The medians of each measure, `early` and `late` in a life of so many `faults`."""

    who: str
    faults: int
    early: dict
    late: dict

    def leaks(self):
        return [
            f"{name} {self.early[name]:g} to {self.late[name]:g}"
            for name, allowed in ALLOWED_GROWTH.items()
            if self.late[name] - self.early[name] > allowed
        ]


def sample(pid):
    """Memory is what is resident and not a file's: the heap, stacks and shared memory."""
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    return {
        "MiB": round((int(status["RssAnon"]) + int(status["RssShmem"])) / 1024, 1),
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "mappings": Path(f"/proc/{pid}/maps").read_bytes().count(b"\n"),
    }


def trend(who, samples):
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter + 1], samples[-quarter - 1 :]

    def medians(part):
        return {name: statistics.median_low(each[name] for each in part) for name in ALLOWED_GROWTH}

    return Trend(who, len(samples) * FAULTS_PER_SAMPLE, medians(early), medians(late))

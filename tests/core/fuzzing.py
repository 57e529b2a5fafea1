"""Runs the fuzzers. `python -m tests.core.fuzzing` runs them for long, or measures their reach."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.core import builds

FUZZERS = ["frames", "matching", "bundle"]
MEASURED = ["inbound.c", "stream.c", "notes.c", "matching.c", "outbound.c", "parting.c", "calls.c"]
MEASURED += ["bundle.c", "lane.c", "tls/tls.c"]
SEEDS, MAX_INPUT_BYTES = 200, 1024
# A run allocates little but some large arrays, and a long quarantine of those costs page faults.
SANITIZER = {"ASAN_OPTIONS": "quarantine_size_mb=32", "UBSAN_OPTIONS": "print_stacktrace=1"}


def sow(corpus):
    """Write the seeds. Any bytes are a valid list of choices, so random ones already go deep."""
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in range(SEEDS):
        choices = random.Random(seed)
        (corpus / f"seed-{seed}").write_bytes(choices.randbytes(16 + seed * 3))


def fuzz(program, corpus, *options, **how):
    """Run a fuzzer. An input that fails is written beside the corpus."""
    sow(corpus)
    limits = [f"-max_len={MAX_INPUT_BYTES}", "-timeout=60", "-rss_limit_mb=2048", "-reload=0"]
    reports = [f"-artifact_prefix={corpus}-", "-print_final_stats=1", "-print_funcs=0"]
    command = [*builds.fixed_addresses(), program, *limits, *reports, *options, corpus]
    return subprocess.run(command, **{"env": os.environ | SANITIZER} | how)


def print_coverage(corpora):
    """Print the share of the core's lines that the inputs reach."""
    programs = [builds.fuzzer(name, coverage=True) for name in corpora]
    with tempfile.TemporaryDirectory() as directory:
        for program, corpus in zip(programs, corpora.values(), strict=True):
            profile = {"LLVM_PROFILE_FILE": f"{directory}/{corpus.name}.profraw"}
            fuzz(program, corpus, "-runs=0", env=profile, capture_output=True, check=True)
        merged = builds.BUILD / "coverage.profdata"
        merge = ["llvm-profdata", "merge", *Path(directory).iterdir(), "-o", merged]
        subprocess.run(merge, check=True)
    objects = [programs[0], *(f"-object={program}" for program in programs[1:])]
    sources = [builds.CORE / name for name in MEASURED]
    report = ["llvm-cov", "report", "-show-region-summary=0", f"-instr-profile={merged}"]
    subprocess.run([*report, *objects, *sources], check=True)


def main():
    parser = argparse.ArgumentParser(description="Fuzz the C core. The corpus is kept in build/.")
    parser.add_argument("--only", choices=FUZZERS)
    parser.add_argument("--seconds", type=int, default=300, help="for each fuzzer")
    parser.add_argument("--coverage", action="store_true", help="measure the corpus instead")
    parser.add_argument("--replay", type=Path, help="run one input instead; it needs --only")
    given = parser.parse_args()
    if given.replay and not given.only:
        parser.error("--replay needs --only")
    corpora = {name: builds.BUILD / name for name in FUZZERS if given.only in (None, name)}
    if given.coverage:
        return print_coverage(corpora)
    if given.replay:
        command = [*builds.fixed_addresses(), builds.fuzzer(given.only), given.replay]
        return subprocess.run(command, env=os.environ | SANITIZER).returncode
    for name, corpus in corpora.items():
        options = [f"-max_total_time={given.seconds}", "-entropic_scale_per_exec_time=1"]
        if status := fuzz(builds.fuzzer(name), corpus, *options).returncode:
            return status


if __name__ == "__main__":
    sys.exit(main())

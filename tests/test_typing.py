"""What `mypy --strict` tells a user. It runs once, over all of the programs and the examples."""

import json
import os
import subprocess
import sys

from tests.processes import ROOT

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# Reading torch's types takes half a minute, so `make lint` checks the examples against those.
CONFIG = """
[mypy]
follow_imports = silent

[mypy-ray.*,sklearn.*,torch.*]
follow_imports = skip
ignore_missing_imports = true
"""

PREAMBLE = """
import numpy as np
from numpy.typing import NDArray

import collective

async def rank(client: collective.Client) -> int:
    return client.rank

async def main(client: collective.Client, x: NDArray[np.float32]) -> None:
"""
# Each mistake has its line, the code of the error that it gets, and the corrected line.
MISTAKES = {
    "a misspelt op": (
        'await client.all_reduce(x, "summ")',
        "arg-type",
        'await client.all_reduce(x, "sum")',
    ),
    "a misspelt option of connect": (
        "collective.connect(num_node=2)",
        "call-arg",
        "collective.connect(num_nodes=2)",
    ),
    "a misspelt option of run": (
        "collective.run(rank, device=2)",
        "call-overload",
        "collective.run(rank, devices=2)[0].bit_length()",
    ),
    "an unchecked None from reduce": (
        "(await client.reduce(x)).sum()",
        "union-attr",
        "if (total := await client.reduce(x)) is not None: total.sum()",
    ),
    "an awaited result used as a str": (
        "(await client.all_reduce(x)).upper()",
        "attr-defined",
        "(await client.all_reduce(x)).sum()",
    ),
    "a blocking result used as a str": (
        "text: str = client.all_reduce(1.5).wait()",
        "assignment",
        "number: float = client.all_reduce(1.5).wait()",
    ),
}

# An ignore that is not needed is an error, so each one asserts that its line is rejected.
TRAINING = """
from typing import Unpack, assert_type

import numpy as np
from numpy.typing import NDArray

from collective import Client, Config, train
from collective.config import Options

def configure(**options: Unpack[Options]) -> Config:
    return Config(**options)

configure(devices=["cpu"], transport="tcp", global_strategy="tree:5")
configure(transport="udp")  # type: ignore[arg-type]
configure(num_node=2)  # type: ignore[call-arg]
Config(timeout="soon")  # type: ignore[arg-type]

async def path() -> str:
    return "checkpoint"

async def main(client: Client, params: dict[str, NDArray[np.float32]]) -> None:
    assert_type(train.shard_batch(client, params), dict[str, NDArray[np.float32]])
    assert_type(await train.on_main(client, path), str | None)
    assert_type(await train.on_main(client, lambda: 1.5), float | None)
    state, version = await train.sync_state(client, params, 3)
    assert_type(state, dict[str, NDArray[np.float32]])
    async for batch in train.lockstep(client, ["a"]):
        assert_type(batch, str | None)
    means = await train.GradientReducer(client, params).step().finish()
    params["w"] -= 0.1 * means["w"]
    means.upper()  # type: ignore[union-attr]
"""


# Each worker that got one of these tests would run mypy again, so they are a single test.
def test_mistakes_are_rejected_and_right_programs_and_the_examples_are_accepted(tmp_path):
    wrong, codes, corrected = zip(*MISTAKES.values(), strict=True)
    programs = {
        "wrong.py": PREAMBLE + "".join(f"    {line}\n" for line in wrong),
        "corrected.py": PREAMBLE + "".join(f"    {line}\n" for line in corrected),
        "training.py": TRAINING,
    }
    for name, text in {**programs, "mypy.ini": CONFIG}.items():
        (tmp_path / name).write_text(text)
    flags = "--strict", "--output=json", f"--cache-dir={ROOT / '.mypy_cache/user'}"
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, *programs, *EXAMPLES],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert EXAMPLES and done.returncode == 1, done.stdout + done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    errors = {(r["file"], r["line"], r["code"]) for r in reports if r["severity"] == "error"}
    first = PREAMBLE.count("\n") + 1
    assert errors == {("wrong.py", *each) for each in enumerate(codes, first)}, done.stdout

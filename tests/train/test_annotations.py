"""What `mypy --strict` tells a user of `collective.train` and of the options."""

import os
import subprocess
import sys

from tests.processes import ROOT

# An ignore that is not needed is an error, so each one asserts that its line is rejected.
PROGRAM = """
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


def test_results_keep_their_types_and_wrong_options_are_rejected(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout

"""Each launcher's family of variables, and what it says about this process."""

import contextlib
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from collective.address import Address, canonical_host
from collective.cluster.launch.variables import both, is_minus_one, number, text
from collective.config import MAX_NODES
from collective.errors import ConfigError

# Slurm numbers its batch, extern and interactive steps from here. They launch no tasks.
_SPECIAL_STEPS = 0xFFFF_FFF0
# These lie below the kernel's ephemeral ports, and below torch's default.
_SLURM_PORTS = range(20_000, 29_000)

# Other launchers set these ranks and counts, which are too little for the nodes to meet by.
_OTHER_RANKS = ("PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "MP_CHILD")
_OTHER_COUNTS = (
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_SIZE",
    "FLUX_JOB_SIZE",
    "HOROVOD_SIZE",
)


class Launcher(NamedTuple):
    """What a launcher says about this process. A field is None where it does not say.

    Attributes:
        run: It tells this launch from every other that is running on the host.
        address: All processes of the launch would name this one.
        owns_gpus: The visible GPUs are this process's alone.
        export: This advice says how variables get to the launcher's processes.
    """

    name: str
    rank: int
    size: int | None
    local_rank: int | None = None
    local_size: int | None = None
    run: str | None = None
    address: Address | None = None
    owns_gpus: bool = False
    export: str = "Set {names} for every process."


def detect() -> Launcher | None:
    """Return the innermost launcher: torchrun may run under mpirun, and either under srun."""
    return _torch() or _open_mpi() or _pmi() or _slurm_step() or _job_index()


def sign_of_more_than(size: int) -> str | None:
    """Return `NAME=value` of a variable which shows that there are over `size` processes."""
    # Where Slurm names a step, `_slurm_step` has judged its rank.
    ranks = _OTHER_RANKS if text("SLURM_STEP_ID") else (*_OTHER_RANKS, "SLURM_PROCID")
    for names, most in (_OTHER_COUNTS, size), (ranks, size - 1):
        for name in names:
            if (number(name, 0, 2**32) or 0) > most:
                return f"{name}={text(name)}"
    return None


def _place(rank: str, size: str) -> tuple[int, int] | None:
    if not both(rank, size):
        return None
    count, own = number(size, 1, MAX_NODES) or 0, number(rank, 0, MAX_NODES - 1) or 0
    if own >= count:
        raise ConfigError(f"{rank}={own} must be below {size}={count}. Ranks count from 0.")
    return own, count


def _local_place(rank: str, size: str) -> tuple[int | None, int | None]:
    if text(rank) and text(size):
        return _place(rank, size) or (None, None)
    return number(rank, 0, MAX_NODES - 1), None


def _torch() -> Launcher | None:
    # A script that is not distributed may still count itself.
    if is_minus_one("RANK") and text("WORLD_SIZE") == "1":
        return None
    if (place := _place("RANK", "WORLD_SIZE")) is None:
        return None
    port = text("MASTER_PORT")
    return Launcher(
        "torchrun" if text("TORCHELASTIC_RUN_ID") else "RANK and WORLD_SIZE",
        *place,
        *_local_place("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        run=f"port {port}" if port else None,
    )


def _open_mpi() -> Launcher | None:
    if (place := _place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")) is None:
        return None
    return Launcher(
        "mpirun",
        *place,
        *_local_place("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        run=text("PMIX_NAMESPACE") or text("OMPI_MCA_ess_base_jobid") or None,
        export="Export {names}, and pass them on with `mpirun {flags}`.",
    )


def _pmi() -> Launcher | None:
    """Read the variables of MPICH and Intel MPI. srun sets PMI_RANK too, but its own say more."""
    if text("SLURM_STEP_NUM_TASKS") and not text("MPI_LOCALNRANKS"):
        return None
    if (place := _place("PMI_RANK", "PMI_SIZE")) is None:
        return None
    local = _local_place("MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    export = "Export {names} before mpiexec."
    return Launcher("mpiexec", *place, *local, run=_hydra_proxy(), export=export)


def _hydra_proxy() -> str | None:
    """Name the ancestor that starts a host's processes for mpiexec. No variable names the run."""
    with contextlib.suppress(OSError):
        # Containers that share the host's network may each have a process of that number.
        namespace, pid = os.stat("/proc/self/ns/pid").st_ino, os.getppid()
        while pid:
            name, _, fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            if name.endswith(b"(hydra_pmi_proxy"):
                return f"proxy {pid} in {namespace}"
            pid = int(fields.split()[1])
    return None


def _slurm_step() -> Launcher | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process."""
    step = number("SLURM_STEP_ID", 0, 2**32)
    if (step is None and not text("SLURM_STEP_NUM_TASKS")) or (step or 0) >= _SPECIAL_STEPS:
        return None
    if (place := _place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")) is None:
        return None
    job, nodes = text("SLURM_JOB_ID"), text("SLURM_STEP_NODELIST")
    run = f"step {job}.{step}" if job and step is not None else None
    address = None
    if run and nodes:
        port = _SLURM_PORTS[zlib.crc32(run.encode(errors="replace")) % len(_SLURM_PORTS)]
        address = Address(first_host(nodes), port)
    counts = text("SLURM_STEP_TASKS_PER_NODE")
    node = number("SLURM_NODEID", 0, 2**32)
    return Launcher(
        "srun",
        *place,
        number("SLURM_LOCALID", 0, MAX_NODES - 1),
        tasks_on(node, counts) if counts and node is not None else None,
        run=run,
        address=address,
        owns_gpus=_slurm_binds_gpus(),
        export="Export {names} before srun.",
    )


def _slurm_binds_gpus() -> bool:
    binding = f"{text('SLURM_GPU_BIND')} {text('SLURM_TRES_BIND')}"
    if re.search("per_task|single|map_gpu|mask_gpu", binding):
        return True
    per_task = text("SLURM_GPUS_PER_TASK") or "gpu" in text("SLURM_TRES_PER_TASK")
    return bool(per_task) and "none" not in binding


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list such as `n[01-03,07],gpu5`."""
    flat = re.sub(r"\[([0-9]+)[0-9,-]*\]", r"\1", nodes)
    if (host := canonical_host(flat.partition(",")[0].strip())) is None:
        raise ConfigError(f"SLURM_STEP_NODELIST must be a list of hosts, not {nodes!r:.200}.")
    return host


def tasks_on(node: int, counts: str) -> int:
    """Return a node's entry in Slurm's task counts by node, such as `2(x3),1`."""
    passed = 0
    for part in counts.split(","):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,8})(?:\(x([0-9]{1,9})\))?", part.strip())):
            break
        passed += int(match[2] or 1)
        if node < passed:
            return int(match[1])
    raise ConfigError(
        f"SLURM_STEP_TASKS_PER_NODE={counts!r:.200} has no count for SLURM_NODEID={node}."
    )


def _job_index() -> Launcher | None:
    if (index := number("JOB_COMPLETION_INDEX", 0, MAX_NODES - 1)) is None:
        return None
    return Launcher("an indexed Job", index, None, export="Set {names} in the pod template.")

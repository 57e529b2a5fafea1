"""Each launcher's family of variables, and what it says about this process."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from collective.address import Address, canonical_host
from collective.cluster.launch.variables import Variables
from collective.config import MAX_NODES
from collective.errors import ConfigError

# Slurm numbers its batch, extern and interactive steps from here. They launch no tasks.
_SPECIAL_STEPS = 0xFFFF_FFF0
# Below the kernel's ephemeral ports, and below torch's default.
_SLURM_PORTS = range(20_000, 29_000)


@dataclass(frozen=True)
class Launch:
    """A field is None where the launcher does not say."""

    launcher: str
    rank: int
    size: int | None
    local_rank: int | None = None
    local_size: int | None = None
    run: str | None = None  # tells this launch from every other that is running on the host
    address: Address | None = None  # one that all its processes would name
    owns_gpus: bool = False  # the visible GPUs are this process's alone
    export: str = "Set {names} for every process."  # how variables get to its processes


def detect(variables: Variables) -> Launch | None:
    """The innermost launcher: torchrun may run under mpirun, and either under srun."""
    return next(filter(None, (family(variables) for family in _FAMILIES)), None)


def _place(variables: Variables, rank: str, size: str) -> tuple[int, int] | None:
    if not variables.both(rank, size):
        return None
    count = variables.number(size, 1, MAX_NODES) or 0
    number = variables.number(rank, 0, MAX_NODES - 1) or 0
    if number >= count:
        raise ConfigError(f"{rank}={number} must be below {size}={count}. Ranks count from 0.")
    return number, count


def _local_place(variables: Variables, rank: str, size: str) -> tuple[int | None, int | None]:
    if variables[rank] and variables[size]:
        return _place(variables, rank, size) or (None, None)
    return variables.number(rank, 0, MAX_NODES - 1), None


def _torch(variables: Variables) -> Launch | None:
    if (place := _place(variables, "RANK", "WORLD_SIZE")) is None:
        return None
    port = variables["MASTER_PORT"]
    return Launch(
        "torchrun" if variables["TORCHELASTIC_RUN_ID"] else "RANK and WORLD_SIZE",
        *place,
        *_local_place(variables, "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        run=f"port {port}" if port else None,
    )


def _open_mpi(variables: Variables) -> Launch | None:
    if (place := _place(variables, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")) is None:
        return None
    return Launch(
        "mpirun",
        *place,
        *_local_place(variables, "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        run=variables["PMIX_NAMESPACE"] or variables["OMPI_MCA_ess_base_jobid"] or None,
        export="Export {names}, and pass them on with `mpirun {flags}`.",
    )


def _pmi(variables: Variables) -> Launch | None:
    """MPICH and Intel MPI. srun sets PMI_RANK too, but its own variables say more."""
    if variables["SLURM_STEP_NUM_TASKS"] and not variables["MPI_LOCALNRANKS"]:
        return None
    if (place := _place(variables, "PMI_RANK", "PMI_SIZE")) is None:
        return None
    local = _local_place(variables, "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return Launch("mpiexec", *place, *local, export="Export {names} before mpiexec.")


def _slurm_step(variables: Variables) -> Launch | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process."""
    step = variables.number("SLURM_STEP_ID", 0, 2**32)
    if (step is None and not variables["SLURM_STEP_NUM_TASKS"]) or (step or 0) >= _SPECIAL_STEPS:
        return None
    if (place := _place(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")) is None:
        return None
    job, nodes = variables["SLURM_JOB_ID"], variables["SLURM_STEP_NODELIST"]
    run = f"step {job}.{step}" if job and step is not None else None
    address = None
    if run and nodes:
        port = _SLURM_PORTS[zlib.crc32(run.encode(errors="replace")) % len(_SLURM_PORTS)]
        address = Address(first_host(nodes), port)
    counts = variables["SLURM_STEP_TASKS_PER_NODE"]
    node = variables.number("SLURM_NODEID", 0, 2**32)
    return Launch(
        "srun",
        *place,
        variables.number("SLURM_LOCALID", 0, MAX_NODES - 1),
        tasks_on(node, counts) if counts and node is not None else None,
        run=run,
        address=address,
        owns_gpus=_slurm_binds_gpus(variables),
        export="Export {names} before srun.",
    )


def _slurm_binds_gpus(variables: Variables) -> bool:
    binding = f"{variables['SLURM_GPU_BIND']} {variables['SLURM_TRES_BIND']}"
    if re.search("per_task|single|map_gpu|mask_gpu", binding):
        return True
    per_task = variables["SLURM_GPUS_PER_TASK"] or "gpu" in variables["SLURM_TRES_PER_TASK"]
    return bool(per_task) and "none" not in binding


def first_host(nodes: str) -> str:
    """Of a Slurm node list such as `n[01-03,07],gpu5`."""
    flat = re.sub(r"\[([0-9]+)[0-9,-]*\]", r"\1", nodes)
    if (host := canonical_host(flat.partition(",")[0].strip())) is None:
        raise ConfigError(f"SLURM_STEP_NODELIST must be a list of hosts, not {nodes!r:.200}.")
    return host


def tasks_on(node: int, counts: str) -> int:
    """From Slurm's task counts by node, such as `2(x3),1`."""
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


def _job_index(variables: Variables) -> Launch | None:
    if (index := variables.number("JOB_COMPLETION_INDEX", 0, MAX_NODES - 1)) is None:
        return None
    return Launch("an indexed Job", index, None, export="Set {names} in the pod template.")


_FAMILIES: tuple[Callable[[Variables], Launch | None], ...] = (
    _torch,
    _open_mpi,
    _pmi,
    _slurm_step,
    _job_index,
)

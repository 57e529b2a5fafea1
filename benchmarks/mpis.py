"""The MPIs that mpi4py can load, and how each is started so that it stays on loopback."""

import sys
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parent.parent


class Mpi(NamedTuple):
    """In a command, which is given to `env`, `{home}` is the environment that holds the MPI."""

    vendor: str  # This is the name that mpi4py gives it.
    home: Path
    command: str
    transports: dict[str, str]  # These variables choose each transport that it has.

    def is_installed(self) -> bool:
        return (self.home / "bin/mpiexec").exists()

    def launcher(self, processes: int, transport: str) -> list[str]:
        words = f"env {self.transports[transport]} {self.command} -n {processes}".split()
        return [word.format(home=self.home.resolve()) for word in words]


MPIS = {
    "openmpi": Mpi(
        "Open MPI",
        Path(sys.prefix),
        "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 "
        "{home}/bin/mpiexec --oversubscribe --bind-to none",
        {
            "shm": "OMPI_MCA_btl=self,sm",
            "tcp": "OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo",
        },
    ),
    "mpich": Mpi(
        "MPICH",
        _ROOT / ".venv-mpich",
        "MPI4PY_LIBMPI={home}/lib/libmpi.so.12 {home}/bin/mpiexec -launcher fork -iface lo",
        {
            "shm": "UCX_TLS=self,sm",
            "tcp": "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo",
        },
    ),
    # On one host it goes on using shared memory whichever fabric it is given, so it has no TCP.
    "impi": Mpi(
        "Intel MPI",
        _ROOT / ".venv-impi",
        "MPI4PY_LIBMPI={home}/lib/libmpi.so.12 I_MPI_ROOT={home} I_MPI_PIN=0 "
        "{home}/bin/mpiexec -bootstrap fork -iface lo",
        {"shm": "I_MPI_FABRICS=shm"},
    ),
}

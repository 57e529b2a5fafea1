"""A simulated CUDA runtime with four GPUs, under real CuPy and the production back end.

It needs x86-64 Linux, and it changes CuPy for the rest of the process. A process is simulated when
`site/` is on its PYTHONPATH, and so are its children.

NVRTC really compiles each kernel, but what runs is the same source built for the host. Streams are
as late as CUDA allows: work runs only once somebody waits for it, so a missing dependency always
shows. Each access by a kernel or a copy is checked against what its GPU may address. It simulates
no timing, and none of CuPy's own kernels.
"""

from tests.cuda.simulation.machine import Machine

machine = None


def install():
    global machine
    from tests.cuda.simulation import api, redirect

    machine = Machine(gpus=4)
    redirect.install(api.Api(machine))

import pytest

from collective.devices import cuda
from tests.cuda import simulation


@pytest.fixture(autouse=True)
def machine():
    """The simulated machine, or None on real GPUs. A test fails if it saw CUDA misused."""
    cuda.device_count()
    yield simulation.machine
    if simulation.machine is not None:
        simulation.machine.repair()
        violations, simulation.machine.violations = simulation.machine.violations, []
        assert not violations

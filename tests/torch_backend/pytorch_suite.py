"""PyTorch's own distributed tests, imported from its wheel: `make test-torch`.

All that need no GPU run, also those that PyTorch keeps for Gloo or MPI, except for EXCLUDED.
"""

import functools
import os
import re
from pathlib import Path
from unittest import mock

import torch

from tests.torch_backend import ranks

# The module reads these as it is imported. 4 is the one size that some of its tests insist on.
os.environ.update(BACKEND="collective", WORLD_SIZE="4", GLOO_SOCKET_IFNAME="lo")

from torch.testing._internal.common_distributed import DistTestCases

for _feature in "cuda", "ddp", "gpu", "plugin", "subgroup":
    DistTestCases.backend_feature[_feature].add("collective")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

# Each reason stands in docs/torch.md.
EXCLUDED = {
    "test_SyncBatchNorm_process_group",
    "test_all_to_all_cuda",
    "test_all_to_all_cuda_complex",
    "test_all_to_all_full_group_cuda",
    "test_all_to_all_group_cuda",
    "test_barrier_timeout_arg",
    "test_batch_isend_irecv_mixed_backend_err",
    "test_batch_isend_irecv_op_err",
    "test_broadcast_object_list",
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}
_THEIRS = distributed_test.DistributedTest._DistTestBase
_NEEDS_GPUS = {"skip_if_no_gpu", "skip_if_lt_x_gpu"}


def _decorators(test):
    """The names of the decorators that decide, only when it runs, whether to skip it."""
    while hasattr(test, "__wrapped__"):
        yield test.__code__.co_qualname.partition(".")[0]
        test = test.__wrapped__


def _child(variables, target, *args, **kwargs):
    os.environ.update(variables)
    torch.set_num_threads(1)
    distributed_test.INIT_METHOD = f"file://{os.environ['TEMP_DIR']}/again"
    target(*args, **kwargs)


class TestPyTorch(distributed_test.TestDistBackend, _THEIRS):
    def setUp(self):
        super().setUp()
        larger = "skip_if_small_worldsize" in _decorators(getattr(_THEIRS, self._testMethodName))
        os.environ["WORLD_SIZE"] = "8" if larger else "4"
        # A fork of the server has imported all of this already, but has the server's variables.
        forking = ranks.context([__name__, "torch._dynamo"])

        def process(target, **options):
            return forking.Process(
                target=functools.partial(_child, dict(os.environ), target), **options
            )

        self._start_processes(process)

    def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
        # It builds its CPU model only for the backends that it knows. The group is still ours.
        with mock.patch.object(distributed_test, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*args, **kwargs)


for _name in dir(_THEIRS):
    if _name.startswith("test_"):
        _test = getattr(_THEIRS, _name)
        if _name in EXCLUDED or _NEEDS_GPUS & set(_decorators(_test)):
            # They are hidden from pytest only, since the base class looks some of them up.
            _test.__test__ = False
        else:
            _test.__unittest_skip__ = False


def test_the_manual_lists_exactly_the_excluded_tests():
    manual = (Path(__file__).resolve().parents[2] / "docs/torch.md").read_text()
    assert set(re.findall(r"`(test_\w+)`", manual)) == EXCLUDED

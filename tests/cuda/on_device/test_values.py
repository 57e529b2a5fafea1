"""Tied arrays, nested parts and the dtypes that are only moved, on clients with GPUs."""

import cupy
import ml_dtypes
import numpy as np
import pytest

from tests.calls.kit import exactly
from tests.cuda.gpus import get, names, put
from tests.jobs import cluster
from tests.values.kit import every_move


@pytest.fixture(scope="module", params=["one node", "two nodes"])
def pair(request):
    gpus = names(2)
    with cluster([gpus] if request.param == "one node" else [[gpu] for gpu in gpus]) as clients:
        yield clients


@every_move
def test_tied_arrays_arrive_separate_unless_out_ties_them(pair, move):
    base = np.arange(5000.0)
    x = put(base, pair[0].device)
    got = move(pair, [x, "text", x[:]], None)
    assert got[0].data.ptr != got[2].data.ptr and got[2].device == got[0].device
    assert np.array_equal(get(got[0]), base) and np.array_equal(get(got[2]), base)
    first, second = (put(np.zeros(5000), pair[1].device) for _ in range(2))
    move(pair, [x, x, x], [first, second, first])
    assert np.array_equal(get(first), base) and np.array_equal(get(second), base)


@every_move
def test_what_cupy_cannot_hold_stays_on_the_host(pair, move):
    dtypes = [ml_dtypes.float8_e5m2, "U2", "S3", "M8[s]", "m8[ms]"]
    sent = [np.arange(1, 4).astype(dtype) for dtype in dtypes] + [np.zeros(3, [])]
    assert exactly(move(pair, sent, None)) == exactly(sent)
    assert type(pair[1].empty(3, "U2")) is np.ndarray


@every_move
def test_a_structured_array_goes_to_the_gpu_and_back(pair, move):
    rows = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("n", "u1"), ("x", "f4")])
    got = move(pair, rows, None)
    assert type(got) is cupy.ndarray and got.dtype == rows.dtype
    with got.device:
        sending = pair[1].send(got[::2], 0)
    assert pair[0].recv(out=np.zeros(2, rows.dtype)).wait(30).tolist() == rows[::2].tolist()
    sending.wait(30)

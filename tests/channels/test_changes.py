"""The C core's changes and NumPy's are the same bytes, and lose no bit."""

import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collective import _core
from collective.channels import numpy_changes
from collective.channels.part import checksum

KERNELS = pytest.mark.parametrize("kernels", [_core, numpy_changes], ids=["C", "NumPy"])


@st.composite
def versions(draw):
    """A width, and three versions of a chunk."""
    width, count = (
        draw(st.sampled_from([1, 2, 4, 8])),
        draw(st.sampled_from([1, 63, 64, 700, 5000])),
    )
    random = np.random.default_rng(draw(st.integers(0, 1 << 32)))
    chunks = [random.integers(0, 256, count * width, np.uint8)]
    for _ in range(2):
        share = draw(st.sampled_from([0, 0.001, 0.02, 0.4, 0.7, 1]))
        chunks.append(chunks[-1].copy())
        places = np.flatnonzero(random.random(count) < share)
        chunks[-1][places * width + random.integers(0, width, places.size)] ^= 0x80
    return width, chunks


@settings(max_examples=150)
@given(versions())
def test_changes_rebuild_a_chunk_and_are_used_only_when_they_are_shorter(drawn):
    width, (first, second, third) = drawn
    steps = []
    for old, new in (first, second), (second, third):
        gaps = _core.find_changes(old, new, width)
        assert gaps == numpy_changes.find_changes(old, new, width)
        changed = (old != new).reshape(-1, width).any(axis=1).sum()
        if gaps is None:
            assert changed * (width + 1) + old.size // width // 255 >= old.size
        else:
            assert len(gaps) + changed * width < old.size
        steps.append(gaps)
    if None not in steps:
        merged = _core.merge_changes(tuple(steps), first.size // width)
        assert merged == numpy_changes.merge_changes(tuple(steps), first.size // width)
        values = _core.gather_changes(third, merged, width)
        assert values == numpy_changes.gather_changes(third, merged, width)
        for kernels in _core, numpy_changes:
            for base in first, second:
                rebuilt = np.empty_like(base)
                kernels.apply_changes(rebuilt, base, merged, np.frombuffer(values, np.uint8), width)
                assert np.array_equal(rebuilt, third)


@KERNELS
@pytest.mark.parametrize("gap", [0, 254, 255, 256, 509, 510, 511])
def test_the_gaps_are_as_the_protocol_says(kernels, gap):
    old, new = np.zeros(2048, np.uint8), np.zeros(2048, np.uint8)
    new[[2 * gap, 2 * gap + 3]] = 1
    assert kernels.find_changes(old, new, 2) == bytes([255] * (gap // 255) + [gap % 255, 0])


@KERNELS
@pytest.mark.parametrize(
    ("old", "gaps", "values", "width"),
    [
        (64, [32], 2, 2),
        (64, [255, 0], 2, 2),
        (64, [0, 0], 2, 2),
        (64, [0], 4, 2),
        (64, [0], 3, 3),
        (64, [0], 0, 0),
        (32, [0], 2, 2),
    ],
)
def test_changes_that_do_not_fit_are_refused(kernels, old, gaps, values, width):
    memory = np.zeros(1024, np.uint8)
    with pytest.raises(ValueError, match="do not fit the chunk"):
        old, values = np.zeros(old, np.uint8), np.ones(values, np.uint8)
        kernels.apply_changes(memory[:64], old, bytes(gaps), values, width)
    assert not memory[64:].any()


@pytest.mark.parametrize("kernel", ["find", "merge", "gather", "apply", "checksum"])
def test_the_work_is_done_without_the_gil(kernel):
    """With no forced switch, another thread runs meanwhile only if the call lets it."""
    old = np.zeros(4 << 20, np.uint8)
    new = old.copy()
    new[::100] = 1
    gaps = _core.find_changes(old, new, 2)
    values = _core.gather_changes(new, gaps, 2)
    call = {
        "find": lambda: _core.find_changes(old, new, 2),
        "merge": lambda: _core.merge_changes((gaps, gaps), 2 << 20),
        "gather": lambda: _core.gather_changes(new, gaps, 2),
        "apply": lambda: _core.apply_changes(new, old, gaps, values, 2),
        "checksum": lambda: checksum(new),
    }[kernel]
    gate, ran, interval = threading.Lock(), [], sys.getswitchinterval()
    gate.acquire()
    sys.setswitchinterval(1000)
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    try:
        other.start()
        gate.release()
        deadline = time.monotonic() + 15
        while not ran and time.monotonic() < deadline:
            call()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()

"""Queues one reduction: which GPU takes which share, and how each operand gets there and back.

A GPU reads and writes its own memory, its peers' and pinned host memory directly. Pageable host
memory and the memory of a GPU that is no peer pass through a pinned stage.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from collective.devices.cuda import kernels
from collective.devices.cuda.batch import Batch
from collective.devices.cuda.gpu import Gpu
from collective.devices.cuda.kernels import Extent, Operand
from collective.devices.cuda.spans import Span
from collective.formats import BLOCK, Format, Op

# A smaller share is not worth a launch of its own.
SHARE_BYTES = 1 << 20


class Source(NamedTuple):
    span: Span
    format: Format
    weight: float = 1.0


class Segment(NamedTuple):
    """One segment of a reduction, as the arguments of `numpy_kernels.reduce`.

    No source has the weight 0, and `count` is not 0.
    """

    op: Op
    accumulator: Format
    count: int  # type: ignore[assignment]
    sources: Sequence[Source]
    format: Format
    targets: Sequence[Span]
    divisor: float

    @property
    def spans(self) -> list[Span]:
        return [*(source.span for source in self.sources), *self.targets]

    @property
    def copies(self) -> bool:
        if len(self.sources) != 1 or self.format is Format.SCALED_INT8:
            return False
        return self.sources[0].format is self.format and self.sources[0].weight == self.divisor == 1

    def part(self, first: int, count: int) -> "Segment":
        """Return `count` elements from `first` on, which is a multiple of BLOCK."""

        def cut(span: Span, format: Format) -> Span:
            return span.part(format.nbytes(first), format.nbytes(count))

        sources = [Source(cut(span, kind), kind, weight) for span, kind, weight in self.sources]
        targets = [cut(span, self.format) for span in self.targets]
        return self._replace(count=count, sources=sources, targets=targets)


def live(sources: Sequence[Source], accumulator: Format) -> list[Source]:
    """Return the sources whose weight is not 0 in the accumulator's precision."""
    if accumulator in (Format.FLOAT32, Format.COMPLEX64):
        return [s for s in sources if not abs(s.weight) < 1 or np.float32(s.weight) != 0]
    return [source for source in sources if source.weight != 0]


def copy_on_host(segment: Segment) -> None:
    """Run a segment that `copies`, between spans that are all pageable."""
    source = segment.sources[0].span
    data = source.pieces[0][0]
    if isinstance(data, int) or len(source.pieces) > 1:
        data = np.empty(source.nbytes, np.uint8)
        source.gather(data)
    for target in segment.targets:
        target.scatter(data)


def queue(batch: Batch, segment: Segment, gpus: Sequence[Gpu]) -> None:
    """Share a large segment among `gpus` if they are peers. Otherwise the first runs it."""
    spans = segment.spans
    shares = min(len(gpus), max(span.nbytes for span in spans) // SHARE_BYTES)
    if shares < 2 or not all(_near(batch, gpu, span) for gpu in gpus[:shares] for span in spans):
        _queue_share(batch, segment, gpus[0])
        return
    size = -(-segment.count // (shares * BLOCK)) * BLOCK
    for gpu, first in zip(gpus, range(0, segment.count, size), strict=False):
        _queue_share(batch, segment.part(first, min(size, segment.count - first)), gpu)


def _queue_share(batch: Batch, segment: Segment, gpu: Gpu) -> None:
    op, accumulator, count = segment.op, segment.accumulator, segment.count
    nbytes = segment.format.nbytes(count)
    on_host = any(s.gpu is None or s.pageable or not _near(batch, gpu, s) for s in segment.spans)
    sources = [Operand(_fetch(batch, gpu, span), kind, w) for span, kind, w in segment.sources]
    targets, outbox, far = _outlets(batch, gpu, segment.targets)
    upload = partial(batch.upload, gpu)

    def launch_into(into: Sequence[Extent], format: Format) -> None:
        outputs = [Operand(extent, format) for extent in into]
        divisor = segment.divisor if sources else 1.0
        launch = kernels.reduce(op, accumulator, count, sources, outputs, divisor, upload)
        batch.launch(gpu, launch, on_host)

    if segment.copies:
        _move(batch, gpu, nbytes, sources[0].extent, targets, on_host)
    elif segment.format is Format.SCALED_INT8:
        padded = -(-count // BLOCK) * BLOCK
        wide = batch.allocate(gpu, Format.FLOAT32.nbytes(padded))
        packed = batch.allocate(gpu, segment.format.nbytes(padded))
        launch_into([[(wide, Format.FLOAT32.nbytes(count))]], Format.FLOAT32)
        batch.launch(gpu, kernels.quantize(count, packed, wide), on_host_memory=False)
        _move(batch, gpu, nbytes, [(packed, nbytes)], targets, on_host)
    else:
        launch_into(targets, segment.format)
    for owner, extents in far.items():
        batch.order(gpu, owner)
        _move(batch, owner, nbytes, [(outbox, nbytes)], extents, on_host=True)


def _near(batch: Batch, gpu: Gpu, span: Span) -> bool:
    """Return whether `gpu` can address all of the span that lies on a GPU."""
    if span.gpu is None or span.gpu is gpu:
        return True
    batch.use(gpu)
    return span.buffer.reachable_from(gpu)


def _fetch(batch: Batch, gpu: Gpu, span: Span) -> Extent:
    """Return where `gpu` finds the span's bytes."""
    address = 0
    if span.pageable:
        stage = batch.stage(span.nbytes)
        span.gather(stage.bytes)
        address = stage.address
    if span.gpu is None or _near(batch, gpu, span):
        return span.extent(address)
    inbox = [(batch.stage(span.nbytes).address, span.nbytes)]
    _move(batch, span.gpu, span.nbytes, span.extent(address), [inbox], on_host=True)
    batch.order(span.gpu, gpu)
    return inbox


def _outlets(
    batch: Batch, gpu: Gpu, spans: Sequence[Span]
) -> tuple[list[Extent], int, dict[Gpu, list[Extent]]]:
    """Return what `gpu` writes, the one stage among that, and what other GPUs fill from it."""
    near = [_near(batch, gpu, span) for span in spans]
    if all(near) and not any(span.pageable for span in spans):
        return [span.extent() for span in spans], 0, {}
    outbox = batch.stage(spans[0].nbytes)
    direct: list[Extent] = []
    far: dict[Gpu, list[Extent]] = {}
    for span, reachable in zip(spans, near, strict=True):
        if span.pageable:
            batch.afterwards.append(partial(span.scatter, outbox.bytes))
        if span.gpu is not None and not reachable:
            far.setdefault(span.gpu, []).append(span.extent(outbox.address))
        elif not span.all_pageable:
            direct.append(span.extent(outbox.address))
    if far or any(span.all_pageable for span in spans):
        direct.append([(outbox.address, spans[0].nbytes)])
    return direct, outbox.address, far


def _move(
    batch: Batch, gpu: Gpu, nbytes: int, source: Extent, targets: Sequence[Extent], on_host: bool
) -> None:
    if len(source) == len(targets) == len(targets[0]) == 1:
        if targets[0] != source:
            batch.copy(gpu, targets[0][0][0], source[0][0], nbytes)
    else:
        launch = kernels.move(nbytes, source, targets, partial(batch.upload, gpu))
        batch.launch(gpu, launch, on_host)

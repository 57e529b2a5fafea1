"""The nodes' output, merged a line at a time, each line behind its node's label."""

import contextlib
import os
import re
import select
import termios
import threading
import time
import tty
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

_LONGEST_LINE = 1 << 20
# This is twice what a pipe holds.
_MOST_BUFFERED = 1 << 17
_ERASE = b"\r\x1b[2K"
_UP = b"\x1b[A"
# These sequences move or hide the cursor, or erase. Colours are not among them.
_CONTROL = re.compile(rb"(\n|\r|\x1b\[[0-9]{0,4}[AK]|\x1b\[\?25[hl])")
_CUT_SHORT = re.compile(rb"\x1b(\[[0-9;?]{0,32})?\Z")


@dataclass(eq=False)
class Stream:
    """One node's standard output or error.

    Attributes:
        target: It is copied to this descriptor.
        line: This much of its current line has come.
        overwrite: A carriage return came last, so new text replaces `line`.
        held: This start of an escape sequence waits for its end.
    """

    label: bytes
    target: int
    terminal: bool
    line: bytes = b""
    overwrite: bool = False
    held: bytes = b""


class Output:
    """On a terminal the last row shows the newest unfinished line, such as a progress bar.

    Anywhere else a line is written once it is finished, as it then stands.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # These have an unfinished line on the terminal. The newest is last.
        self._unfinished: dict[Stream, None] = {}
        self._copiers: list[threading.Thread] = []
        self._closing = threading.Event()
        self._shown = False
        self._last: Stream | None = None
        # This many of the last finished rows are `_last`'s.
        self._rows = 0

    def open(self, label: str, target: int) -> BinaryIO:
        """Return a file for a node to write to. The caller closes it."""
        stream = Stream(label.encode(), target, os.isatty(target))
        if stream.terminal:
            reader, writer = os.openpty()
            tty.setraw(writer)
            rows, columns = termios.tcgetwinsize(target)
            termios.tcsetwinsize(writer, (rows or 24, max((columns or 80) - len(label), 20)))
        else:
            reader, writer = os.pipe()
        thread = threading.Thread(target=self._copy, args=(reader, stream), daemon=True)
        thread.start()
        self._copiers.append(thread)
        return open(writer, "wb")

    def close(self, seconds: float | None) -> None:
        """Wait for what has been written so far to be copied, even if a daemon may write more."""
        self._closing.set()
        deadline = time.monotonic() + (seconds or 0)
        for copier in self._copiers:
            copier.join(seconds and max(0, deadline - time.monotonic()))

    def say(self, text: str) -> None:
        """Write a line of the launcher's own, on standard error."""
        with contextlib.suppress(OSError):
            self.feed(Stream(b"collective: ", 2, os.isatty(2)), text.encode() + b"\n")

    def feed(self, stream: Stream, data: bytes) -> None:
        with self._lock:
            drawn = self.render(stream, data)
            while drawn:
                try:
                    drawn = drawn[os.write(stream.target, drawn) :]
                except BlockingIOError:
                    os.set_blocking(stream.target, True)

    def render(self, stream: Stream, data: bytes) -> bytes:
        """Return what to write for these bytes of the stream."""
        data, stream.held = stream.held + data, b""
        if cut := _CUT_SHORT.search(data[-40:]):
            data, stream.held = data[: -len(cut[0])], cut[0]
        drawn = [_ERASE] if stream.terminal and self._shown else []
        for index, piece in enumerate(_CONTROL.split(data)):
            if index % 2 == 0 and piece:
                stream.line = piece if stream.overwrite else stream.line + piece
                stream.overwrite = False
                if len(stream.line) > _LONGEST_LINE:
                    drawn.append(self._finish(stream))
            elif piece == b"\n":
                drawn.append(self._finish(stream))
            elif piece == b"\r":
                stream.overwrite = True
            elif piece.endswith(b"K") and (stream.overwrite or piece == b"\x1b[2K"):
                stream.line = b""
            elif piece.endswith(b"A") and stream.terminal and self._last is stream:
                # A display of several rows may redraw its own, but never another node's.
                rows = min(int(piece[2:-1] or 1), self._rows)
                self._rows -= rows
                drawn.append((_UP + _ERASE) * rows)
                stream.line = b""
        if stream.terminal:
            self._unfinished.pop(stream, None)
            if stream.line:
                self._unfinished[stream] = None
            newest = next(reversed(self._unfinished), None)
            self._shown = newest is not None
            if newest is not None:
                # The line must not wrap, since only one row will be erased.
                drawn.append(b"\x1b[?7l" + newest.label + newest.line + b"\x1b[?7h")
        return b"".join(drawn)

    def _finish(self, stream: Stream) -> bytes:
        line, stream.line, stream.overwrite = stream.line, b"", False
        if stream.terminal:
            self._rows = self._rows + 1 if self._last is stream else 1
            self._last = stream
        return stream.label + line + b"\n"

    def _copy(self, reader: int, stream: Stream) -> None:
        # If the target closes, so does `reader`, and the node learns of it as it would have.
        with contextlib.suppress(OSError), open(reader, "rb", buffering=0):
            # A terminal reports its end of file as an error.
            with contextlib.suppress(OSError):
                for data in self._chunks(reader):
                    self.feed(stream, data)
            if stream.line:
                stream.held = b""
                self.feed(stream, b"\n")

    def _chunks(self, reader: int) -> Iterator[bytes]:
        poller, left = select.poll(), _MOST_BUFFERED
        poller.register(reader, select.POLLIN)
        while left > 0:
            closing = self._closing.is_set()
            if poller.poll(50 if closing else 200):
                if not (data := os.read(reader, 1 << 16)):
                    return
                left -= max(len(data), 4096) if closing else 0
                yield data
            elif closing:
                return

"""A connection between a putter and a getter, on which both ends speak at any time."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine
from typing import Any

from collective.channels.messages import Beat
from collective.channels.outbox import LARGE
from collective.transport.codec import Message
from collective.transport.pipe import Payload, Pipe

Outgoing = asyncio.Queue[tuple[Message, list[Payload]]]


async def exchange(
    pipe: Pipe, listening: Coroutine[Any, Any, None], outgoing: Outgoing, beat: float = math.inf
) -> None:
    """Send what is put in `outgoing`, or a `Beat` after so many seconds, while `listening` runs."""

    async def speak() -> None:
        # The listener reports a lost connection, after the last words that the other end sent.
        with contextlib.suppress(OSError):
            while True:
                message, payloads = await outgoing.get()
                if len(payloads) > 1 and len(payloads[0]) < LARGE:
                    payloads = [b"".join(payloads)]
                await pipe.send(message, payloads)

    async def keep_time() -> None:
        while beat < math.inf:
            await asyncio.sleep(beat)
            if outgoing.empty():
                outgoing.put_nowait((Beat(), []))

    tasks = [asyncio.create_task(speak()), asyncio.create_task(keep_time())]
    try:
        await listening
    finally:
        for task in tasks:
            task.cancel()
        # The socket may be closed only when no task watches it.
        await finish(tasks)


async def finish(tasks: list[asyncio.Task[None]]) -> None:
    """Wait for cancelled tasks to clean up, even if this one is cancelled meanwhile."""
    cancelled = None
    while not all(task.done() for task in tasks):
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
    for task in tasks:
        if not task.cancelled():
            task.result()

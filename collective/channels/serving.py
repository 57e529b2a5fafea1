"""The source's side of a transfer. It sends a part as soon as it has it, chunk by chunk."""

import asyncio
from collections.abc import Callable

from collective.channels.messages import Beat, Done, Heading, Missing, Pull
from collective.channels.part import Part, checksum
from collective.transport.pipe import Pipe


async def serve_part(pipe: Pipe, pull: Pull, part: Part | None, silence: float) -> None:
    """A subscriber that reads nothing for `silence` seconds is dropped, and pins no memory."""
    if part is None:
        return await pipe.send(Missing(), (), silence)

    async def until(condition: Callable[[], object]) -> bool:
        """Return False if the part will never come, after saying so."""
        while not (condition() or part.is_abandoned):
            try:
                async with asyncio.timeout(pull.beat):
                    await part.until(condition)
            except TimeoutError:
                await pipe.send(Beat(), (), silence)
        if not condition():
            await pipe.send(Missing(), (), silence)
            return False
        return True

    if not await until(lambda: part.encoded):
        return None
    if pull.may_share and part.location and not await until(lambda: part.is_whole):
        return None
    # A part may move to a neighbour's memory while it arrives, so only a whole one's place holds.
    location = part.location if pull.may_share else None
    digest = checksum(part.encoded)
    await pipe.send(Heading(digest, location), [part.encoded] * (digest != pull.manifest), silence)
    for index in () if location else range(pull.start, part.chunks):

        def is_ready(index: int = index) -> bool:
            return part.arrived - (pull.base is not None) * part.uncompared > index

        if not await until(is_ready):
            return None
        message, payloads = part.encode(index, pull.base)
        await pipe.send(message, payloads, silence)
        # Changes are short to send, and yet take a while to gather.
        await asyncio.sleep(0)
    await pipe.receive(Done, silence)
    return None

"""The mutual challenge and response that opens every connection.

    dialler -> listener   hello     magic, version, purpose, has a token, encrypts, streams,
                                    round trip, node rank, nonce
    listener -> dialler   greeting  the same fields, under another magic
    both                            the TLS handshake, if they encrypt; the rest goes under TLS
    dialler -> listener   proof     HMAC-SHA256 of both messages and the context
    listener -> dialler   verdict   one byte, and its own proof

Our messages have fixed sizes. The magic and the version keep their place in all versions. The
listener proves itself last, so a stranger who dials learns nothing to guess the token against.
"""

import contextlib
import errno
import hashlib
import hmac
import os
import socket
import struct
from collections.abc import AsyncGenerator, Callable
from enum import IntEnum
from typing import NamedTuple

from collective.transport import sockets, tls
from collective.transport.bundle import Socket

PROTOCOL_VERSION = 8

# The line ends make a text protocol's server answer, and so give itself away, at once.
HELLO = b"collective?\r\n\r\n"
GREETING = b"collective!\r\n\r\n"
_VERSION = struct.Struct("!H")
_FIELDS = struct.Struct("!B??BII32s")
_PROOF_BYTES = 32
_ACCEPTED, _REFUSED = b"\1", b"\0"


class Purpose(IntEnum):
    ORCHESTRATOR = 1
    CONNECTION = 2


class HandshakeError(OSError):
    """The other end is not the peer that was wanted. The text is a clause about it."""


class ForeignError(HandshakeError):
    """It speaks another protocol."""


class VersionError(HandshakeError):
    """It speaks another version of this protocol."""


class ProofError(HandshakeError):
    """The two ends differ in their token or their context."""


class EncryptionError(HandshakeError):
    """One end encrypts, and the other does not."""


class Terms(NamedTuple):
    """What one end asks of a connection. With 0 `streams` it leaves their number open."""

    token: str | None
    encrypt: bool = False
    streams: int = 1


class Proven(NamedTuple):
    """A connection after its handshake, as both of its ends see it.

    Attributes:
        socket: All further bytes go through this, which owns the socket that was given.
        rank: The dialler's node rank.
        context: What the dialler has proved.
        streams: The lower number that either end asked for, or 0 if neither did.
        round_trip: The lower of the two kernels' measurements, in seconds.
        name: This tells the connection from any other.
    """

    socket: Socket
    rank: int
    context: bytes
    streams: int
    round_trip: float
    name: bytes


class _Opening(NamedTuple):
    whole: bytes
    purpose: int
    has_token: bool
    encrypts: bool
    streams: int
    microseconds: int
    rank: int


async def introduce(
    sock: socket.socket, purpose: Purpose, terms: Terms, context: bytes = b"", rank: int = 0
) -> Proven:
    """Play the dialler's side. Both ends must hold the same token and `context`."""
    hello, token = _opening(sock, HELLO, purpose, terms, rank), terms.token
    await sockets.send(sock, hello.whole)
    await _expect(sock, GREETING)
    greeting = await _read_opening(sock, GREETING, purpose)
    secured = await _secure(sock, terms, greeting, dials=True)
    transcript = hello.whole + greeting.whole + context
    await sockets.send(secured, _proof(token, b"dialler", transcript))
    verdict = await sockets.receive(secured, 1 + _PROOF_BYTES)
    if not hmac.compare_digest(verdict, _ACCEPTED + _proof(token, b"listener", transcript)):
        raise _unproven(token, greeting)
    return _proven(secured, hello, greeting, context)


async def _no_context(rank: int) -> AsyncGenerator[bytes, None]:
    yield b""


async def challenge(
    sock: socket.socket,
    purpose: Purpose,
    terms: Terms,
    contexts: Callable[[int], AsyncGenerator[bytes, None]] = _no_context,
) -> Proven:
    """Play the listener's side. `contexts` yields those that a dialler of some rank may hold."""
    await _expect(sock, HELLO)
    greeting, token = _opening(sock, GREETING, purpose, terms, 0), terms.token
    await sockets.send(sock, greeting.whole)
    hello = await _read_opening(sock, HELLO, purpose)
    secured = await _secure(sock, terms, hello, dials=False)
    proof = await sockets.receive(secured, _PROOF_BYTES)
    async with contextlib.aclosing(contexts(hello.rank)) as candidates:
        async for context in candidates:
            transcript = hello.whole + greeting.whole + context
            if hmac.compare_digest(proof, _proof(token, b"dialler", transcript)):
                await sockets.send(secured, _ACCEPTED + _proof(token, b"listener", transcript))
                return _proven(secured, hello, greeting, context)
    await sockets.send(secured, _REFUSED + bytes(_PROOF_BYTES))
    raise _unproven(token, hello)


def _opening(
    sock: socket.socket, magic: bytes, purpose: Purpose, terms: Terms, rank: int
) -> _Opening:
    token, encrypt, streams = terms
    microseconds = round(1e6 * sockets.round_trip(sock))
    fields = purpose, token is not None, encrypt, streams, microseconds, rank
    whole = magic + _VERSION.pack(PROTOCOL_VERSION) + _FIELDS.pack(*fields, os.urandom(32))
    return _Opening(whole, *fields)


async def _secure(sock: socket.socket, terms: Terms, theirs: _Opening, *, dials: bool) -> Socket:
    """Only its own terms decide whether an end encrypts, so nothing can talk it out of that."""
    if theirs.encrypts and not terms.encrypt:
        raise EncryptionError("it has encrypt=True, and this process has not")
    if not terms.encrypt:
        return sock
    if not theirs.encrypts:
        raise EncryptionError("this process has encrypt=True, and it has not")
    try:
        return await tls.secure(sock, terms.token, dials=dials)
    except OSError as error:
        if error.errno != errno.EBADMSG:
            raise
    raise ProofError("its token differs from this process's, or the TLS handshake was altered")


def _proven(sock: Socket, hello: _Opening, greeting: _Opening, context: bytes) -> Proven:
    streams = min(filter(None, (hello.streams, greeting.streams)), default=0)
    round_trip = min(hello.microseconds, greeting.microseconds) / 1e6
    name = hashlib.sha256(hello.whole + greeting.whole).digest()
    return Proven(sock, hello.rank, context, streams, round_trip, name)


async def _expect(sock: socket.socket, magic: bytes) -> None:
    seen = b""
    while seen != magic:
        seen += await sockets.receive_some(sock, len(magic) - len(seen))
        if not magic.startswith(seen):
            raise ForeignError(f"it speaks another protocol (it sent {seen!r})")


async def _read_opening(sock: socket.socket, magic: bytes, purpose: Purpose) -> _Opening:
    version = await sockets.receive(sock, _VERSION.size)
    if (theirs := _VERSION.unpack(version)[0]) != PROTOCOL_VERSION:
        raise VersionError(
            f"it speaks protocol version {theirs}, and this process version {PROTOCOL_VERSION}"
        )
    fields = await sockets.receive(sock, _FIELDS.size)
    opening = _Opening(magic + version + fields, *_FIELDS.unpack(fields)[:-1])
    if opening.purpose != purpose:
        raise ForeignError(f"it is no {purpose.name.lower()} connection")
    return opening


def _proof(token: str | None, role: bytes, transcript: bytes) -> bytes:
    key = (token or "").encode(errors="surrogatepass")
    return hmac.digest(key, role + transcript, "sha256")


def _unproven(token: str | None, theirs: _Opening) -> ProofError:
    if theirs.has_token and token is None:
        return ProofError("it has a token, and this process has none")
    if token is not None and not theirs.has_token:
        return ProofError("it has no token, and this process has one")
    if theirs.purpose == Purpose.CONNECTION:
        return ProofError("it is not the expected node of this job and epoch")
    return ProofError("its token differs from this process's")

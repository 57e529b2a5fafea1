"""The coordinator address: who may use it, listening at it, and dialling it."""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass

from collective.address import Address, is_loopback, is_wildcard, parse_address
from collective.config import Config
from collective.errors import AuthError, ConfigError
from collective.limits import limit_met
from collective.transport import handshake, hosts, sockets, tls
from collective.transport.bundle import Socket
from collective.transport.handshake import Purpose, Terms
from collective.transport.sockets import explain
from collective.transport.waiting import patience

log = logging.getLogger("collective.orchestrator")

# Something that hangs up for this long is another service, and a silence this long is reported.
FOREIGN_SECONDS = 5.0
# A large job's nodes queue for their greetings, so it gets that long for each so many of them.
_NODES_GREETED = 16
_CONNECT_SECONDS = 3.0
_NOT_LOCAL = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_WILDCARDS = ["0.0.0.0", "::"]
GIVE_A_KEY = (
    "Give every process the same random secret as token= or COLLECTIVE_TOKEN, such as "
    "`openssl rand -hex 32` prints."
)
SILENT = "it accepts connections but says nothing: it may be another service, or a stalled node 0"


class MissingTokenError(AuthError, ConfigError):
    """The options need a token that they lack: a missing token, and a bad set of options."""


class UnreachableError(Exception):
    """No orchestrator answers yet. If that lasts, `verdict` says why none ever will."""

    def __init__(self, reason: str, verdict: ConfigError | None = None) -> None:
        super().__init__(reason)
        self.verdict = verdict


class RefusedError(UnreachableError):
    """The orchestrator's host answers, and nothing listens at the port."""


class SilentError(UnreachableError):
    """Something takes the connection, and has not greeted in time."""


class ExhaustedError(UnreachableError):
    """This process has met a limit of its host. The text is a clause that names it."""


@dataclass(frozen=True)
class Site:
    """The coordinator address, with the `ips` that it stands for.

    `interface` holds the addresses of the option of that name. At a `private` site, every listener
    stays on loopback.
    """

    config: Config
    address: Address
    ips: list[str]
    interface: list[str]
    private: bool

    @classmethod
    async def find(cls, config: Config) -> "Site":
        if config.address is None:
            raise ConfigError('no address. Pass address="host:port" or set COLLECTIVE_ADDRESS.')
        address = parse_address(config.address)
        if config.encrypt:
            tls.require()
            if config.token is None:
                raise MissingTokenError(f"encrypt=True needs a token. {GIVE_A_KEY}")
        guarded = config.token is not None or config.insecure
        interface = await hosts.interface_hosts(config.interface) if config.interface else []
        try:
            ips = await hosts.look_up(address.host)
        except OSError as error:
            if guarded:
                raise UnreachableError(f"cannot look up the name ({explain(error)})") from None
            ips = []
        loopback = bool(ips) and all(map(is_loopback, ips))
        if not loopback and not guarded:
            raise MissingTokenError(
                f"address {address} is not loopback, so it needs a token. Give every node the same "
                "secret as token= or COLLECTIVE_TOKEN, or pass insecure=True to do without."
            )
        # Many systems map their own name to 127.0.1.1, while other hosts get the real address.
        private = loopback and not (guarded and hosts.is_own_name(address.host))
        if private and not all(map(is_loopback, interface)):
            log.info("interface %r is not used, as %s is loopback", config.interface, address)
            interface = []
        return cls(config, address, ips, interface, private)

    @property
    def greeting_seconds(self) -> float:
        """How long an orchestrator that is running may take to greet."""
        return FOREIGN_SECONDS * max(1, self.config.num_nodes / _NODES_GREETED)

    def listen(self, insist: bool) -> list[socket.socket]:
        """Return listeners at the address, or none if it is another host's.

        An address that this node advertises is forwarded here, to `interface` or else to any. With
        `insist`, `interface` stands in for any other address too. A port in use is an
        UnreachableError, or with `insist` a ConfigError.
        """
        ips = self.ips
        if is_wildcard(self.address.host):
            ips = self.interface or (["::", "0.0.0.0"] if ":" in self.address.host else ips)
        elif not self.private and all(map(is_loopback, ips)):
            ips = list(dict.fromkeys(ips + self.interface)) if self.interface else _WILDCARDS
        stand_ins = self.interface if insist else []
        if not self.private and self.config.advertise in (self.address.host, *self.ips):
            stand_ins = self.interface or _WILDCARDS
        try:
            listeners = self._listen(ips) or self._listen(stand_ins)
        except OSError as error:
            if limit := limit_met(error):
                raise ExhaustedError(limit) from None
            reason = f"cannot listen at {self.address}: {explain(error)}"
            verdict = ConfigError(f"{reason}. Choose another port.")
            raise (verdict if insist else UnreachableError(reason, verdict)) from None
        if insist and not listeners:
            raise ConfigError(
                f"cannot listen at {self.address}: it is not an address of this host. "
                "If it is forwarded here, set interface to where it arrives, or advertise to it."
            )
        return listeners

    def _listen(self, ips: list[str]) -> list[socket.socket]:
        listeners: list[socket.socket] = []
        with contextlib.ExitStack() as undo:
            for ip in ips:
                port = listeners[0].getsockname()[1] if listeners else self.address.port
                try:
                    listeners.append(undo.enter_context(sockets.listen(Address(ip, port))))
                except OSError as error:
                    if error.errno not in _NOT_LOCAL:
                        raise
            undo.pop_all()
        return listeners

    def connection_hosts(self, local_ends: list[str]) -> list[str]:
        """Return where this node listens for peers, given its end of the orchestrator connection.

        A node that comes out on loopback is on the orchestrator's host. It dials remote nodes.
        One that others reach through a mapping cannot know at which of its addresses they arrive.
        """
        if self.config.advertise is not None and not self.private:
            return self.interface or _WILDCARDS
        ips = [ip for ip in local_ends if not is_wildcard(ip)]
        return self.interface or [ip for ip in ips if not is_loopback(ip)] or ips or ["127.0.0.1"]

    async def dial(
        self, silence: float | None = None, accepted: Callable[[], object] = lambda: None
    ) -> Socket:
        """Connect to the orchestrator and authenticate, at whichever address answers first.

        `accepted` is called when a connection is made, and its greeting then has `silence` seconds.
        """
        ips, silence = self.ips, silence or self.greeting_seconds
        if is_wildcard(self.address.host):
            ips = self.interface or ["127.0.0.1", *["::1"] * (":" in self.address.host)]
        dials = [asyncio.create_task(self._dial(ip, silence, accepted)) for ip in ips]
        winner = None
        try:
            for ended in asyncio.as_completed(dials):
                with contextlib.suppress(Exception):
                    winner = await ended
                    return winner
        finally:
            for dial in dials:
                dial.add_done_callback(lambda done: _close_loser(done, winner))
                dial.cancel()
        errors = [error for dial in dials if (error := dial.exception())]
        raise max(errors, key=_weight)

    async def _dial(self, ip: str, silence: float, accepted: Callable[[], object]) -> Socket:
        try:
            async with patience(_CONNECT_SECONDS):
                # An outage may take four fifths of the timeout, and the greeting needs time too.
                within = self.config.peer_timeout / 10
                sock = await sockets.dial(Address(ip, self.address.port), within=within)
        except OSError as error:
            if limit := limit_met(error):
                raise ExhaustedError(limit) from None
            # A host without IPv6 has no listener at `::1` either.
            absent = error.errno == errno.ECONNREFUSED or (
                is_loopback(ip) and error.errno in _NOT_LOCAL
            )
            raise (RefusedError if absent else UnreachableError)(explain(error)) from None
        accepted()
        with sockets.closed_on_failure(sock):
            try:
                async with patience(silence):
                    terms = Terms(self.config.token, self.config.encrypt)
                    proven = await handshake.introduce(sock, Purpose.ORCHESTRATOR, terms)
                sockets.keep_alive(sock, self.config.peer_timeout)
            except handshake.ProofError as error:
                raise AuthError(
                    f"the orchestrator at {self.address} and this process do not share a token: "
                    f"{error}. Give both the same token or COLLECTIVE_TOKEN."
                ) from None
            except handshake.EncryptionError as error:
                raise ConfigError(
                    f"the orchestrator at {self.address} and this process disagree: {error}. "
                    "Give both the same encrypt or COLLECTIVE_ENCRYPT."
                ) from None
            except handshake.VersionError as error:
                raise ConfigError(
                    f"the orchestrator at {self.address} is of another release: {error}. "
                    "Install the same release everywhere."
                ) from None
            except handshake.ForeignError as error:
                raise _foreign(self.address, str(error)) from None
            except TimeoutError:
                raise SilentError(SILENT) from None
            except OSError:
                reason = "it hangs up without a word"
                raise UnreachableError(reason, _foreign(self.address, reason)) from None
        return proven.socket


def _weight(error: BaseException) -> int:
    """Rank the failures at a name's addresses. It is refused only if all of them refuse."""
    if not isinstance(error, UnreachableError):
        return 3
    if error.verdict or isinstance(error, SilentError | ExhaustedError):
        return 2
    return 0 if isinstance(error, RefusedError) else 1


def _foreign(address: Address, evidence: str) -> ConfigError:
    return ConfigError(f"another service holds {address}: {evidence}. Choose another port.")


def _close_loser(dial: "asyncio.Task[Socket]", winner: Socket | None) -> None:
    if not dial.cancelled() and dial.exception() is None and dial.result() is not winner:
        dial.result().close()

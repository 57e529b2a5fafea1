"""A participant's session with the orchestrator. A node has this one beside its own."""

import asyncio
import math
from typing import Protocol

from collective.cluster.orchestrator import messages
from collective.cluster.orchestrator.caller import Caller
from collective.cluster.orchestrator.channel_messages import Attach, Beat, CallBack, Getters
from collective.errors import CollectiveError, ConfigError, PeerLostError, UsageError, printable

# The orchestrator hears from a participant this often within its `peer_timeout`.
_BEATS = 10
# No call has this number, under which the participant attaches anew.
_AGAIN = -1


class Observer(Protocol):
    """Hears what happens to a participation, once that has attached."""

    def heard(self, news: Getters | CallBack) -> None: ...

    def forgotten(self) -> None:
        """The orchestrator knows nothing of this participant but its `Attach`."""

    def ended(self, error: CollectiveError) -> None:
        """The orchestrator is lost for good, or has refused to take the participant back."""


class Participation(Caller):
    """It attaches again by itself whenever the orchestrator has forgotten it."""

    _attached: tuple[Attach, Observer] | None = None
    _is_embedded: bool | None = None

    async def attach(self, profile: Attach, observer: Observer) -> None:
        """Raise ConfigError if the orchestrator refuses, and PeerLostError if it goes meanwhile."""
        try:
            await self.call(profile)
        except UsageError as error:
            raise ConfigError(str(error)) from None
        self.check()
        self._attached = profile, observer

    async def keep_alive(self) -> None:
        """Show that this participant lives, and notice if the orchestrator does not."""
        while self._failure is None:
            await asyncio.sleep(min(self._peer_timeout, 3600) / _BEATS)
            try:
                await self.call(Beat())
            except CollectiveError:
                continue

    # The link reports to these.

    def receive(self, message: messages.ToNode, attachment: bytes) -> None:
        match message:
            case Getters() | CallBack() if self._attached:
                self._attached[1].heard(message)
            case messages.Refusal(number, reason) if number == _AGAIN:
                self._end(ConfigError(f"while this process was out of reach: {printable(reason)}"))
            case messages.Dismiss(_, reason):
                self._end(PeerLostError(printable(reason)))
            case _:
                super().receive(message, attachment)

    def accepts(self, welcome: messages.Welcome) -> bool:
        # A job that `collective serve` has held waits for that, and not for some node 0.
        if self._is_embedded is False and welcome.embedded:
            return False
        self._is_embedded = welcome.embedded
        return True

    def renewed(self, *, restarted: bool, certain: bool) -> None:
        if self._attached is None:
            return self.lost("it has forgotten this connection")
        if restarted:
            self._note_store_loss()
        else:
            # The store is still there, and these must not take effect twice.
            text = f"the orchestrator {self._where} had counted this process as lost, so it is not "
            self._fail_calls(
                PeerLostError(f"{text}known whether the call took effect."),
                messages.Add | messages.Delete,
                withdraw=False,
            )
        profile, observer = self._attached
        self.send(messages.Call(_AGAIN, profile))
        observer.forgotten()
        return self._call_again()

    def silence_limits(self) -> tuple[float, float]:
        """An orchestrator in a node's process is silent for as long as that holds its GIL."""
        return math.inf if self._is_embedded else self._peer_timeout, self._peer_timeout

    def silent(self, reason: str) -> None:
        self._fail_calls(self._loss(reason))

    def lost(self, reason: str) -> None:
        self._end(self._loss(reason))

    def _end(self, error: CollectiveError) -> None:
        if self._failure is None:
            self.close(error)
            if self._attached:
                self._attached[1].ended(error)

    def _loss(self, reason: str) -> PeerLostError:
        text = f"lost the orchestrator {self._where}: {reason}."
        if self._is_embedded:
            text += (
                " It ran in the job's first node. One from `collective serve` outlives any node."
            )
        return PeerLostError(text)

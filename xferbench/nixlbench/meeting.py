"""A process's place in the run: how it finds the others, and its line to the hub."""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from xferbench import interrupts
from xferbench.control import messages as m
from xferbench.control.member import Member
from xferbench.control.secret import TOKEN_VARIABLE
from xferbench.errors import PeerLost, RunError, XferbenchError
from xferbench.nixlbench import hub
from xferbench.nixlbench.plan import Plan
from xferbench.nixlbench.runtimes import Runtime, TryAgain, open_runtime
from xferbench.system.address import Address, is_loopback, listen

INTERRUPTED = "interrupted"
"""The failure of a process that got SIGINT or SIGTERM."""

_RETRY_S = 0.05
_CONNECT_S = 3.0
_MAX_CAUSE = 1800  # characters; a target relays its initiator's cause with a prefix


class _HubClient(Member[Any]):
    peer = "rank 0"


class Membership:
    """For the main thread alone. Every wait ends if the hub dies or falls silent."""

    def __init__(self, plan: Plan, token: str | None, runtime: Runtime, warn: Callable[[str], None]) -> None:
        """One attempt to join. Raises TryAgain."""
        self.listeners: list[socket.socket] = []  # for this process's pairs, should it be a target
        self._verdict: str | None = None
        self._check: Callable[[], None] = lambda: None
        self._hub: hub.Hub | None = None
        with contextlib.ExitStack() as cleanup:
            found = runtime.find_hub()
            if isinstance(found, socket.socket):
                self._hub = hub.Hub(found, token, plan)
                cleanup.callback(self._hub.close)
                found = self._hub.address
            self._client = self._connect(found, token, plan, runtime)
            cleanup.callback(self._client.close, "it left early")
            exposed_ip = found.host if self._hub else self._client.local_address
            if token is None and not is_loopback(exposed_ip):
                warn(f"anyone who can reach {exposed_ip} can join this run; set {TOKEN_VARIABLE} in all its processes")
            for _ in range(0 if self._hub else len(plan.pairs) // plan.targets):
                self.listeners.append(cleanup.enter_context(listen(Address(self._client.local_address, 0))))
            self._cleanup = cleanup.pop_all()

    def _connect(self, address: Address, token: str | None, plan: Plan, runtime: Runtime) -> Member[Any]:
        def give_up() -> None:
            raise TryAgain(f"rank 0 at {address} does not answer")

        self._check = give_up  # the client would keep trying this address, while rank 0 may be elsewhere by now
        try:
            socket.create_connection(address, _CONNECT_S).close()
            return _HubClient(address, token, plan.sweep.timeout, hub.Reply, lambda: self._check())
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                runtime.refused_by(address)
            raise TryAgain(f"cannot reach rank 0 at {address}: {error.strerror or error}") from None
        except PeerLost:
            raise TryAgain(f"what listens at {address} does not answer as `xferbench nixlbench` does") from None

    def take_seat(self, plan: Plan, runtime: Runtime, deadline_s: float) -> hub.Seat:
        def check() -> None:
            if time.monotonic() > deadline_s:
                raise TryAgain(f"only {self._hub.present} came" if self._hub else "rank 0 is still waiting for others")
            if self._hub is not None:
                runtime.while_hosting()

        self._check = check
        addresses = [str(Address(*listener.getsockname()[:2])) for listener in self.listeners]
        try:
            self._client.send(hub.Join(plan.shared_settings(), addresses, runs_hub=self._hub is not None))
            reply: Any = self._client.receive()
        except PeerLost as error:
            raise TryAgain(str(error)) from None
        finally:
            self._check = lambda: None
        if isinstance(reply, m.Failure):
            raise reply.error()
        if not isinstance(reply, hub.Seat):
            raise TryAgain(f"another run holds {self._client.address}")
        return reply

    def tend(self) -> None:
        """Call often. Raises once the run has failed elsewhere."""
        try:
            self._client.tend()
        except XferbenchError as error:
            self._verdict = str(error)
            raise

    def step(self, step: hub.Step, check: Callable[[], None]) -> hub.Step:
        """Wait for the other initiators, or until `check` raises."""
        self._check = check
        try:
            self._client.send(step)
            while not isinstance(reply := self._receive(), hub.Step):
                pass
            return reply
        finally:
            self._check = lambda: None

    def conclude(self, failure: str | None) -> str | None:
        """Report how this process fared, and learn why the run failed, if it did: all exit with one status."""

        def check() -> None:
            if failure is None and interrupts.pending():
                raise RunError(INTERRUPTED)

        self._check = check
        try:
            if self._verdict is None:
                self._client.send(m.Bye(failure and failure[:_MAX_CAUSE]))
                while not isinstance(self._receive(), hub.Done):
                    pass
        except XferbenchError as error:
            self._verdict = str(error)
        # The first failure is the cause. A later one of this process's own is mostly its echo.
        is_cause = failure is not None and (
            failure == INTERRUPTED or failure[:_MAX_CAUSE] in (self._verdict or failure)
        )
        return failure if is_cause else self._verdict

    def _receive(self) -> Any:
        reply = self._client.receive()
        if isinstance(reply, m.Failure):
            self._verdict = reply.cause
            raise reply.error()
        return reply

    def close(self) -> None:
        self._cleanup.close()


def meet(plan: Plan, token: str | None, warn: Callable[[str], None]) -> tuple[Membership, hub.Seat]:
    """Wait until all the run's processes have come."""
    deadline_s = time.monotonic() + plan.meeting_timeout_s
    with contextlib.closing(open_runtime(plan.flags)) as runtime:
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    membership = undo.enter_context(contextlib.closing(Membership(plan, token, runtime, warn)))
                    seat = membership.take_seat(plan, runtime, deadline_s)
                    undo.pop_all()
                    return membership, seat
            except TryAgain as setback:
                if time.monotonic() > deadline_s:
                    raise PeerLost(
                        f"the {plan.processes} processes did not meet at {runtime.place} within "
                        f"{plan.meeting_timeout_s:g} s ({setback}); start each with the same flags, or raise --timeout"
                    ) from None
            time.sleep(_RETRY_S)

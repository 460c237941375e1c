"""Ranks for a user's own program."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Iterator

import xferbench
from xferbench.control.launchers import LOOPBACK, Seat, find_seat
from xferbench.control.messages import Failure
from xferbench.control.secret import find_token
from xferbench.errors import PeerLost, XferbenchError
from xferbench.ranks import messages
from xferbench.ranks.group import Group
from xferbench.ranks.hub import Hub
from xferbench.ranks.link import Link
from xferbench.ranks.options import RankOptions
from xferbench.system.address import Address


@contextlib.contextmanager
def join_ranks(
    device: str = "auto", *, collectives: str = "auto", timeout: float = 30.0, rendezvous: str | None = None
) -> Iterator[Group]:
    """Meet the other processes that torchrun, srun or mpirun started. Without a launcher the group has one rank.

    A wait for a rank that has died, or that stays away for `timeout` seconds, raises a RunError with its number.
    """
    options = RankOptions(device=device, collectives=collectives, timeout=timeout)
    seat, token = find_seat(rendezvous) or Seat(0, 1, 0, Address(LOOPBACK, 0)), find_token()
    with contextlib.ExitStack() as cleanup:
        if seat.rank == 0:
            hub = Hub(seat.listen_address, token, seat.size, options.timeout, may_idle=True)
            if hub.warning:
                warnings.warn(hub.warning, stacklevel=3)
            seat = dataclasses.replace(seat, address=seat.address._replace(port=hub.address.port))
            serving = threading.Thread(target=_serve, args=(hub,), name="hub", daemon=True)
            serving.start()
            cleanup.callback(serving.join, options.timeout)
        link = Link(seat, token, options.timeout, ["xferbench", xferbench.__version__, *options.arguments()])
        cleanup.callback(link.close)
        try:
            group = Group(link, options)
            cleanup.callback(group.close)
            with link.doing("running the program"):
                yield group
                link.gather(None, None)
        except BaseException as error:
            link.send(Failure(f"{type(error).__name__}: {error}"[:2000]))
            stop = link.await_stop()
            if type(error) is RuntimeError and not stop.error.startswith(f"rank {seat.rank} failed"):
                raise PeerLost(stop.error) from error  # gloo's complaint about a connection names no rank
            raise
        link.send(messages.Finished())
        link.await_stop()


def _serve(hub: Hub) -> None:
    try:
        while not hub.is_finished:
            hub.serve()
    except XferbenchError as error:
        hub.close(error.exit_status, str(error))
    else:
        hub.close(0)

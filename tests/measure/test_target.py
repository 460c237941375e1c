"""The target's own failures."""

import contextlib
import errno
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from xferbench.control import children
from xferbench.control.member import Member
from xferbench.errors import RunError
from xferbench.measure import messages as m
from xferbench.measure.peer import ask
from xferbench.measure.target import Target
from xferbench.sweep.options import TargetOptions
from xferbench.system.address import Address


def test_a_target_that_breaks_down_names_the_cause_and_not_an_interruption(monkeypatch):
    def fail(pid):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(children, "is_stopped", fail)
    listener = socket.create_server(("127.0.0.1", 0))
    address, target = Address(*listener.getsockname()), Target(listener, None, TargetOptions(once=True))
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(target.serve, first_within_s=30)
        with contextlib.closing(Member(address, None, 30, m.Reply)) as member, pytest.raises(RunError) as told:
            ask(member, m.Hello(30), m.Welcome)
    assert isinstance(serving.exception(), OSError)
    assert "Cannot allocate memory" in target.failure
    assert target.failure in str(told.value)

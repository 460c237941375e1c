import contextlib

from tests.fixtures.harness import wait_until
from xferbench.control.hub import Hub, Loss
from xferbench.control.member import Member
from xferbench.control.messages import Bye, Message
from xferbench.system.address import Address, listen


class Note(Message):
    text: str


def test_a_lost_member_is_reported_once_after_its_last_words_and_the_others_stay():
    heard, callers = [], {}

    def serve():
        for caller, event in hub.events():
            heard.append((caller, event))
            if isinstance(event, Note):
                callers[event.text] = caller
                assert hub.admit(caller, 60)

    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(contextlib.closing(Hub(listen(Address("127.0.0.1", 0)), None, Note | Bye)))
        members = {name: stack.enter_context(contextlib.closing(Member(hub.address, None, 60, Note))) for name in "ab"}
        for name, member in members.items():
            member.send(Note(name))
        wait_until(lambda: serve() or len(callers) == 2, "both to join")
        members["a"].close("farewell")
        wait_until(hub.call_roll, "the connection to close")
        wait_until(lambda: serve() or len(heard) >= 4, "the loss")
        assert heard[2:] == [(callers["a"], Bye("farewell")), (callers["a"], Loss("died or closed the connection"))]
        assert hub.call_roll() == []
        assert hub.send(callers["b"], Note("still here"))
        assert members["b"].receive() == Note("still here")

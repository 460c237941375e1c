"""The control path and the judge at the most ranks that a group may have. The ranks are bare connections."""

import contextlib
import threading

import pytest
import zmq

from tests.fixtures.judged import healthy_result, server
from xferbench.control import group_client as m
from xferbench.control.group_server import GroupServer
from xferbench.control.launchers import MAX_RANKS
from xferbench.control.liveness import DIED
from xferbench.control.messages import HEADER, MAX_MESSAGE_BYTES, Ping, decode, encode
from xferbench.errors import PeerLost
from xferbench.ranks import messages
from xferbench.system import descriptors
from xferbench.system.address import Address, listen
from xferbench.system.facts import GpuState

RANKS = range(MAX_RANKS)


def next_message(connection):
    while isinstance(message := decode(connection.recv_multipart()[1], m.FromServer | Ping), Ping):
        pass
    return message


@pytest.mark.system
def test_the_most_ranks_meet_and_gather_and_one_that_dies_is_named():
    descriptors.raise_limit()
    group_server = GroupServer(listen(Address("127.0.0.1", 0)), None, MAX_RANKS, 120, reports=messages.Report)
    described, errors = set(), []

    def serve():
        try:
            while True:
                group_server.serve(lambda rank, _: described.add(rank))
        except PeerLost as error:
            errors.append(str(error))
        group_server.close(1)

    (thread := threading.Thread(target=serve, daemon=True)).start()
    with contextlib.ExitStack() as cleanup:
        context = zmq.Context()
        context.max_sockets, context.rcvtimeo = 2 * MAX_RANKS, 120_000
        cleanup.callback(context.destroy, linger=0)
        connections = [context.socket(zmq.DEALER) for _ in RANKS]
        for rank, connection in enumerate(connections):
            connection.connect(f"tcp://{group_server.address}")
            connection.send_multipart([HEADER, encode(m.Join(rank, MAX_RANKS, {}))])
        assert [next_message(connection).rank for connection in connections] == [*RANKS]
        for rank, connection in enumerate(connections):
            connection.send_multipart([HEADER, encode(messages.Described(server()))])
            connection.send_multipart([HEADER, encode(m.Gather(encode(GpuState(index=rank)), MAX_RANKS))])
        expected = [encode(GpuState(index=rank)) for rank in RANKS]
        assert all(next_message(connection).bodies == expected for connection in connections)
        connections[777].close(linger=0)
        thread.join(120)
    assert (len(described), [error.split(",")[0] for error in errors]) == (MAX_RANKS, [f"rank 777 {DIED}"])


@pytest.mark.system
def test_their_point_fits_a_message_and_the_judge_names_one_gpu():
    result = healthy_result("collective")
    result.hosts, (point,) = [server(f"node{rank // 4}", f"rank {rank}") for rank in RANKS], result.points
    point.gpus = [host.gpus[rank % 4].uuid for rank, host in enumerate(result.hosts)]
    point.ranks, point.gpu_states = MAX_RANKS, [GpuState(index=rank % 4, process_ids=[1 << 20] * 8) for rank in RANKS]
    assert len(encode(point)) < MAX_MESSAGE_BYTES // 2
    for host in result.hosts[400:404]:
        for gpu in host.gpus:
            gpu.pcie_width = 8  # only the other hosts show that this is no design
    assert {part.host for part in result.verdict.parts if part.status == "fail"} == {"node100"}

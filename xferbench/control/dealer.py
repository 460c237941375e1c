"""What every client of a `Server` does with its DEALER socket."""

import sys

import zmq

from xferbench.control.secret import derive_keys
from xferbench.system.address import Address


def connect(dealer: zmq.Socket[bytes], address: Address, token: str | None) -> zmq.Socket[bytes]:
    """Set other options first. Gives a monitor that reports the handshake and the end of the connection."""
    dealer.rcvhwm = 0  # for the same reason as in Server
    dealer.ipv6 = ":" in address.host
    if token is not None:
        server, own = derive_keys(token)
        dealer.curve_serverkey, dealer.curve_publickey, dealer.curve_secretkey = server.public, *own
    monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
    dealer.connect(f"tcp://{address}")
    return monitor


def receive_event(monitor: zmq.Socket[bytes]) -> int:
    # By hand, as pyzmq's helper imports asyncio: a tenth of the start-up time.
    return int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)

"""The IP address that this side's data uses."""

import ipaddress
import socket

from xferbench.backends.contract import Setup
from xferbench.errors import RunError


def data_address(setup: Setup) -> str:
    """The one that control uses, unless the user named another."""
    if (wanted := setup.options.data_address) is None:
        return setup.local_address
    try:
        return str(socket.getaddrinfo(wanted.strip("[]"), 0, type=socket.SOCK_STREAM)[0][4][0])
    except OSError as error:
        raise RunError(f"--data-address {wanted} cannot be resolved: {error.strerror}") from None


def single_data_address(setup: Setup) -> str:
    """For libraries that tell the peer the address that they bind, so that a wildcard is of no use."""
    address = data_address(setup)
    return setup.local_address if ipaddress.ip_address(address).is_unspecified else address

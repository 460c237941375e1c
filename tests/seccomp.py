"""Denies a system call as a container's profile does. A filter binds only the thread that sets it."""

import ctypes
import errno
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

_NUMBERS = {
    "x86_64": {"vmsplice": 278, "process_vm_readv": 310, "io_uring_setup": 425},
    "aarch64": {"vmsplice": 75, "process_vm_readv": 270, "io_uring_setup": 425},
}
_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2


def without(call, work):
    """Runs `work` in a thread for which the call fails with EPERM."""
    steps = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 0, 1, _NUMBERS[platform.machine()][call]),  # skip one step unless it is this one
        (0x06, 0, 0, 0x50000 | errno.EPERM),
        (0x06, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))

    def confined():
        prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", len(steps), ctypes.addressof(code))
        assert prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program) == 0
        return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(confined).result()

"""What the kernel says about the file system under an open file."""

import ctypes
import struct

_AT_EMPTY_PATH = 0x1000
_STATX_DIOALIGN = 0x2000
_STATX_BYTES, _STATX_DIOALIGN_OFFSET = 256, 0x98
_STATFS_BYTES = 256
_IN_MEMORY = {0x01021994: "tmpfs", 0x858458F6: "ramfs"}
_SAFE_ALIGNMENT = 4096

_libc = ctypes.CDLL(None)


def memory_file_system(descriptor: int) -> str | None:
    """The file system's name, if its files are only DRAM."""
    facts = ctypes.create_string_buffer(_STATFS_BYTES)
    _libc.fstatfs(descriptor, facts)
    return _IN_MEMORY.get(struct.unpack_from("L", facts)[0])


def direct_alignments(descriptor: int) -> tuple[int, int]:
    """What O_DIRECT needs of addresses, and of offsets and lengths. Zeros mean that it would go through the cache.

    Where the kernel does not say (before Linux 6.1, and on many file systems), the answer is whole pages: a trial
    cannot find a smaller one, as some file systems buffer misaligned requests without a word.
    """
    facts = ctypes.create_string_buffer(_STATX_BYTES)
    if hasattr(_libc, "statx"):
        _libc.statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, facts)
    if not struct.unpack_from("I", facts)[0] & _STATX_DIOALIGN:
        return _SAFE_ALIGNMENT, _SAFE_ALIGNMENT
    memory, file = struct.unpack_from("II", facts, _STATX_DIOALIGN_OFFSET)
    return memory, file

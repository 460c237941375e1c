"""Parses and formats sizes. Sizes are binary (1K is 1024 bytes); rates are in GB/s of 10^9 bytes."""

import re

from xferbench.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
MAX_SIZE_BYTES = 1 << 50

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"([0-9]{0,20})(?:\.([0-9]{1,20}))?\s*(?:([KMGTP])I?)?B?", re.IGNORECASE)


def parse_size(value: str | int) -> int:
    """Returns the number of bytes in a size such as `4096`, `4K`, `4KB`, `4KiB`, `1.5 MiB` or `0x1000`."""
    text = str(value).strip()
    if re.fullmatch(r"0x[0-9a-f]{1,20}", text, re.IGNORECASE):
        size_bytes = int(text, 16)
    elif (match := _SIZE.fullmatch(text)) and (match[1] or match[2]):
        whole, decimals, prefix = match.groups("")
        unit_bytes = KIB ** (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
        size_bytes, remainder = divmod(int(whole + decimals) * unit_bytes, 10 ** len(decimals))
        if remainder or (decimals and not prefix and len(decimals) == 3):  # 4.000 may mean four thousand
            raise UsageError(f"{text!r} is not a whole number of bytes")
    else:
        raise UsageError(f"{text!r} is not a size; write it like 4096, 4K, 1.5MiB or 0x1000")
    if size_bytes > MAX_SIZE_BYTES:
        raise UsageError(f"{text!r} is over the limit of {format_size(MAX_SIZE_BYTES)}")
    return size_bytes


def format_size(size_bytes: int, *, exact: bool = True) -> str:
    """Formats a size like `4 KiB` or `1.5 MiB`. One with no exact short form stays in bytes, unless `exact` is off."""
    for power in range(len(_PREFIXES), 0, -1):
        unit_bytes = KIB**power
        if size_bytes >= unit_bytes and (not exact or size_bytes * 4 % unit_bytes == 0):
            return f"{round(size_bytes / unit_bytes, 2 if exact else 1):.15g} {_PREFIXES[power - 1]}iB"
    return f"{size_bytes} B"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def gb_per_s(size_bytes: float, seconds: float) -> float:
    return size_bytes / seconds / 1e9

"""The first thing that a target tells its worker."""

from typing import Any

from msgspec import Struct


class Briefing(Struct):
    local_address: str
    peer_address: str
    timeout_s: float
    cpus: str | None
    max_memory_bytes: int | None
    allowed_backends: tuple[str, ...]
    options: dict[str, Any]

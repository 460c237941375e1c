"""What a deployment is, and the transfer that it means for a model."""

from typing import Protocol

from msgspec import Struct


class Deployment(Struct, frozen=True, kw_only=True):
    tokens: int = 1000
    requests: int = 1
    page_size: int = 16
    tp: int = 1
    pp: int = 1
    kv_dtype: str | None = None
    access_pattern: str | None = None


class KvPlan(Struct, frozen=True, kw_only=True):
    """What --plan prints."""

    block_bytes: int
    batch: int
    total_bytes: int
    model: str
    attention: str
    layers: int
    tokens: int
    requests: int
    page_size: int
    tp: int
    pp: int
    kv_dtype: str
    access_pattern: str | None


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def attention(self) -> str: ...

    @property
    def layers(self) -> int: ...

    @property
    def defaults(self) -> Deployment: ...

    @property
    def warnings(self) -> tuple[str, ...]: ...

    def shape(self, deployment: Deployment, value_bytes: int) -> tuple[int, int]:
        """The bytes of a block, and the blocks of a transfer."""

"""Describes the memory that each thread's transfers use, compactly enough to send to the target."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from xferbench.memory.region import GUARD_BYTES
from xferbench.sweep.bounds import MAX_BATCH, MAX_CONNECTIONS, MAX_LANES
from xferbench.units import MAX_SIZE_BYTES, round_up

LINE_BYTES = 64
MAX_DESCRIPTORS = 1 << 21  # the most blocks in a pool, unless a single transfer has more
TABLE_BYTES_PER_DESCRIPTOR = 64  # memory per block for both sides' offsets and the check's sorted copies

ConnectionId = Annotated[int, Meta(ge=0, lt=MAX_CONNECTIONS)]
ChunkPages = Annotated[int, Meta(ge=0, le=MAX_BATCH)]
Bytes = Annotated[int, Meta(ge=0, le=MAX_SIZE_BYTES)]


class Cut(Struct, frozen=True, array_like=True):
    """Says where blocks lie in one side's pages: a page is split into `pieces` equal rows, each holding one block."""

    page_bytes: Annotated[int, Meta(ge=1, le=MAX_SIZE_BYTES)]
    offset: Bytes  # where the block starts within its row
    pieces: Annotated[int, Meta(ge=1, le=MAX_BATCH)]

    @property
    def row_bytes(self) -> int:
        return self.page_bytes // self.pieces


class Area(Struct, frozen=True, array_like=True):
    """A range at the same offset in both sides' regions, holding the blocks of `slots` transfers between two guards.

    `layout` says how pages are placed. A page is one block, unless `cuts` make the blocks slices of a page.
    With `layers`, the area is a serving engine's KV cache: each layer has an equal part of the pool, and a transfer's
    page table picks the same positions in all of them.
    """

    block_bytes: Annotated[int, Meta(ge=1, le=MAX_SIZE_BYTES)]
    batch: Annotated[int, Meta(ge=1, le=MAX_BATCH)]
    layout: Literal["contiguous", "strided", "scattered"]
    slots: Annotated[int, Meta(ge=1, le=MAX_DESCRIPTORS)] = 1
    offset: Bytes = 0
    seed: Annotated[int, Meta(ge=0)] = 0
    cuts: tuple[Cut, Cut] | None = None  # how pages are sliced on the initiator, and on the target
    layers: Annotated[int, Meta(ge=0, le=MAX_BATCH)] = 0
    # Where this is above 0, the initiator or the target packs that many pages of every layer into one chunk.
    chunk_pages: tuple[ChunkPages, ChunkPages] = (0, 0)

    def __post_init__(self) -> None:
        for cut in self.cuts or ():
            if cut.pieces != self.pieces or self.batch % cut.pieces or cut.offset + self.block_bytes > cut.row_bytes:
                raise ValueError("an area's blocks do not fit its pages")
        if (self.layers or any(self.chunk_pages)) and not (
            self.layers and self.layout == "scattered" and self.pages % self.layers == 0
        ):
            raise ValueError("an area's pages do not fit its layers")

    @property
    def pieces(self) -> int:
        """Returns the number of blocks in a page."""
        return self.cuts[0].pieces if self.cuts else 1

    @property
    def pages(self) -> int:
        """Returns the number of pages in a slot, which one transfer moves."""
        return self.batch // self.pieces

    @property
    def table_pages(self) -> int:
        """Returns the length of a transfer's page table, which is its number of pages in each layer."""
        return self.pages // (self.layers or 1)

    @property
    def descriptors(self) -> int:
        return self.slots * self.batch

    @property
    def step_bytes(self) -> int:
        """Returns the distance between page positions, on the side with the larger pages."""
        return self.step_of(max(cut.page_bytes for cut in self.cuts) if self.cuts else self.block_bytes)

    def step_of(self, page_bytes: int) -> int:
        """Returns the distance in bytes from one possible position of a page to the next."""
        if self.layout == "scattered":
            return round_up(page_bytes, LINE_BYTES)
        return 2 * page_bytes if self.layout == "strided" else page_bytes

    @property
    def slot_bytes(self) -> int:
        whole_chunks = round_up(self.table_pages, max(*self.chunk_pages, 1))
        return round_up(whole_chunks * (self.layers or 1) * self.step_bytes, LINE_BYTES)

    def positions(self, pages_each: int) -> int:
        """Returns the positions for scattered runs of pages. One in nine stays empty, to reveal stray writes."""
        return self.slots * -(-self.table_pages // pages_each) * 9 // 8

    @property
    def pool_bytes(self) -> int:
        if self.layout != "scattered":
            return self.slots * self.slot_bytes
        layer_pages = max(self.positions(pages or 1) * (pages or 1) for pages in self.chunk_pages)
        return (self.layers or 1) * layer_pages * self.step_bytes

    @property
    def end(self) -> int:
        return self.offset + round_up(self.pool_bytes, GUARD_BYTES) + 2 * GUARD_BYTES


class Lane(Struct, frozen=True, array_like=True):
    """Describes the transfers that one thread makes: their connection, direction and memory."""

    connection: ConnectionId
    number: Annotated[int, Meta(ge=0, lt=MAX_LANES)]  # the lane's index within its connection
    op: Literal["write", "read"]
    area: Area
    reply: Area | None = None  # in ping-pong, the area that the target's answer is written to
    rest: tuple[Area, ...] = ()  # further areas with other block sizes; each transfer moves one slot of every area

    @property
    def transfers_per_turn(self) -> int:
        """Returns the transfers in one turn of the timed loop: two for a ping-pong round trip, and otherwise one."""
        return 1 if self.reply is None else 2

    @property
    def bytes_per_turn(self) -> int:
        return sum(area.block_bytes * area.batch for area in self.areas)

    @property
    def areas(self) -> tuple[Area, ...]:
        return (self.area, *self.rest) if self.reply is None else (self.area, self.reply)


class Window(Struct, frozen=True, array_like=True):
    """A run of `count` transfers over consecutive slots, which wraps around from the last slot to the first."""

    first_slot: Annotated[int, Meta(ge=0, lt=MAX_DESCRIPTORS)]
    count: Annotated[int, Meta(ge=0, le=1 << 62)]

    def slot_ranges(self, slots: int) -> list[range]:
        """Returns the slots that the transfers use in an area of `slots` slots, as ascending ranges."""
        end = self.first_slot + self.count
        if self.count >= slots:
            return [range(slots)]
        return [range(self.first_slot, end)] if end <= slots else [range(end - slots), range(self.first_slot, slots)]

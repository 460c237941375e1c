"""Where blocks lie, and that the check sees every wrong byte."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xferbench.measure.side import Side
from xferbench.memory.dram import DramRegion
from xferbench.memory.region import GUARD_BYTES
from xferbench.results.host import describe_host
from xferbench.sweep import layout
from xferbench.sweep.area import Area, Lane, Window
from xferbench.sweep.bounds import LAYOUTS
from xferbench.sweep.options import Sweep
from xferbench.sweep.study import SweepStudy
from xferbench.system.facts import Host

areas = st.builds(
    Area, st.integers(1, 5000), st.integers(1, 9), st.sampled_from(LAYOUTS), st.integers(1, 12),
    st.sampled_from([0, 8192]), st.integers(0, 2**63 - 1),
)  # fmt: skip


@pytest.fixture(scope="module")
def regions():
    made = [DramRegion.allocate(2 << 20) for _ in range(2)]
    yield made
    for region in made:
        region.close()


@given(areas)
def test_blocks_stay_inside_the_guards_never_overlap_and_mirror_on_the_two_sides(area):
    near, far = layout.blocks_of(area, "initiator"), layout.blocks_of(area, "target")
    assert (near.local == far.remote).all()
    assert (near.remote == far.local).all()
    for offsets in (near.local, near.remote):
        ordered = np.sort(offsets.ravel()).astype(np.int64)
        assert ordered[0] >= area.offset + GUARD_BYTES
        assert ordered[-1] + area.block_bytes <= area.end - GUARD_BYTES
        assert (np.diff(ordered) >= area.block_bytes).all()


@given(areas, st.data())
def test_the_check_passes_a_right_copy_and_finds_any_one_changed_byte(regions, area, data):
    window = Window(data.draw(st.integers(0, area.slots - 1)), data.draw(st.integers(1, 2 * area.slots)))
    source, destination = (Side(role, Host(role=role, pid=0)) for role in ("initiator", "target"))
    for side, region in zip((source, destination), regions, strict=True):
        side.regions[0] = region
        side.arrange([Lane(0, 0, "write", area)])
    destination.poison([window], 0xA5)
    blocks = source.jobs(None, 1)[0][0].blocks
    for turn in range(window.count):
        slot = (window.first_slot + turn) % area.slots
        for near, far in zip(blocks.local[slot].tolist(), blocks.remote[slot].tolist(), strict=True):
            ctypes.memmove(regions[1].address + far, regions[0].address + near, area.block_bytes)
    assert destination.check([window]).mismatch is None

    start, size_bytes = data.draw(st.sampled_from(layout.extents(area, window)))
    at = start + data.draw(st.integers(0, size_bytes - 1))
    regions[1].view()[at] ^= 0x10
    mismatch = destination.check([window]).mismatch
    assert int(blocks.remote[mismatch.slot, mismatch.block]) + mismatch.offset == at
    assert mismatch.expected ^ mismatch.found == 0x10


def test_scattering_differs_between_the_sides_and_between_seeds():
    first, second = (layout.blocks_of(Area(64, 100, "scattered", seed=seed), "initiator") for seed in (1, 2))
    assert (first.local != first.remote).mean() > 0.9
    assert (first.local != second.local).mean() > 0.9


def test_offsets_past_4_gib_do_not_wrap():
    blocks = layout.blocks_of(Area(1 << 30, 3, "strided", slots=2), "initiator")
    assert blocks.local[1].tolist() == [GUARD_BYTES + (gib << 30) for gib in (6, 8, 10)]


def test_a_point_has_the_same_layout_alone_as_in_a_sweep():
    hosts = (describe_host("initiator"), describe_host("target"))
    alone, swept = (SweepStudy(Sweep(block_size=sizes, layout="scattered")) for sizes in ("36M", "4K,36M,1G"))
    assert alone.cases(hosts)[0].lanes() == swept.cases(hosts)[1].lanes()


def test_by_default_transfers_rotate_through_a_pool_that_outgrows_the_cache():
    hosts = (describe_host("initiator"), describe_host("target"))
    for host in hosts:
        host.cache_bytes = {"L3": 100 << 20}
    for case in SweepStudy(Sweep(block_size="4K,1M", target_seg_type="dram")).cases(hosts):
        (lane,) = case.lanes()
        assert lane.area.slots * lane.bytes_per_turn >= 200 << 20

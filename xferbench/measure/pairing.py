"""Both sides' regions and the links between them, for the cases that share a backend and devices."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from msgspec import structs

from xferbench.backends.contract import Backend, End, Link
from xferbench.control.messages import Message
from xferbench.errors import Unavailable
from xferbench.gpu import driver
from xferbench.measure import messages as m
from xferbench.measure.peer import Peer, R, ask, expect
from xferbench.measure.session import Surroundings
from xferbench.measure.watchdog import SLOWEST_MEMORY_BYTES_S, Watchdog
from xferbench.results.host import loaded_libraries
from xferbench.results.model import Mismatch, Placement
from xferbench.sweep.area import Window
from xferbench.sweep.case import Case, Lane

T = TypeVar("T")

_LOAD_ALLOWANCE_S = 120.0  # torch, from a cold network file system
_GPU_ALLOWANCE_S = 30.0  # making a context, compiling a kernel, building a communicator


class Pairing:
    def __init__(
        self, backend: Backend, case: Case, peer: Peer, surroundings: Surroundings, watchdog: Watchdog
    ) -> None:
        self.backend = backend
        self.peer = peer
        self.surroundings = self._given_surroundings = surroundings
        self.watchdog = watchdog
        self.side = surroundings.new_side()
        self.links: list[Link] = []
        self.libraries: list[dict[str, str]] = []  # the initiator's and the target's
        self.warnings: list[str] = []  # of the last check
        self.pool_position = 0.0  # where rotation stopped, as a fraction, so that the next point starts on cold memory
        self.gpu_allowance_s = _GPU_ALLOWANCE_S if "vram" in (case.initiator_seg, case.target_seg) else 0.0
        self._case = case
        self._memory_allowance_s = 0.0

    def open(self, region_bytes: dict[int, int]) -> None:
        """After Unavailable, `close` leaves both sides ready for another backend."""
        case, backend = self._case, self.backend
        for connection, flow in enumerate(case.flows):
            near = m.Endpoint(
                backend.name,
                case.initiator_seg,  # type: ignore[arg-type]
                flow.initiator_device,
                case.target_seg,  # type: ignore[arg-type]
                case.lanes_per_flow,
                case.traffic,  # type: ignore[arg-type]
            )
            far = structs.replace(near, seg=near.peer_seg, device=flow.target_device, peer_seg=near.seg)
            host, peer_host = self.surroundings.host, self.surroundings.peer_host
            ends = End(host, near.seg, near.device), End(peer_host or host, far.seg, far.device)
            near_gpu, far_gpu = (end.gpu.uuid if end.gpu else None for end in ends)
            self.surroundings.move_home(self.side, connection, near, far_gpu)
            self._open_connection(near, m.Allocate(connection, far, region_bytes[connection], near_gpu))

    def _open_connection(self, near: m.Endpoint, request: m.Allocate) -> None:
        connection, far, size_bytes = request.connection, request.endpoint, request.size_bytes
        backend, setup = self.backend, self.surroundings.setup(near)
        self.watchdog.enter("loading the backend", _LOAD_ALLOWANCE_S)
        versions, loaded = self._on_both_sides(lambda: backend.load(setup), m.Load(far), m.Loaded)
        self.libraries = [loaded_libraries() | versions, loaded.libraries]

        def allocate() -> None:
            self.side.regions[connection] = backend.allocate(setup, size_bytes)

        allowance_s = size_bytes / SLOWEST_MEMORY_BYTES_S + self.gpu_allowance_s
        self.watchdog.enter("allocating", allowance_s)
        self._on_both_sides(allocate, request, m.Done)
        self.watchdog.enter("connecting", allowance_s)
        self.side.watch_gpu(connection)
        exposed = ask(self.peer, m.Expose(connection), m.Exposed)
        keyed_setup = self.surroundings.setup(near, exposed.key)
        self.links.append(backend.connect(self.side.regions[connection], exposed.offer, keyed_setup))

    def _on_both_sides(self, work: Callable[[], T], request: Message, kind: type[R]) -> tuple[T, R]:
        """The two sides work at the same time."""
        self.peer.send(request)
        try:
            outcome = work()
        except Unavailable:
            with contextlib.suppress(Unavailable):
                expect(self.peer, kind)
            raise
        return outcome, expect(self.peer, kind)

    def arrange(self, lanes: list[Lane]) -> None:
        self._memory_allowance_s = (
            sum(area.pool_bytes for lane in lanes for area in lane.areas) / SLOWEST_MEMORY_BYTES_S
        )
        self.watchdog.enter("filling the source", self._memory_allowance_s)
        self._on_both_sides(lambda: self.side.arrange(lanes), m.Arrange(lanes), m.Done)
        self.surroundings = self._given_surroundings.for_lanes(self.side)

    def poison(self, windows: list[Window], byte: int) -> None:
        # One after the other, as each side starts counting its CPU time when it is done.
        self.watchdog.enter("poisoning the destination", self._memory_allowance_s)
        target_is_slower = self._case.traffic == "stream" and self.side.lanes[0].op == "write"
        if not target_is_slower:
            self.side.poison(windows, byte)
        ask(self.peer, m.Poison(windows, byte), m.Done)
        if target_is_slower:
            self.side.poison(windows, byte)
        if self._case.target_seg == "vram":  # the target has just used what may be our GPU too
            driver.wake_used_devices()

    def check(self, written: list[Window]) -> tuple[Mismatch | None, dict[str, Placement]]:
        self.watchdog.enter("verifying", self._memory_allowance_s)
        near, far = self._on_both_sides(lambda: self.side.check(written), m.Check(written), m.Checked)
        placement, self.warnings = {"initiator": near.placement}, near.warnings
        if not self.backend.own_target_seg:
            placement["target"] = far.placement
            self.warnings = near.warnings + far.warnings
        return near.mismatch or far.mismatch, placement

    def close(self, tell_target: bool = True) -> None:
        """Importers let go of memory before its owner frees it."""
        while self.links:
            self.links.pop().close()
        try:
            if tell_target:
                self.watchdog.enter("closing", self._memory_allowance_s + self.gpu_allowance_s)
                ask(self.peer, m.Close(), m.Done)
        finally:
            self.side.close()

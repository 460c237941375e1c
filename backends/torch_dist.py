"""The torch backend: send and recv of torch.distributed, through gloo for DRAM and NCCL for VRAM.

A returned send says nothing of delivery, so every transfer is a request and a response. A write sends the blocks and
gets one byte back, a read sends one byte and gets the blocks, and ping-pong sends blocks both ways.
"""

import contextlib
import functools
import socket
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from xferbench.backends.contract import Backend, Exposure, Job, Link, Offer, Route, Setup
from xferbench.backends.support import keyed, tensors
from xferbench.backends.support.data_address import named_address, require_route, single_data_address
from xferbench.core.transfer import Blocks, Transfer
from xferbench.errors import RunError, Unavailable
from xferbench.gpu import driver
from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.memory.region import Region
from xferbench.memory.vram import VramRegion
from xferbench.system.address import Address, listen
from xferbench.threads import in_background
from xferbench.traits import Traits

if TYPE_CHECKING:
    from torch import Tensor

    from xferbench.backends.support.torch_exchange import Exchanger, Finish


class _TorchTransfer(Transfer):
    """One side's half of a request and its response. Both sides use this class, each on its own memory."""

    def __init__(self, group: "Exchanger", tensor: "Tensor", job: Job, is_initiator: bool) -> None:
        ending = "answered" if job.reply else "acknowledged" if job.op == "write" else "read emulated by a request"
        super().__init__(f"{group.name} send/recv, {ending}")
        self._doing = f"a {group.name} transfer"
        self._start = group.ask if is_initiator else group.answer
        self._token = group.token
        self._in_flight: deque[Finish] = deque()
        self.cleanup.callback(self._in_flight.clear)
        blocks = self._views(tensor, job.blocks)
        self.path += blocks.note
        reply = self._views(tensor, job.reply) if job.reply else None
        self._request = blocks if job.op == "write" else None
        self._response = reply if job.op == "write" else blocks

    def _views(self, tensor: "Tensor", blocks: Blocks) -> tensors.BlockViews:
        return self.owning(tensors.BlockViews(tensor, blocks.local, blocks.block_bytes))

    def post(self, slot: int) -> bool:
        request = self._token if self._request is None else self._request[slot]
        response = self._token if self._response is None else self._response[slot]
        try:
            self._in_flight.append(self._start(request, response))
        except RuntimeError as error:
            raise tensors.failure(self._doing, error) from None
        return False

    def poll(self) -> bool:
        try:
            if not self._in_flight[0]():
                return False
        except RuntimeError as error:
            raise tensors.failure(self._doing, error) from None
        self._in_flight.popleft()
        return True


def _open_exchangers(setup: Setup, connection_of: Callable[[int], socket.socket]) -> list["Exchanger"]:
    """Opens a process group for each lane, since NCCL's are not thread-safe and gloo's would share a socket.

    It blocks until the peer has done the same.
    """
    from xferbench.backends.support.torch_exchange import Gloo, Nccl

    groups: list[Exchanger] = []
    with contextlib.ExitStack() as undo, tensors.failing_as("connecting through torch.distributed"):
        for lane in range(setup.lanes):
            groups.append((Nccl if setup.seg == "vram" else Gloo)(connection_of(lane), setup))
            undo.callback(groups[-1].close)
            groups[-1].warm_up()
        undo.pop_all()
    return groups


def _close_groups(groups: list["Exchanger"]) -> None:
    for group in groups:
        with contextlib.suppress(RuntimeError):  # raised if the peer has died
            group.close()


class _TorchExposure(Exposure):
    def __init__(self, region: Region, setup: Setup) -> None:
        listener = listen(Address(setup.local_address, 0))
        gpu = region.gpu.uuid if isinstance(region, VramRegion) else None
        super().__init__({"address": setup.local_address, "port": listener.getsockname()[1], "gpu": gpu})
        self._tensor, self._setup = tensors.tensor_of(region), setup
        admitted = self.owning(keyed.KeyedListener(listener, setup.key, setup.lanes))
        connection_of = functools.partial(admitted.connection, timeout_s=setup.timeout_s)
        self._groups = in_background(lambda: _open_exchangers(setup, connection_of))
        self.cleanup.callback(self._groups.add_done_callback, self._close_if_opened)

    def _close_if_opened(self, groups: Future[list["Exchanger"]]) -> None:
        if groups.exception() is None:
            _close_groups(groups.result())

    def answer(self, job: Job) -> Transfer:
        try:
            groups = self._groups.result(self._setup.timeout_s)
        except TimeoutError:
            raise RunError(f"the initiator did not join the process group within {self._setup.timeout_s:g} s") from None
        return _TorchTransfer(groups[job.lane], self._tensor, job, is_initiator=False)


class _TorchLink(Link):
    def __init__(self, region: Region, offer: Offer, setup: Setup) -> None:
        super().__init__()
        self._tensor = tensors.tensor_of(region)
        self._shared_gpu = isinstance(region, VramRegion) and region.gpu.uuid == offer["gpu"]
        with self.closing_on_error():
            self._groups = _open_exchangers(setup, lambda lane: self._connect(offer, setup, lane))
        self.cleanup.callback(_close_groups, self._groups)

    def _connect(self, offer: Offer, setup: Setup, lane: int) -> socket.socket:
        place = (offer["address"], offer["port"])
        try:
            connection = socket.create_connection(place, setup.timeout_s, (setup.local_address, 0))
        except OSError as error:
            raise RunError(f"cannot reach the target's data port {place[1]} at {place[0]}: {error}") from None
        self.cleanup.enter_context(connection)
        keyed.introduce(connection, setup.key, lane)
        return connection

    def prepare(self, job: Job) -> Transfer:
        transfer = _TorchTransfer(self._groups[job.lane], self._tensor, job, is_initiator=True)
        # gloo always takes sockets. NCCL joins two ranks of one GPU through the host.
        transfer.traits = Traits(waits="asleep", over_sockets=not self._tensor.is_cuda, staged=self._shared_gpu)
        if self._shared_gpu:
            library = driver.vendor_info().collectives
            transfer.warnings.append(f"two {library} ranks share one GPU: this proves function, not speed")
        return transfer


def _may_share_gpu(route: Route) -> bool:
    near, far = route.initiator.host.environment, route.target.host.environment
    allowed = all(side.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") not in ("", "0") for side in (near, far))
    return allowed or near.get("NCCL_HOSTID") != far.get("NCCL_HOSTID")


def _on_data_address(setup: Setup) -> Setup:
    return replace(setup, local_address=single_data_address(setup, named_address(setup)))


class TorchDist(Backend):
    ping_pong = True
    follows_ip_route = True

    def probe(self, route: Route) -> None:
        vendor = vendor_info_of(route.initiator.host)
        if route.initiator.seg != route.target.seg:
            raise Unavailable(
                "torch.distributed cannot send between DRAM and VRAM",
                f"use torch-copy, {vendor.ipc_backend}, nixl or tcp",
            )
        if route.shared_gpu and not _may_share_gpu(route):
            raise Unavailable(
                f"{vendor.collectives} refuses two ranks on one GPU",
                f"name two GPUs with --initiator-device and --target-device, or use torch-copy or {vendor.ipc_backend}",
            )

    def load(self, setup: Setup) -> dict[str, str]:
        versions = tensors.load_torch(needs_gpu=setup.seg == "vram")
        import torch.distributed

        library = "nccl" if setup.seg == "vram" else "gloo"
        if not (torch.distributed.is_available() and torch.distributed.is_backend_available(library)):
            raise Unavailable(f"torch {versions['torch']} was built without {library}", "install a build that has it")
        if library == "nccl":
            from xferbench.backends.support.torch_group import nccl_socket_variables

            # A refusal has to come now, while neither side waits for the other.
            address = _on_data_address(setup).local_address
            nccl_socket_variables(address, is_ip_chosen=named_address(setup) == address)
            versions[driver.vendor_info().collectives.lower()] = ".".join(map(str, torch.cuda.nccl.version()))
        return versions

    def expose(self, region: Region, setup: Setup) -> Exposure:
        return _TorchExposure(region, _on_data_address(setup))

    def connect(self, region: Region, offer: Offer, setup: Setup) -> Link:
        setup = _on_data_address(setup)
        require_route(setup, setup.local_address, offer["address"])
        return _TorchLink(region, offer, setup)

"""The GPU that holds the peer's memory, as this process knows it."""

from xferbench.backends.support.handoff import Handle
from xferbench.errors import Unavailable
from xferbench.gpu import driver

CONTAINER_REMEDY = "containers need the same --gpus, --ipc host and --pid host (or --pid container:TARGET)"


def find_peer_gpu(peer: Handle) -> driver.Device:
    uuid = str(peer.fields.get("gpu"))
    if (gpu := driver.device_with_uuid(uuid)) is None:
        raise Unavailable(
            f"this process cannot see the peer's GPU {uuid}", f"check CUDA_VISIBLE_DEVICES; {CONTAINER_REMEDY}"
        )
    return gpu

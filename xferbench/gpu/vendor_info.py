"""Holds each GPU vendor's product names and diagnostic commands, for use in messages and remedies."""

from dataclasses import dataclass

from xferbench.system.facts import Host


@dataclass(frozen=True)
class VendorInfo:
    vendor: str  # "nvidia" or "amd", the same values as in `Gpu.vendor`
    runtime: str
    ipc_backend: str
    collectives: str
    fabric: str  # the name of a direct link between two GPUs, such as "NVLink"
    visible_devices: str
    container_gpus: str
    compiler: str
    get_compiler: str
    show_processes: str
    show_pcie_traffic: str
    show_peers: str
    show_topology: str
    show_fabric: str
    show_fabric_errors: str
    show_memory_clock: str
    show_throttling: str
    fabric_suspects: str
    dma_buf_call: str  # the driver function that exports VRAM as a dma-buf
    get_gpudirect: str
    caveat: str | None = None


NVIDIA = VendorInfo(
    vendor="nvidia",
    runtime="CUDA",
    ipc_backend="cuda-ipc",
    collectives="NCCL",
    fabric="NVLink",
    visible_devices="CUDA_VISIBLE_DEVICES",
    container_gpus="--gpus",
    compiler="NVRTC",
    get_compiler="pip install nvidia-cuda-nvrtc, or torch's CUDA build",
    show_processes="`nvidia-smi`",
    show_pcie_traffic="`nvidia-smi dmon -s t`",
    show_peers="`nvidia-smi topo -p2p r`",
    show_topology="`nvidia-smi topo -m`",
    show_fabric="`nvidia-smi nvlink -s`",
    show_fabric_errors="`nvidia-smi nvlink -e`",
    show_memory_clock="`nvidia-smi -q -d CLOCK,PERFORMANCE`",
    show_throttling="`nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE`",
    fabric_suspects="the Xid lines of `dmesg`; check nvidia-fabricmanager or the bridges",
    dma_buf_call="cuMemGetHandleForAddressRange",
    get_gpudirect="load nvidia-peermem, or use NVIDIA's open kernel modules with Linux 5.12 or later for dma-buf",
)
AMD = VendorInfo(
    vendor="amd",
    runtime="HIP",
    ipc_backend="hip-ipc",
    collectives="RCCL",
    fabric="xGMI link",
    visible_devices="HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES",
    container_gpus="--device /dev/kfd --device /dev/dri",
    compiler="hiprtc",
    get_compiler="install ROCm's HIP runtime, or torch's ROCm build",
    show_processes="`amd-smi process`",
    show_pcie_traffic="`amd-smi monitor --pcie`",
    show_peers="`amd-smi topology --access`",
    show_topology="`amd-smi topology`",
    show_fabric="`amd-smi xgmi`",
    show_fabric_errors="`amd-smi metric --xgmi-err`",
    show_memory_clock="`amd-smi metric --clock`",
    show_throttling="`amd-smi metric --power --temperature`",
    fabric_suspects="the amdgpu lines of `dmesg`",
    dma_buf_call="hipMemGetHandleForAddressRange",
    get_gpudirect="use ROCm 7 with Linux 5.12 or later for dma-buf, or an RDMA driver that supports peer memory",
    caveat="xferbench's path for AMD GPUs has not run on real hardware; "
    "please run `xferbench doctor --gpu-checks gpu-checks.json` and send us that file",
)


def vendor_info_of(*hosts: Host) -> VendorInfo:
    """Returns AMD's info if any of the described hosts has an AMD GPU, and NVIDIA's otherwise."""
    return AMD if any(gpu.vendor == AMD.vendor for host in hosts for gpu in host.gpus) else NVIDIA


def other_backends(own: VendorInfo) -> set[str]:
    """Returns the names of the IPC backends that belong to vendors other than `own`."""
    return {info.ipc_backend for info in (NVIDIA, AMD) if info is not own}

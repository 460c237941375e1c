"""Which flags can be honoured. The rest is refused by name, never replaced."""

import contextlib
from collections.abc import Iterator

from xferbench import backends
from xferbench.errors import Unavailable, UsageError
from xferbench.nixlbench.flags import (
    NIXL_PLUGINS,
    UNSUPPORTED_BACKENDS,
    Flags,
    PosixFlags,
    StorageFlags,
    UnsupportedBackendFlags,
)

STORAGE_BACKEND = "file"


def backend_of(flags: Flags) -> str:
    """The xferbench backend that runs the flags."""
    return (
        "nixl"
        if flags.backend in NIXL_PLUGINS
        else STORAGE_BACKEND
        if flags.backend == "POSIX"
        else flags.backend.lower()
    )


def refuse_unsupported(flags: Flags) -> None:
    for feature, remedy in _unsupported(flags):
        raise UsageError(f"{feature} is not supported; {remedy}")


def _unsupported(flags: Flags) -> Iterator[tuple[str, str]]:
    if flags.worker_type == "nvshmem":
        yield "--worker_type nvshmem (NVSHMEM)", "between the GPUs of one host, use --backend cuda-ipc"
    if flags.backend in UNSUPPORTED_BACKENDS:
        usable = ", ".join([*NIXL_PLUGINS, "POSIX", *backends.BUILT_IN])
        yield f"--backend {flags.backend} ({UNSUPPORTED_BACKENDS[flags.backend]})", f"choose from {usable}"
    if flags.use_device_api:
        yield "--use_device_api (the NIXL device API)", "drop it to post transfers from the CPU"
    if flags.enable_vmm:
        yield "--enable_vmm (CUDA VMM memory)", "drop it to use ordinary VRAM"
    if flags.prepared_xfer and (flags.recreate_xfer or flags.reregister_mem):
        yield "--prepared_xfer with --recreate_xfer or --reregister_mem", "those prepare the lists anew too"
    if flags.reregister_mem and (flags.num_threads, flags.pipeline_depth) != (1, 1):
        yield "--reregister_mem with --num_threads or --pipeline_depth above 1", "transfers would lose their memory"
    if backend_of(flags) == STORAGE_BACKEND:
        yield from _unsupported_storage(flags)


def _unsupported_storage(flags: Flags) -> Iterator[tuple[str, str]]:
    if flags.posix_api_type == "POSIXAIO":
        yield "--posix_api_type POSIXAIO (glibc's POSIX AIO)", "use AIO or URING"
    for name in ("posix_ios_pool_size", "posix_kernel_queue_size"):
        if name in flags.changed():
            yield f"--{name}", "the queue is sized from the batch size and --pipeline_depth"
    if flags.randomize_location_mode == "bytealigned":
        yield "--randomize_location_mode bytealigned", "overlapping blocks cannot be verified; use blockaligned"
    if flags.scheme != "pairwise":
        yield f"--scheme {flags.scheme} with storage", "use --num_initiator_dev and --num_files"
    if flags.initiator_seg_type == "VRAM" and flags.num_initiator_dev > 1:
        yield "--num_initiator_dev above 1 between VRAM and storage", "use one GPU and --num_threads"


def idle_flags(flags: Flags) -> list[str]:
    """Flags that were set but belong to another backend. They have no effect in nixlbench either."""
    backend = backend_of(flags)
    idle = [*flags.part(UnsupportedBackendFlags).changed()]
    if backend == STORAGE_BACKEND:
        idle += ["target_seg_type", "num_target_dev"]
    else:
        idle += flags.part(StorageFlags).changed()
    idle += ["engine"] if flags.backend == "POSIX" else flags.part(PosixFlags).changed()
    if backend != "nixl":
        idle += ["enable_pt", "progress_threads"] + ["device_list"] * (backend != "mooncake")
    return [name for name in idle if name in flags.changed()]


def require_installed(flags: Flags) -> None:
    """What every process needs, whatever its role turns out to be. Nobody should wait for a peer to learn this."""
    from xferbench.backends.support import nixl_library
    from xferbench.gpu import driver

    if backend_of(flags) == "nixl":
        try:
            nixl_library.find_library()
        except Unavailable as obstacle:
            built_in = ", ".join(name for name in backends.BUILT_IN if name != "nixl")
            raise Unavailable(
                f"--backend {flags.backend}: {obstacle}", f"or give --backend a built-in one: {built_in}"
            ) from None
    if flags.initiator_seg_type == flags.target_seg_type == "VRAM" and (absence := driver.absence()):
        raise Unavailable(f"VRAM needs a GPU, and there is none here ({absence})", "use DRAM, or --gpus all in Docker")


def require_huge_pages(size_bytes: int) -> None:
    """DRAM takes huge pages wherever it can, so asking for them only makes their absence an error."""
    from xferbench.memory.dram import DramRegion

    with contextlib.closing(DramRegion.allocate(size_bytes)) as trial:
        if not trial.huge_pages:
            raise Unavailable("--use_hugepages: too few 2 MiB pages are free", "raise vm.nr_hugepages")

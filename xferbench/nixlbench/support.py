"""Decides which flags can be honoured. Any other is refused by name, never silently replaced."""

import contextlib
from collections.abc import Iterator

from xferbench import backends
from xferbench.backends.support import nixl_library
from xferbench.errors import Unavailable, UsageError
from xferbench.gpu import driver
from xferbench.nixlbench.flags import (
    NIXL_PLUGINS,
    PLUGIN_FLAGS,
    UNSUPPORTED_BACKENDS,
    Flags,
    StorageFlags,
    UnsupportedBackendFlags,
)

STORAGE_BACKENDS = ("nixl-storage", "file")
_FILE_FLAGS = ("filepath", "filenames", "num_files", "storage_enable_direct")


def backend_of(flags: Flags) -> str:
    """Returns the name of the xferbench backend that stands for nixlbench's --backend."""
    if flags.worker_type == "nvshmem":
        return "nvshmem"
    if flags.backend in PLUGIN_FLAGS:
        return "file" if posix_unavailable_reason(flags) else "nixl-storage"
    return "nixl" if flags.backend in NIXL_PLUGINS else flags.backend.lower()


def posix_unavailable_reason(flags: Flags) -> str | None:
    """Returns why --backend POSIX cannot use NIXL's plugin, or None if it can or the backend is another."""
    if flags.backend != "POSIX":
        return None
    try:
        nixl_library.find_library()
    except Unavailable:
        return "NIXL is not installed"
    return "NIXL's POSIX plugin does not move VRAM" if flags.initiator_seg_type == "VRAM" else None


def refuse_unsupported(flags: Flags) -> None:
    for feature, remedy in _unsupported(flags):
        raise UsageError(f"{feature} is not supported; {remedy}")


def _unsupported(flags: Flags) -> Iterator[tuple[str, str]]:
    if flags.worker_type == "nvshmem":
        if not flags.initiator_seg_type == flags.target_seg_type == "VRAM":
            yield "--worker_type nvshmem with DRAM", "give --initiator_seg_type VRAM --target_seg_type VRAM"
        if flags.num_initiator_dev > 1 or flags.num_target_dev > 1:
            yield "--worker_type nvshmem with several devices", "nixlbench refuses that too"
        if "backend" in flags.changed() and flags.backend != "nvshmem":
            yield f"--worker_type nvshmem with --backend {flags.backend}", "drop --backend"
    if flags.backend in UNSUPPORTED_BACKENDS:
        usable = ", ".join([*NIXL_PLUGINS, *PLUGIN_FLAGS, *backends.BUILT_IN])
        yield f"--backend {flags.backend} ({UNSUPPORTED_BACKENDS[flags.backend]})", f"choose from {usable}"
    if flags.use_device_api:
        yield "--use_device_api (the NIXL device API)", "drop it to post transfers from the CPU"
    if flags.prepared_xfer and flags.reregister_mem:
        yield "--prepared_xfer with --reregister_mem", "nixlbench refuses that too"
    if flags.reregister_mem and flags.pipeline_depth > 1:
        yield "--reregister_mem with --pipeline_depth above 1", "transfers would lose their memory"
    if backend_of(flags) in STORAGE_BACKENDS:
        yield from _unsupported_storage(flags)


def _unsupported_storage(flags: Flags) -> Iterator[tuple[str, str]]:
    if reason := posix_unavailable_reason(flags):
        for name, value in flags.part(PLUGIN_FLAGS["POSIX"]).changed().items():
            if value != "URING":
                yield f"--{name} {value} without NIXL's POSIX plugin", reason
    if flags.randomize_location_mode == "bytealigned":
        yield "--randomize_location_mode bytealigned", "overlapping blocks cannot be verified; use blockaligned"
    if flags.scheme != "pairwise":
        yield f"--scheme {flags.scheme} with storage", "use --num_initiator_dev and --num_files"
    if flags.initiator_seg_type == "VRAM" and flags.num_initiator_dev > 1:
        yield "--num_initiator_dev above 1 between VRAM and storage", "use one GPU and --num_threads"


def unused_flags(flags: Flags) -> list[str]:
    """Returns the flags that were set but belong to another backend. They have no effect in nixlbench either."""
    backend = backend_of(flags)
    unused = [*flags.part(UnsupportedBackendFlags).changed()]
    if backend in STORAGE_BACKENDS:
        unused += ["target_seg_type", "num_target_dev"]
        if flags.backend in ("OBJ", "AZURE_BLOB"):
            unused += _FILE_FLAGS
    else:
        unused += flags.part(StorageFlags).changed()
    for plugin, kind in PLUGIN_FLAGS.items():
        unused += ["engine"] if flags.backend == plugin else flags.part(kind).changed()
    if not backend.startswith("nixl"):
        unused.append("prepared_xfer")
    if backend != "nixl":
        unused += ["enable_pt", "progress_threads"]
    if backend not in ("nixl", "mooncake"):
        unused.append("device_list")
    return [name for name in unused if name in flags.changed()]


def require_installed(flags: Flags) -> None:
    """Raises Unavailable if NIXL or a GPU is needed and missing, so that no process waits for a peer in vain."""
    if backend_of(flags).startswith("nixl"):
        try:
            nixl_library.find_library()
        except Unavailable as reason:
            built_in = ", ".join(name for name in backends.BUILT_IN if not name.startswith("nixl"))
            raise Unavailable(
                f"--backend {flags.backend}: {reason}", f"or give --backend a built-in one: {built_in}"
            ) from None
    if flags.initiator_seg_type == flags.target_seg_type == "VRAM" and (no_gpu := driver.unavailable_reason()):
        raise Unavailable(f"VRAM needs a GPU, and there is none here ({no_gpu})", "use DRAM, or --gpus all in Docker")


def require_huge_pages(size_bytes: int) -> None:
    """Raises Unavailable if too few huge pages are free. DRAM uses them where it can, even without the flag."""
    from xferbench.memory.dram import DramRegion

    with contextlib.closing(DramRegion.allocate(size_bytes)) as trial:
        if not trial.huge_pages:
            raise Unavailable("--use_hugepages: too few 2 MiB pages are free", "raise vm.nr_hugepages")

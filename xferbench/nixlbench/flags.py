"""nixlbench's flags, with its defaults, in the order of its banner. A field's help is its label there."""

from dataclasses import dataclass
from typing import Any, TypeVar

from xferbench import backends, settings
from xferbench.backends.options import NIXL_STORAGE_PLUGINS
from xferbench.errors import UsageError
from xferbench.settings import Parser, Settings, setting
from xferbench.sweep.bounds import MAX_BATCH, MAX_DEPTH, MAX_LANES, MAX_TIMEOUT_S, MIN_TIMEOUT_S
from xferbench.units import GIB, KIB, MIB

T = TypeVar("T")

NIXL_PLUGINS = ("UCX", "LIBFABRIC", "UCCL")
UNSUPPORTED_BACKENDS = {
    "GPUNETIO": "DOCA GPUNetIO",
    "HF3FS": "the 3FS client",
    "GUSLI": "GUSLI block devices",
    "INFINIA": "DDN Infinia",
}
_MAX_INT32 = (1 << 31) - 1


def _backend(value: Any) -> str:
    nixlbench_names = (*NIXL_PLUGINS, *NIXL_STORAGE_PLUGINS, *UNSUPPORTED_BACKENDS)
    return settings.choice("backend", *nixlbench_names, backends.AUTO, *backends.names(), "Mooncake")(value)


def boolean(value: Any) -> bool:
    return settings.flag({"t": True, "y": True, "f": False, "n": False}.get(settings.word(value), value))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError("expected text in quotes")  # the message omits the value, which may be a secret
    return value


def _switch(label: str) -> bool:
    return setting(False, boolean, "[0,1]", label)


def _count(default: int, label: str, lowest: int = 1, highest: int = _MAX_INT32) -> int:
    return setting(default, settings.integer(lowest, highest), "N", label)


def _size(default_bytes: int, label: str) -> int:
    return setting(default_bytes, settings.size, "N", label)


def _one_of(default: str, label: str, *choices: str, separator: str = ",") -> str:
    return setting(default, settings.choice(label.lower(), *choices), f"[{separator.join(choices)}]", label)


def _secret(label: str, hint: str) -> str:
    return setting("", _text, hint, label, secret=True)


def _unused(default: T) -> T:
    """Declares a flag of an unsupported backend, which is parsed and then ignored."""
    parsers: dict[type, Parser[Any]] = {bool: boolean, int: settings.integer(0, 1 << 64), str: _text}
    return setting(default, parsers[type(default)], "", "")


@dataclass(frozen=True, kw_only=True)
class RuntimeFlags(Settings):
    runtime_type: str = _one_of("ETCD", "Runtime", "ETCD", "ASIO")
    etcd_endpoints: str = setting("", _text, "url1,url2,...", "ETCD Endpoint")
    benchmark_group: str = setting("default", _text, "name", "Keeps runs that share an etcd apart")
    asio_address: str = setting("127.0.0.1", settings.text, "address", "ASIO Address")
    asio_port: int = _count(12345, "ASIO Port", highest=65535)


@dataclass(frozen=True, kw_only=True)
class WorkerFlags(Settings):
    worker_type: str = _one_of("nixl", "Worker type", "nixl", "nvshmem")
    backend: str = setting("UCX", _backend, "[UCX,GDS,GDS_MT,POSIX,Mooncake,HF3FS,OBJ,AZURE_BLOB]", "Backend")
    enable_pt: bool = _switch("Enable pt")
    progress_threads: int = _count(0, "Progress threads", 0, MAX_LANES)
    device_list: str = setting("all", _text, "dev1,dev2,...", "Device list")
    enable_vmm: bool = _switch("Enable VMM")
    recreate_xfer: bool = _switch("Recreate xfer each iteration")
    reregister_mem: bool = _switch("Re-register memory each iteration")
    prepared_xfer: bool = _switch("Prepared xfer (prep+make)")
    pipeline_depth: int = _count(1, "Pipeline depth", highest=MAX_DEPTH)
    use_hugepages: bool = _switch("Use hugepages")


@dataclass(frozen=True, kw_only=True)
class PosixFlags(Settings):
    posix_api_type: str = _one_of("AIO", "POSIX API type", "AIO", "URING", "POSIXAIO")
    posix_ios_pool_size: int = _count(65536, "POSIX IO pool size")
    posix_kernel_queue_size: int = _count(256, "POSIX kernel queue size")


@dataclass(frozen=True, kw_only=True)
class GdsFlags(Settings):
    gds_batch_pool_size: int = _count(32, "GDS batch pool size")
    gds_batch_limit: int = _count(128, "GDS batch limit")


@dataclass(frozen=True, kw_only=True)
class GdsMtFlags(Settings):
    gds_mt_num_threads: int = _count(1, "GDS MT Number of threads")


@dataclass(frozen=True, kw_only=True)
class ObjFlags(Settings):
    obj_access_key: str = _secret("OBJ S3 access key", "key")
    obj_secret_key: str = _secret("OBJ S3 secret key", "key")
    obj_session_token: str = _secret("OBJ S3 session token", "token")
    obj_bucket_name: str = setting("", _text, "nixlbench-bucket", "OBJ S3 bucket name")
    obj_scheme: str = _one_of("http", "OBJ S3 scheme", "http", "https", separator=", ")
    obj_region: str = setting("eu-central-1", _text, "region", "OBJ S3 region")
    obj_use_virtual_addressing: bool = _switch("OBJ S3 use virtual addressing")
    obj_endpoint_override: str = _secret("OBJ S3 endpoint override", "endpoint")
    obj_req_checksum: str = _one_of("supported", "OBJ S3 required checksum", "supported", "required", separator=", ")
    obj_ca_bundle: str = setting("", _text, "cert-path", "OBJ S3 CA bundle")
    obj_crt_min_limit: int = setting(0, settings.integer(0, 1 << 63), "N bytes", "OBJ S3 CRT min limit")
    obj_accelerated_enable: bool = setting(False, boolean, "[true|false]", "OBJ S3 Accelerated enable")
    obj_accelerated_type: str = setting("", _text, "type", "OBJ S3 Accelerated type")


@dataclass(frozen=True, kw_only=True)
class AzureBlobFlags(Settings):
    azure_blob_account_url: str = _secret("Azure Blob Storage account URL", "url")
    azure_blob_container_name: str = setting("", _text, "name", "Azure Blob Storage container name")
    azure_blob_connection_string: str = _secret("Azure Blob Storage connection string", "connection-string")


PLUGIN_FLAGS: dict[str, type[Settings]] = {
    "POSIX": PosixFlags,
    "GDS": GdsFlags,
    "GDS_MT": GdsMtFlags,
    "OBJ": ObjFlags,
    "AZURE_BLOB": AzureBlobFlags,
}


@dataclass(frozen=True, kw_only=True)
class StorageFlags(Settings):
    filepath: str = setting("", _text, "path", "filepath")
    filenames: str = setting("", _text, "filename1,filename2,...", "filenames")
    num_files: int = _count(1, "Number of files")
    storage_enable_direct: bool = _switch("Storage enable direct")
    randomize_location_mode: str = _one_of(
        "none", "Randomize location mode", "none", "blockaligned", "bytealigned", separator=", "
    )
    randomize_location_mode_seed: int = _count(0, "Randomize location mode seed", 0, (1 << 64) - 1)


@dataclass(frozen=True, kw_only=True)
class TrafficFlags(Settings):
    initiator_seg_type: str = _one_of("DRAM", "Initiator seg type", "DRAM", "VRAM")
    target_seg_type: str = _one_of("DRAM", "Target seg type", "DRAM", "VRAM")
    scheme: str = _one_of("pairwise", "Scheme", "pairwise", "manytoone", "onetomany", "tp")
    mode: str = _one_of("SG", "Mode", "SG", "MG")
    op_type: str = _one_of("WRITE", "Op type", "READ", "WRITE")
    check_consistency: bool = _switch("Check consistency")
    total_buffer_size: int = _size(8 * GIB, "Total buffer size")
    num_initiator_dev: int = _count(1, "Num initiator dev", highest=64)
    num_target_dev: int = _count(1, "Num target dev", highest=64)
    start_block_size: int = _size(4 * KIB, "Start block size")
    max_block_size: int = _size(64 * MIB, "Max block size")
    start_batch_size: int = _count(1, "Start batch size", highest=MAX_BATCH)
    max_batch_size: int = _count(1, "Max batch size", highest=MAX_BATCH)
    num_iter: int = _count(1000, "Num iter")
    warmup_iter: int = _count(100, "Warmup iter", lowest=0)
    large_blk_iter_ftr: int = _count(16, "Large block iter factor")
    num_threads: int = _count(1, "Num threads")
    use_device_api: bool = _switch("Use Device API")


@dataclass(frozen=True, kw_only=True)
class UnsupportedBackendFlags(Settings):
    """The flags of backends that xferbench does not support. They are accepted and ignored."""

    hf3fs_iopool_size: int = _unused(64)
    infinia_config_file: str = _unused("")
    gpunetio_device_list: str = _unused("0")
    gpunetio_oob_list: str = _unused("")
    gusli_client_name: str = _unused("NIXLBench")
    gusli_max_simultaneous_requests: int = _unused(32)
    gusli_config_file: str = _unused("")
    gusli_device_byte_offsets: str = _unused("")
    gusli_device_security: str = _unused("")
    gusli_try_use_uring: bool = _unused(False)


@dataclass(frozen=True, kw_only=True)
class OwnFlags(Settings):
    """The flags that xferbench adds to nixlbench's."""

    version: bool = _switch("Print the version, and run nothing")
    dry_run: bool = _switch("Print the sweep that the flags mean, and run nothing")
    verbose: bool = _switch("Show the traceback of an error, such as a plug-in's")
    output: str = setting("", _text, "FILE", "Rank 0 also saves an xferbench result file (-o)")
    timeout: float | None = setting(
        None, settings.seconds(MIN_TIMEOUT_S, MAX_TIMEOUT_S), "SECONDS", "Longest wait for a process or a transfer"
    )
    token_file: str = setting("", _text, "FILE", "The shared secret, if not in $XFERBENCH_TOKEN")
    no_auth: bool = _switch("With ASIO and without a secret, let anyone join")
    engine: str = setting("auto", settings.word, "NAME", "A built-in backend's copy engine")
    data_address: str = setting("", _text, "ADDRESS", "This process's address for data")
    link_gbit_s: int = _count(0, "Each pair's line rate, for Network Util", lowest=0)
    overwrite_files: bool = _switch("Allow --filenames to destroy existing content")


@dataclass(frozen=True, kw_only=True)
class Flags(
    OwnFlags,
    UnsupportedBackendFlags,
    TrafficFlags,
    StorageFlags,
    AzureBlobFlags,
    ObjFlags,
    GdsMtFlags,
    GdsFlags,
    PosixFlags,
    WorkerFlags,
    RuntimeFlags,
):
    def shown(self, name: str) -> object:
        """Returns a flag's value for display, or "HIDDEN" if it is a secret."""
        value = getattr(self, name)
        return "HIDDEN" if value and self.__dataclass_fields__[name].metadata["secret"] else value

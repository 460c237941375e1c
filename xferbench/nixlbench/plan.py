"""Works out from the flags the table's rows, the iterations in each, and which process does what."""

import dataclasses
import random
from dataclasses import dataclass

from xferbench.errors import UsageError
from xferbench.nixlbench import support
from xferbench.nixlbench.flags import PLUGIN_FLAGS, Flags, TrafficFlags, WorkerFlags
from xferbench.sweep.options import Sweep
from xferbench.units import MIB, round_up

_LARGE_BLOCK_BYTES = MIB
_HUGE_PAGE_BYTES = 2 * MIB
_POSIX_ENGINES = {"AIO": "aio", "URING": "io-uring"}
_RENDEZVOUS_TIMEOUT_S = {"ETCD": 180.0, "ASIO": 30.0}
_DEFAULT_ETCD = "http://localhost:2379"
_SAME_IN_SWEEP = (
    "op_type", "initiator_seg_type", "target_seg_type", "scheme", "num_initiator_dev", "num_target_dev", "num_threads",
    "start_block_size", "max_block_size", "start_batch_size", "max_batch_size", "pipeline_depth", "recreate_xfer",
    "reregister_mem", "enable_pt", "prepared_xfer", "storage_enable_direct", "overwrite_files", "timeout",
)  # fmt: skip
_POSIX_QUEUES = {"AIO": "use_aio", "URING": "use_uring", "POSIXAIO": "use_posix_aio"}
# A flag that is not listed here gives its plugin the parameter of the same name, without the plugin's prefix.
_PARAMETER_NAMES = {
    "gds_mt_num_threads": "thread_count",
    "obj_bucket_name": "bucket",
    "obj_crt_min_limit": "crtMinLimit",
    "obj_accelerated_enable": "accelerated",
    "obj_accelerated_type": "type",
}


@dataclass(frozen=True)
class ProcessPair:
    """An initiator process and a target process that exchange data. Each is an index among those of its role."""

    number: int
    initiator: int
    target: int


class Plan:
    def __init__(self, given: Flags) -> None:
        """Raises UsageError for flags that cannot run anywhere."""
        support.refuse_unsupported(given)
        self.given = given
        self.unused_flags = support.unused_flags(given)
        self.backend = support.backend_of(given)
        self.is_storage = self.backend in support.STORAGE_BACKENDS
        self.flags = flags = self._adjusted(given)
        self.rendezvous_timeout_s = flags.timeout or _RENDEZVOUS_TIMEOUT_S[flags.runtime_type]
        self.device_pairs = max(flags.num_initiator_dev, flags.num_target_dev)
        self.device_names = [] if flags.device_list.strip() == "all" else _items(flags.device_list)
        initiators, targets = (flags.num_initiator_dev, flags.num_target_dev) if flags.mode == "SG" else (1, 1)
        self.initiators, self.targets = (1, 0) if self.is_storage else (initiators, targets)
        self.processes = self.initiators + self.targets
        count = max(self.initiators, self.targets)
        self.pairs = [ProcessPair(n, n * self.initiators // count, n * self.targets // count) for n in range(count)]
        self.has_aggregate = flags.scheme == "pairwise" and self.processes > 2
        self._check_buffer()
        self._check_topology()
        self.sweep = self._to_sweep()

    def _adjusted(self, given: Flags) -> Flags:
        """Returns the flags with nixlbench's rounding and defaults applied, as the banner shows them."""
        multiple = given.num_threads * given.large_blk_iter_ftr
        return dataclasses.replace(
            given,
            **{name: getattr(Flags, name) for name in self.unused_flags},
            num_iter=round_up(given.num_iter, multiple),
            warmup_iter=round_up(given.warmup_iter, multiple),
            recreate_xfer=given.recreate_xfer or given.reregister_mem,
            total_buffer_size=round_up(given.total_buffer_size, _HUGE_PAGE_BYTES if given.use_hugepages else 1),
            etcd_endpoints=given.etcd_endpoints or ("" if self.is_storage else _DEFAULT_ETCD),
        )

    def _check_buffer(self) -> None:
        flags = self.flags
        total_bytes, largest_bytes = flags.total_buffer_size, flags.max_block_size * flags.max_batch_size
        for name in ("num_initiator_dev", "num_target_dev", "num_threads"):
            if largest_bytes * getattr(flags, name) > total_bytes:
                raise UsageError(
                    f"--max_block_size x --max_batch_size ({largest_bytes}) is above "
                    f"--total_buffer_size / --{name} ({total_bytes // getattr(flags, name)})"
                )
        for name in ("num_initiator_dev", "num_target_dev"):
            if total_bytes % (buffers := getattr(flags, name) * flags.num_threads):
                raise UsageError(
                    f"--total_buffer_size must be divisible by --num_threads x --{name} ({buffers}); "
                    f"the next such value is {round_up(total_bytes, buffers)}"
                )

    def _check_topology(self) -> None:
        flags, names = self.flags, self.device_names
        if flags.runtime_type == "ASIO" and self.processes > 2:
            raise UsageError(
                f"--runtime_type ASIO joins 2 processes, and these flags need {self.processes}; use ETCD or --mode MG"
            )
        if names and flags.scheme == "pairwise" and {flags.num_initiator_dev, flags.num_target_dev} != {len(names)}:
            raise UsageError(
                f"--device_list {flags.device_list}: pairwise takes one network device for each pair, so "
                f"--num_initiator_dev and --num_target_dev must both be {len(names)}"
            )
        if self.is_storage and (streams := flags.num_threads * flags.num_initiator_dev) % flags.num_files:
            raise UsageError(
                f"--num_files {flags.num_files} must divide --num_threads x --num_initiator_dev ({streams})"
            )
        if flags.filenames and len(_items(flags.filenames)) != flags.num_files:
            raise UsageError(
                f"--filenames has {len(_items(flags.filenames))} name(s), but --num_files is {flags.num_files}"
            )

    def _to_sweep(self) -> Sweep:
        flags = self.flags
        is_nixl = self.backend.startswith("nixl")
        values = {name: getattr(flags, name) for name in _SAME_IN_SWEEP}
        values |= {
            "backend": self.backend,
            "engine": _POSIX_ENGINES[flags.posix_api_type] if support.posix_unavailable_reason(flags) else flags.engine,
            "cache": "hot",
            "vram_allocator": "vmm" if flags.enable_vmm else None,
            "no_ceiling": not self.has_aggregate or flags.link_gbit_s > 0,
            "data_address": flags.data_address or None,
            "nixl_backend": flags.backend if is_nixl and flags.backend != self.backend else None,
            "device_list": self.device_names or None,
            "backend_param": _plugin_parameters(flags) if is_nixl else None,
        }
        if self.is_storage:
            values |= {
                "num_initiator_dev": 1,  # a DRAM device is only a buffer with threads of its own
                "num_threads": flags.num_threads * flags.num_initiator_dev,
                "num_files": flags.num_files,
                "filepath": flags.filepath or ".",
                "filenames": _items(flags.filenames) or None,
            }
        if flags.randomize_location_mode == "blockaligned":
            seed = flags.randomize_location_mode_seed or random.getrandbits(32)
            values |= {"layout": "scattered", "seed": seed % (1 << 63)}
        return Sweep(**values)

    def sweep_on(self, device: int) -> Sweep:
        """Returns the sweep of the initiator or target with index `device`, which may have its own network device."""
        if self.flags.scheme == "pairwise" and self.has_aggregate and self.device_names:
            return dataclasses.replace(self.sweep, device_list=(self.device_names[device],))
        return self.sweep

    def rows(self) -> list[tuple[int, int]]:
        """Returns the block size in bytes and the batch size of each row of the table."""
        return [(block, batch) for block in self.sweep.block_sizes() for batch in self.sweep.batch_sizes()]

    def iterations(self, block_bytes: int) -> tuple[int, int]:
        """Returns how many timed transfers and how many warm-up transfers each thread makes."""
        flags = self.flags
        divisor = flags.num_threads * (flags.large_blk_iter_ftr if block_bytes > _LARGE_BLOCK_BYTES else 1)
        return flags.num_iter // divisor, flags.warmup_iter // divisor

    def slots(self, block_bytes: int, batch: int) -> int:
        """Returns each thread's number of buffers: one per transfer in flight, if --total_buffer_size allows."""
        part_bytes = self.flags.total_buffer_size // (self.device_pairs * self.flags.num_threads)
        return max(1, min(self.flags.pipeline_depth, part_bytes // (block_bytes * batch)))

    def touched_bytes(self) -> int:
        """Returns the most memory that one device pair's transfers use on each side, in any row."""
        return self.flags.num_threads * max(self.slots(*row) * row[0] * row[1] for row in self.rows())

    def shared_settings(self) -> dict[str, str]:
        """Returns the flags that must be equal in all processes. --device_list may differ, as NICs' names do."""
        names = [field.name for kind in (WorkerFlags, TrafficFlags) for field in dataclasses.fields(kind)]
        names += ["engine", "link_gbit_s"]
        return {name: str(getattr(self.flags, name)) for name in names if name != "device_list"}

    def flag_texts(self) -> dict[str, str]:
        """Returns, by name, the values of the flags that are needed to repeat the run, with secrets hidden."""
        given = self.given
        return {name: str(given.shown(name)) for name in given.changed() if name not in (*self.unused_flags, "output")}

    def command(self) -> list[str]:
        return ["xferbench", "nixlbench", *(f"--{name}={text}" for name, text in self.flag_texts().items())]


def _plugin_parameters(flags: Flags) -> dict[str, str]:
    if flags.backend not in PLUGIN_FLAGS:
        return {"num_threads": str(flags.progress_threads)} if flags.progress_threads else {}
    parameters = {}
    for field in dataclasses.fields(PLUGIN_FLAGS[flags.backend]):
        value = getattr(flags, field.name)
        if field.name == "posix_api_type":
            parameters[_POSIX_QUEUES[value]] = "true"
        elif value:
            key = _PARAMETER_NAMES.get(field.name, field.name.removeprefix(f"{flags.backend.lower()}_"))
            parameters[key] = "true" if value is True else str(value)
    return parameters


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]

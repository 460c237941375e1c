"""Declares the sweep's options for Python, the command line and config files, in groups that other kinds reuse."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from xferbench import backends
from xferbench.backends.options import NIXL_STORAGE_PLUGINS, BackendOptions, NetworkOptions
from xferbench.errors import UsageError, unknown_choice
from xferbench.settings import (
    Settings,
    choice,
    flag,
    integer,
    many,
    network_name,
    option_name,
    positive_number,
    seconds,
    setting,
    size,
    word,
)
from xferbench.sweep.bounds import LAYOUTS, MAX_BATCH, MAX_DEPTH, MAX_LANES, MAX_TIMEOUT_S, MIN_TIMEOUT_S, TRAFFIC
from xferbench.units import KIB, MIB, format_size

TIMING, _DEVICES = "Timing", "CPUs and GPUs"
_memory_setting = functools.partial(setting, group="Memory")
_timing_setting = functools.partial(setting, group=TIMING, changes="nothing")
_DEFAULT_BLOCK_BYTES = (4 * KIB, 64 * MIB)
_segs = many(choice("memory type", "dram", "vram"))
_batch = integer(1, MAX_BATCH)
_device = integer(0, 255)
_MAX_ITERATIONS = 1 << 40
_ONE_STREAM = "--reregister-mem needs one stream, one thread and depth 1: it would pull memory from under the others"


@dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    """The options that every kind of run takes."""

    help_title = "Repeats and limits"

    seed: int = setting(
        1, integer(0, (1 << 63) - 1), "N", "Seeds the data and its scattering. Default: 1.", changes="nothing"
    )
    repeats: int = setting(
        1, integer(1, 1000), "N", "Measure each case this often, each time on fresh memory.", changes="nothing"
    )
    link_gbit_s: float | None = setting(
        None,
        positive_number(100_000),
        "N",
        "The rate of each network port that carries data, as the limit. Default: what the ports were built for.",
        changes="nothing",
    )
    timeout: float = setting(
        30.0,
        seconds(MIN_TIMEOUT_S, MAX_TIMEOUT_S),
        "SECONDS",
        "Longest silence from a peer, or stall of a transfer or step. Default: 30.",
        changes="nothing",
    )


@dataclass(frozen=True, kw_only=True)
class PairOptions(RunOptions, BackendOptions):
    """The options that say how transfers between an initiator and a target are made and timed."""

    help_title = "Transfers"

    backend: tuple[str, ...] = setting(
        ("auto",), many(word), "NAME,...", f"auto (the best that works), {', '.join(backends.BUILT_IN)}."
    )
    engine: tuple[str, ...] = setting(
        ("auto",), many(word), "NAME,...", "A backend's copy engines. Default: the fastest for each point."
    )
    op_type: tuple[str, ...] = setting(
        ("write", "read"),
        many(choice("operation", "write", "read")),
        "OP,...",
        "write, read. Default: both.",
        held_in="op",
    )
    initiator_seg_type: tuple[str, ...] = _memory_setting(
        (),
        _segs,
        "SEG,...",
        "dram, vram. Default: dram; if both sides have a GPU, all four pairs in a sweep, and otherwise vram.",
        held_in="initiator_seg",
    )
    target_seg_type: tuple[str, ...] = _memory_setting(
        (), _segs, "SEG,...", "As --initiator-seg-type.", held_in="target_seg"
    )
    vram_allocator: str = _memory_setting(
        "plain",
        choice("allocator", "plain", "vmm", "fabric"),
        "NAME",
        "How both sides allocate VRAM: plain (default); vmm, the virtual memory calls that serving engines use; or "
        "fabric, which lets cuda-ipc reach the other hosts of an NVLink domain.",
    )
    initiator_cpus: str | None = setting(
        None, word, "CPUS", "Pin to CPUs (0-3,8) or to a NUMA node (node1).", group=_DEVICES
    )
    target_cpus: str | None = setting(None, word, "CPUS", "As --initiator-cpus.", group=_DEVICES)
    target_device_list: tuple[str, ...] = setting(
        (), many(network_name), "NIC,...", "The local target's NICs. Default: --device-list.", group=_DEVICES
    )
    layout: tuple[str, ...] = _memory_setting(
        ("contiguous",), many(choice("layout", *LAYOUTS)), "LAYOUT,...", "contiguous (default), strided, scattered."
    )
    cache: tuple[str, ...] = _memory_setting(
        ("cold",),
        many(choice("cache state", "cold", "hot")),
        "STATE,...",
        "cold (default) rotates through a pool larger than the caches; hot re-uses one buffer.",
    )
    hot_slots: int = _memory_setting(1, integer(1, MAX_DEPTH), "N", "Buffers per thread that hot re-uses. Default: 1.")
    total_buffer_size: int | None = _memory_setting(
        None, size, "SIZE", "The pool, per side and device pair. Default: from the caches and the largest transfer."
    )
    num_iter: int | None = _timing_setting(
        None, integer(1, _MAX_ITERATIONS), "N", "Timed transfers, shared among the threads. Default: calibrated."
    )
    warmup_iter: int | None = _timing_setting(
        None, integer(0, _MAX_ITERATIONS), "N", "Warm-up transfers, shared likewise. Default: by time."
    )
    measure_time: float | None = _timing_setting(
        None,
        seconds(0.001, 3600),
        "SECONDS",
        "Time limit of a point's bandwidth pass. Default: 0.05 over mapped memory, else 0.2.",
    )
    duration: float | None = _timing_setting(
        None, seconds(0.01, 30 * 86400), "SECONDS", "Soak: run each point this long and report its worst window."
    )
    num_threads: tuple[int, ...] = setting(
        (1,), many(integer(1, MAX_LANES // 2)), "N,...", "Threads that post.", held_in="threads"
    )
    pipeline_depth: tuple[int, ...] = setting(
        (1,), many(integer(1, MAX_DEPTH)), "N,...", "Transfers in flight per thread.", held_in="depth"
    )
    recreate_xfer: bool = setting(False, flag, "", "Prepare anew inside every timed transfer.", held_in="renew")
    reregister_mem: bool = setting(False, flag, "", "Also register the initiator's memory anew.", held_in="renew")
    no_ceiling: bool = _timing_setting(False, flag, "", "Do not measure the reference copy beside each point.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if getattr(self, "nixl_backend", "").upper() in NIXL_STORAGE_PLUGINS:
            names = dict.fromkeys("nixl-storage" if name == "nixl" else name for name in self.backend)
            object.__setattr__(self, "backend", tuple(names))
        self._check_own_options()
        self._check_engines()
        if self.duration is not None and self.num_iter is not None:
            raise UsageError("--duration and --num-iter both set a point's length; give one")
        if self.reregister_mem:
            registers_per_thread = all(name != backends.AUTO and backends.get(name).renews for name in self.backend)
            if set(self.pipeline_depth) != {1} or (set(self.num_threads) != {1} and not registers_per_thread):
                raise UsageError(_ONE_STREAM)

    @property
    def renew(self) -> str | None:
        return "register" if self.reregister_mem else "prepare" if self.recreate_xfer else None

    @property
    def needs_target(self) -> bool:
        return any(name == backends.AUTO or not backends.get(name).own_target_seg for name in self.backend)

    def _check_own_options(self) -> None:
        ours = vars(self).keys() - BackendOptions.__dataclass_fields__.keys() - self.added
        for name in self.backend:
            if name != backends.AUTO and (taken := ours & vars(self.part(backends.get(name).options)).keys()):
                raise UsageError(f"backend {name!r} declares {option_name(min(taken))}, which is xferbench's own")

    def _check_engines(self) -> None:
        named = [backends.get(name) for name in self.backend if name != backends.AUTO]
        if self.engine == (backends.AUTO,):
            return
        if backends.AUTO in self.backend:
            named += map(backends.get, backends.AUTO_ORDER)
        known = [backends.AUTO, *dict.fromkeys(engine for backend in named for engine in backend.engines)]
        for engine in self.engine:
            if engine not in known:
                raise unknown_choice(f"{','.join(self.backend)} engine", engine, known)


@dataclass(frozen=True, kw_only=True)
class FlowOptions(Settings):
    """The options that say which devices move data at once."""

    help_title = _DEVICES

    initiator_device: int | None = setting(None, _device, "GPU", "Default: 0.")
    target_device: int | None = setting(
        None, _device, "GPU", "Default: on one machine the next GPU, and on another the same."
    )
    scheme: str = setting(
        "pairwise",
        choice("scheme", "pairwise", "onetomany", "manytoone", "tp"),
        "SCHEME",
        "How several devices pair up: pairwise (default), onetomany, manytoone, tp.",
    )
    num_initiator_dev: int = setting(1, integer(1, 64), "N", "Initiator devices that move data at once.")
    num_target_dev: int = setting(1, integer(1, 64), "N", "Target devices.")

    def __post_init__(self) -> None:
        super().__post_init__()
        initiators, targets = self.num_initiator_dev, self.num_target_dev
        holds, need = {
            "pairwise": (initiators == targets, "equal device counts"),
            "onetomany": (initiators == 1, "one initiator device"),
            "manytoone": (targets == 1, "one target device"),
            "tp": (max(initiators, targets) % min(initiators, targets) == 0, "one count to divide the other"),
        }[self.scheme]
        if not holds:
            raise UsageError(
                f"--scheme {self.scheme} needs {need}, not --num-initiator-dev {initiators} --num-target-dev {targets}"
            )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Settings):
    """The options that say how transfers share their GPU with a running model."""

    help_title = "Sharing the GPU with a model"

    max_sms: tuple[int, ...] = setting(
        (), many(integer(1, 4096)), "N,...", "The most SMs that a copy kernel may take. Default: all."
    )
    beside: tuple[str, ...] = setting(
        (),
        many(choice("workload", "prefill", "decode")),
        "WORK,...",
        "Run a GEMM on the GPU meanwhile, and report what both keep: prefill (compute-bound), decode (memory-bound).",
        held_in="beside_workload",
    )


@dataclass(frozen=True, kw_only=True)
class ShapeOptions(PairOptions):
    """The options for kinds in which the user gives the transfers' sizes and traffic pattern."""

    help_title = "Sizes and traffic"

    block_size: tuple[int, ...] = setting(
        (), many(size), "SIZE,...", "Exactly these block sizes.", held_in="block_bytes"
    )
    batch_size: tuple[int, ...] = setting((), many(_batch), "N,...", "Exactly these batch sizes.", held_in="batch")
    traffic: tuple[str, ...] = setting(
        ("stream",), many(choice("traffic", *TRAFFIC)), "KIND,...", "stream (default), ping-pong, bidirectional."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.renew and "ping-pong" in self.traffic:
            raise UsageError("--recreate-xfer and --reregister-mem do not go with --traffic ping-pong")
        if self.reregister_mem and self.traffic != ("stream",):
            raise UsageError(_ONE_STREAM)
        if self.traffic == ("ping-pong",) and self.pipeline_depth != (1,):
            raise UsageError("ping-pong has one transfer in flight; drop --pipeline-depth")


@dataclass(frozen=True, kw_only=True)
class Sweep(ShapeOptions, FlowOptions, ModelOptions):
    """Holds a sweep's options. Every combination of the listed values is measured. Bad values raise UsageError."""

    help_title = ShapeOptions.help_title
    common_options: ClassVar[tuple[str, ...]] = (
        "backend",
        "op_type",
        "initiator_seg_type",
        "target_seg_type",
        "block_size",
        "batch_size",
        "repeats",
    )

    start_block_size: int | None = setting(
        None, size, "SIZE", "First block size; sizes double. Default: 4KiB.", held_in="block_bytes"
    )
    max_block_size: int | None = setting(None, size, "SIZE", "Default: 64MiB.", held_in="block_bytes")
    start_batch_size: int | None = setting(
        None, _batch, "N", "First number of blocks per transfer. Default: 1.", held_in="batch"
    )
    max_batch_size: int | None = setting(None, _batch, "N", "Default: 1.", held_in="batch")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.block_sizes()
        self.batch_sizes()

    def block_sizes(self) -> tuple[int, ...]:
        return self._listed_or_doubling("block_size", *_DEFAULT_BLOCK_BYTES)

    def batch_sizes(self) -> tuple[int, ...]:
        return self._listed_or_doubling("batch_size", 1, 1)

    def _listed_or_doubling(self, name: str, default_start: int, default_max: int) -> tuple[int, ...]:
        start_name, max_name = f"start_{name}", f"max_{name}"
        listed: tuple[int, ...] = getattr(self, name)
        start, largest = getattr(self, start_name), getattr(self, max_name)
        if listed and (start or largest):
            raise UsageError(
                f"give {option_name(name)} or {option_name(start_name)} and {option_name(max_name)}, not both"
            )
        start, largest = start or default_start, largest or default_max
        if start > largest:
            show = format_size if name == "block_size" else str
            raise UsageError(
                f"{option_name(start_name)} ({show(start)}) is above {option_name(max_name)} ({show(largest)})"
            )
        return listed or tuple(start << step for step in range((largest // start).bit_length()))


@dataclass(frozen=True, kw_only=True)
class TargetOptions(NetworkOptions):
    once: bool = setting(False, flag, "", "Serve one run, and exit 0 if it went well.")
    max_memory: int | None = setting(None, size, "SIZE", "Most that a run may allocate. Default: what is free.")
    timeout: float | None = setting(
        None, seconds(MIN_TIMEOUT_S, MAX_TIMEOUT_S), "SECONDS", "Longest silence from an initiator. Default: its own."
    )
    allow_backend: tuple[str, ...] = setting(
        (), many(word), "NAME,...", "Serve these alone. Default: all, which leaves out mooncake and its like."
    )

    @classmethod
    def for_one_run(cls, options: PairOptions) -> "TargetOptions":
        """Returns the options for a run's own local target, which allows every backend that the run names."""
        allowed = (backends.ALL, *options.backend)
        values = options.part(NetworkOptions).changed()
        values["device_list"] = options.target_device_list or options.device_list
        return cls(**values, once=True, allow_backend=allowed)

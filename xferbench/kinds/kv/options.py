"""The options of `xferbench kv`."""

import os
import re
from dataclasses import dataclass
from typing import Any

from xferbench.errors import UsageError
from xferbench.kinds.kv.document import MAX_COUNT
from xferbench.kinds.kv.dtypes import DTYPES, dtype_or_auto
from xferbench.kinds.kv.trace import UNITS_PER_S
from xferbench.settings import choice, integer, many, option_name, positive_number, setting, size, text
from xferbench.sweep.bounds import LAYOUTS
from xferbench.sweep.options import FlowOptions, ModelOptions, PairOptions

CONFIG_FILE, QUANTISATION_FILE = "config.json", "hf_quant_config.json"
_MAX_RANKS = 64
_MAX_RATE_PER_S = 1e7
_MAX_P99_MS = 3_600_000
_KVBENCH = "For users of kvbench"

_counts = many(integer(1, MAX_COUNT))
_ranks = many(integer(1, _MAX_RANKS))
access_pattern = choice("access pattern", "block", "layer")


def _token_count(value: Any) -> int:
    """Parses a number of tokens, in which k means 1024 as it does in context lengths."""
    if match := re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]{1,3})?) *([km])", str(value).strip().lower()):
        value = round(float(match[1]) * {"k": 1 << 10, "m": 1 << 20}[match[2]])
    return integer(1, MAX_COUNT)(value)


def _models(value: Any) -> tuple[str, ...]:
    """Parses a list of models. A comma separates them, unless it is part of a path that exists."""
    given = many(text)(value if isinstance(value, list | tuple) else [value])
    return many(text)([name for item in given for name in ([item] if os.path.exists(item) else many(text)(item))])


@dataclass(frozen=True, kw_only=True)
class LoadOptions(PairOptions):
    """The options that turn single transfers into a stream of requests."""

    help_title = "A stream of requests"

    rate: tuple[float, ...] = setting(
        (),
        many(positive_number(_MAX_RATE_PER_S)),
        "PER_SECOND,...",
        "Send requests at this mean rate, with Poisson arrivals and the lengths in --tokens, or as in --trace.",
    )
    trace: str | None = setting(
        None, text, "FILE", "Replay arrival times and prompt lengths from a trace in JSON Lines or CSV."
    )
    trace_time_unit: str | None = setting(
        None, choice("unit of time", *UNITS_PER_S), "UNIT", "The trace's: s, ms, us or ns. Default: its format's."
    )
    max_p99_ms: float | None = setting(
        None,
        positive_number(_MAX_P99_MS),
        "N",
        "Find the highest rate at which 99% of requests arrive within this time, and say what to choose.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trace_time_unit and not self.trace:
            raise UsageError("--trace-time-unit goes with --trace")
        if self.has_load and self.num_threads != (1,):
            raise UsageError("a stream of requests has one queue; use --pipeline-depth in place of --num-threads")
        if self.has_load and self.reregister_mem:
            raise UsageError(
                "a stream of requests builds descriptors over memory that stays registered; drop --reregister-mem"
            )

    @property
    def has_load(self) -> bool:
        return bool(self.rate or self.trace or self.max_p99_ms)


@dataclass(frozen=True, kw_only=True)
class KvOptions(LoadOptions, FlowOptions, ModelOptions, PairOptions):
    """The options of `xferbench kv`. An empty list takes its default, or the value in kvbench's --model-config."""

    help_title = "The cache"
    common_options = (
        "model",
        "tokens",
        "page_size",
        "tp",
        "kv_dtype",
        "backend",
        "initiator_seg_type",
        "target_seg_type",
    )

    model: tuple[str, ...] = setting(
        (),
        _models,
        "MODEL,...",
        "A config.json, its folder, a Hugging Face name, or kvbench's model YAML.",
        repeatable=True,
    )
    tokens: tuple[int, ...] = setting(
        (), many(_token_count), "N,...", "Prompt tokens of one request, like 500 or 8k. Default: 1000."
    )
    requests: tuple[int, ...] = setting((), _counts, "N,...", "Requests in one transfer. Default: 1.")
    page_size: tuple[int, ...] = setting((), _counts, "N,...", "Tokens in a page. Default: 16.")
    chunk_tokens: tuple[int, ...] = setting(
        (), many(_token_count), "N,...", "Offload: the DRAM side holds chunks of this many tokens, of all layers."
    )
    tp: tuple[int, ...] = setting((), _counts, "N,...", "Tensor-parallel ranks. Default: 1.")
    prefill_tp: tuple[int, ...] = setting((), _ranks, "N,...", "Prefill ranks. With it, all ranks move. Default: --tp.")
    decode_tp: tuple[int, ...] = setting((), _ranks, "N,...", "Decode ranks, likewise.")
    kv_layout: tuple[str, ...] = setting(
        (),
        many(choice("KV layout", "hnd", "nhd")),
        "ORDER,...",
        "A slice of heads is one piece a page (hnd, the default) or one a token (nhd).",
    )
    pp: tuple[int, ...] = setting((), _counts, "N,...", "Pipeline stages. Default: 1.")
    kv_dtype: tuple[str, ...] = setting(
        (), many(dtype_or_auto), "TYPE,...", f"auto (default: the model's), {', '.join(DTYPES)}."
    )
    bytes_per_token: int | None = setting(
        None, size, "SIZE", "The cache of all layers and ranks, for a model that is not understood."
    )
    model_config: str | None = setting(
        None, text, "FILE", "kvbench's config YAML, which then gives the defaults.", changes="nothing", group=_KVBENCH
    )
    access_pattern: tuple[str, ...] = setting(
        (), many(access_pattern), "KIND,...", "kvbench models: block, layer.", group=_KVBENCH
    )
    isl: tuple[int, ...] = setting(
        (), many(_token_count), "N,...", "kvbench's name for --tokens.", held_in="tokens", group=_KVBENCH
    )
    num_requests: tuple[int, ...] = setting(
        (), _counts, "N,...", "kvbench's name for --requests.", held_in="requests", group=_KVBENCH
    )
    layout: tuple[str, ...] = setting(
        ("scattered",), many(choice("layout", *LAYOUTS)), "LAYOUT,...", "scattered (default), strided, contiguous."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.bytes_per_token):
            raise UsageError("--model is needed: a config.json, its folder or a Hugging Face name")
        if self.bytes_per_token and (self.kv_dtype or self.model_config or self.access_pattern or self.model[1:]):
            raise UsageError("--bytes-per-token sizes one cache; drop --kv-dtype, kvbench's options and further models")
        if self.tp and self.prefill_tp and self.decode_tp:
            raise UsageError("--prefill-tp and --decode-tp leave nothing for --tp to set")
        if (self.prefill_tp or self.decode_tp) and self.num_initiator_dev * self.num_target_dev > 1:
            raise UsageError(
                "--prefill-tp and --decode-tp count the devices; drop --num-initiator-dev, --num-target-dev"
            )
        for name, other in (("tokens", "isl"), ("requests", "num_requests")):
            if getattr(self, name) and getattr(self, other):
                raise UsageError(f"{option_name(name)} and {option_name(other)} are the same option; give one")

    def input_paths(self) -> list[str]:
        inside = [f"{model}/{name}" for model in self.model for name in (CONFIG_FILE, QUANTISATION_FILE)]
        return [*super().input_paths(), *inside]

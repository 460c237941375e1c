"""Reads the models, and makes a KV transfer for each combination of the options' values."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from msgspec import structs

from xferbench.errors import UsageError
from xferbench.kinds.kv import hugging_face, kvbench
from xferbench.kinds.kv.dtypes import AUTO
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.paged_cache import PagedCache
from xferbench.kinds.kv.plan import Deployment, KvPlan, LoadPlan, RankTransfers
from xferbench.kinds.kv.trace import Trace, read_trace
from xferbench.sweep.bounds import MAX_BATCH, MAX_POINTS
from xferbench.units import MAX_SIZE_BYTES, format_size

Model = PagedCache | kvbench.KvbenchModel
_SAMPLED_LENGTHS = 1000


@dataclass(frozen=True)
class KvTransfer:
    """Computes the transfer of one model's cache in one deployment."""

    model: Model
    deployment: Deployment

    def changed(self, **values: Any) -> "KvTransfer":
        """Returns a copy in which these fields of the deployment are replaced."""
        return replace(self, deployment=structs.replace(self.deployment, **values))

    @cached_property
    def rank_transfers(self) -> RankTransfers:
        return self.model.rank_transfers(self.deployment)

    @cached_property
    def plan(self) -> KvPlan:
        model, pairs = self.model, [pair for pair in self.rank_transfers.pairs if pair.decode_rank == 0]
        total_bytes = sum(pair.total_bytes for pair in pairs)
        batch = sum(block_group.batch for pair in pairs for block_group in pair.block_groups)
        return KvPlan(
            block_bytes=total_bytes // batch,
            batch=batch,
            total_bytes=total_bytes,
            model=model.name,
            attention=model.attention,
            layers=model.layers,
            request_bytes=self.rank_transfers.request_bytes,
            groups=self.rank_transfers.groups,
            follows=model.follows,
            **structs.asdict(self.deployment),
        )


def plan_kv(options: KvOptions, *, warn: Callable[[str], None] = warnings.warn) -> list[KvPlan]:
    """Returns what `xferbench kv --plan` prints: a plan for each model and each combination of the options' lists."""
    if not isinstance(options, KvOptions):
        raise UsageError(f"expected KvOptions, not a {type(options).__name__}")
    trace, lengths, rates = read_load_trace(options, warn), options.tokens or options.isl, options.rate
    counts = Counter(lengths)
    if trace is not None:
        # To keep a long trace quick, each run of similar lengths is planned once, at its mean.
        tokens = np.sort(trace.tokens.clip(max=max(lengths, default=trace.tokens.max())))
        parts = np.array_split(tokens, min(len(tokens), _SAMPLED_LENGTHS))
        counts = Counter()
        for part in parts:
            counts[int(part.mean())] += len(part)
        options, rates = for_longest_request(options, (int(tokens[-1]),)), rates or (trace.per_s,)
    elif rates:
        options = for_longest_request(options, lengths)
    kv_transfers = read_kv_transfers(options, warn)
    if reason := first_over_limit_reason(kv_transfers):
        warn(f"this could not be measured: {reason}")
    return [structs.replace(transfer.plan, loads=_loads(transfer, counts, rates)) for transfer in kv_transfers]


def read_load_trace(options: KvOptions, warn: Callable[[str], None]) -> Trace | None:
    return read_trace(options.trace, options.trace_time_unit, warn) if options.trace else None


def for_longest_request(options: KvOptions, lengths: tuple[int, ...]) -> KvOptions:
    """Returns the options of a transfer of one request, the longest of a stream with prompts of these lengths."""
    if {*options.requests, *options.num_requests} - {1}:
        raise UsageError("in a stream of requests each is a transfer of its own; drop --requests")
    return replace(options, tokens=(max(lengths),) if lengths else (), isl=(), requests=(1,), num_requests=())


def _loads(transfer: KvTransfer, counts: Counter[int], rates: tuple[float, ...]) -> tuple[LoadPlan, ...]:
    """Returns what each rate needs, given how many of the prompts have each length."""
    if not rates:
        return ()
    plans = [transfer.changed(tokens=tokens).plan for tokens in counts] or [transfer.plan]
    weights = list(counts.values()) or [1]
    rank_gb = fmean([plan.total_bytes for plan in plans], weights) / 1e9
    all_ranks_gb = fmean([plan.request_bytes for plan in plans], weights) / 1e9
    if transfer.plan.access_pattern:  # kvbench's transfer holds the blocks of all ranks
        rank_gb /= transfer.plan.tp * transfer.plan.pp
    return tuple(
        LoadPlan(requests_per_s=rate, rank_gb_s=rate * rank_gb, all_ranks_gb_s=rate * all_ranks_gb) for rate in rates
    )


def first_over_limit_reason(kv_transfers: list[KvTransfer]) -> str | None:
    """Says why a transfer has too many blocks to be measured, or returns None if none has."""
    for transfer in kv_transfers:
        groups = [group for pair in transfer.rank_transfers.pairs for group in pair.block_groups]
        if (largest := max(groups, key=lambda group: group.batch)).batch > MAX_BATCH:
            remedy = "use --kv-layout hnd" if largest.cuts and largest.cuts[0].pieces > 1 else "raise --page-size"
            return f"a transfer of {largest.batch} blocks is over the limit of {MAX_BATCH}; {remedy}, or lower --tokens"
    return None


def read_kv_transfers(options: KvOptions, warn: Callable[[str], None]) -> list[KvTransfer]:
    models = read_models(options)
    kv_transfers = make_kv_transfers(models, options)
    for model in models:
        for warning in model.warnings:
            warn(warning)
    forced = sorted({transfer.deployment.page_size for transfer in kv_transfers} - {*options.page_size})
    if options.page_size and forced:
        warn(f"--page-size is raised to {', '.join(map(str, forced))}, as vLLM does for such a model")
    if options.kv_layout and not any(transfer.deployment.kv_layout for transfer in kv_transfers):
        warn("--kv-layout has no effect: without --prefill-tp or --decode-tp, whole pages move")
    return kv_transfers


def read_models(options: KvOptions) -> list[Model]:
    if options.bytes_per_token:
        return [hugging_face.sized_model(options.model[0] if options.model else None, options.bytes_per_token)]
    models = [_read_model(name, options) for name in options.model]
    for first, second in itertools.combinations(range(len(models)), 2):
        if models[first].name == models[second].name:
            raise UsageError(
                f"--model: {options.model[first]} and {options.model[second]} are both named {models[first].name}, "
                "so their results could not be told apart; rename one"
            )
    return models


def _read_model(name: str, options: KvOptions) -> Model:
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml") or (options.model_config and path.suffix.lower() != ".json"):
        return kvbench.read_model(path, Path(options.model_config) if options.model_config else None)
    if options.model_config or options.access_pattern:
        raise UsageError("--model-config and --access-pattern go with kvbench's model YAML, not with a config.json")
    return hugging_face.read_model(name, has_given_dtype=bool(options.kv_dtype) and AUTO not in options.kv_dtype)


def make_kv_transfers(models: list[Model], options: KvOptions) -> list[KvTransfer]:
    given = {
        "kv_dtype": options.kv_dtype,
        "access_pattern": options.access_pattern,
        "pp": options.pp,
        "tp": options.tp,
        "prefill_tp": options.prefill_tp,
        "decode_tp": options.decode_tp,
        "kv_layout": options.kv_layout,
        "requests": options.requests or options.num_requests,
        "tokens": options.tokens or options.isl,
        "page_size": options.page_size,
    }
    lists = {name: values for name, values in given.items() if values}
    if len(models) * math.prod(map(len, lists.values())) > MAX_POINTS:
        raise UsageError(f"the sweep has more than {MAX_POINTS} points; shorten its lists")
    choices = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    kv_transfers = [
        KvTransfer(model, deployment)
        for model in models
        for deployment in dict.fromkeys(_as_served(model, _deployment(model, choice, options)) for choice in choices)
    ]
    if any(transfer.plan.total_bytes > MAX_SIZE_BYTES for transfer in kv_transfers):
        raise UsageError(f"the cache is over the limit of {format_size(MAX_SIZE_BYTES)}; lower --tokens or --requests")
    return kv_transfers


def _as_served(model: Model, deployment: Deployment) -> Deployment:
    if not isinstance(model, PagedCache):
        return deployment
    return structs.replace(deployment, page_size=model.served_page_size(model.groups(deployment.kv_dtype), deployment))


def _deployment(model: Model, choice: dict[str, Any], options: KvOptions) -> Deployment:
    chosen = structs.replace(model.defaults, **{name: value for name, value in choice.items() if value != AUTO})
    devices = options.num_initiator_dev, options.num_target_dev
    if chosen.prefill_tp or chosen.decode_tp:
        prefill_tp, decode_tp = chosen.prefill_tp or chosen.tp, chosen.decode_tp or chosen.tp
    elif devices[0] != devices[1] and chosen.tp in devices and not chosen.access_pattern:
        prefill_tp, decode_tp = devices  # --tp equals one side's device count, so each device is a rank
    else:
        return structs.replace(chosen, kv_layout=None)
    layout = chosen.kv_layout or "hnd"
    return structs.replace(chosen, tp=prefill_tp, prefill_tp=prefill_tp, decode_tp=decode_tp, kv_layout=layout)

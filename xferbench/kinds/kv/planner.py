"""From the options to the transfers that they mean."""

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from xferbench.errors import UsageError
from xferbench.kinds.kv import hugging_face, kvbench
from xferbench.kinds.kv.dtypes import AUTO
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.plan import Cargo, Deployment, KvPlan, Model
from xferbench.sweep.bounds import MAX_BATCH, MAX_POINTS
from xferbench.units import MAX_SIZE_BYTES, format_size


@dataclass(frozen=True)
class Handover:
    """A model's cache as one deployment moves it."""

    model: Model
    deployment: Deployment

    def changed(self, **values: Any) -> "Handover":
        """For example, `changed(tokens=n).cargo.pairs` are the blocks of n tokens, for each rank pair."""
        return replace(self, deployment=structs.replace(self.deployment, **values))

    @cached_property
    def cargo(self) -> Cargo:
        return self.model.cargo(self.deployment)

    @cached_property
    def plan(self) -> KvPlan:
        model, pairs = self.model, [pair for pair in self.cargo.pairs if pair.decode_rank == 0]
        total_bytes = sum(pair.total_bytes for pair in pairs)
        batch = sum(shipment.batch for pair in pairs for shipment in pair.shipments)
        return KvPlan(
            block_bytes=total_bytes // batch,
            batch=batch,
            total_bytes=total_bytes,
            model=model.name,
            attention=model.attention,
            layers=model.layers,
            request_bytes=self.cargo.request_bytes,
            groups=self.cargo.groups,
            **structs.asdict(self.deployment),
        )

    @property
    def excess(self) -> str | None:
        """Why it can be planned but not moved."""
        largest = max((each for pair in self.cargo.pairs for each in pair.shipments), key=lambda each: each.batch)
        if largest.batch <= MAX_BATCH:
            return None
        remedy = "use --kv-layout hnd" if largest.cuts and largest.cuts[0].pieces > 1 else "raise --page-size"
        return f"a transfer of {largest.batch} blocks is over the limit of {MAX_BATCH}; {remedy}, or lower --tokens"


def plan_kv(options: KvOptions, *, warn: Callable[[str], None] = warnings.warn) -> list[KvPlan]:
    """What `xferbench kv --plan` prints: the transfer for each model and each combination of the options' lists."""
    if not isinstance(options, KvOptions):
        raise UsageError(f"expected KvOptions, not a {type(options).__name__}")
    handovers = read_handovers(options, warn)
    if excess := first_excess(handovers):
        warn(f"this could not be measured: {excess}")
    return [each.plan for each in handovers]


def first_excess(handovers: list[Handover]) -> str | None:
    return next(filter(None, (each.excess for each in handovers)), None)


def read_handovers(options: KvOptions, warn: Callable[[str], None]) -> list[Handover]:
    models = read_models(options)
    handovers = make_handovers(models, options)
    for model in models:
        for warning in model.warnings:
            warn(warning)
    if options.kv_layout and not any(each.deployment.kv_layout for each in handovers):
        warn("--kv-layout has no effect: without --prefill-tp or --decode-tp, whole pages move")
    return handovers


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
    return hugging_face.read_model(name, is_typed=bool(options.kv_dtype) and AUTO not in options.kv_dtype)


def make_handovers(models: list[Model], options: KvOptions) -> list[Handover]:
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
    handovers = [
        Handover(model, deployment)
        for model in models
        for deployment in dict.fromkeys(_deployment(model, choice, options) for choice in choices)
    ]
    if any(each.plan.total_bytes > MAX_SIZE_BYTES for each in handovers):
        raise UsageError(f"the cache is over the limit of {format_size(MAX_SIZE_BYTES)}; lower --tokens or --requests")
    return handovers


def _deployment(model: Model, choice: dict[str, Any], options: KvOptions) -> Deployment:
    chosen = structs.replace(model.defaults, **{name: value for name, value in choice.items() if value != AUTO})
    devices = options.num_initiator_dev, options.num_target_dev
    if chosen.prefill_tp or chosen.decode_tp:
        prefill_tp, decode_tp = chosen.prefill_tp or chosen.tp, chosen.decode_tp or chosen.tp
    elif devices[0] != devices[1] and chosen.tp in devices and not chosen.access_pattern:
        prefill_tp, decode_tp = devices  # one side's devices are its ranks, and so must the other's be
    else:
        return structs.replace(chosen, kv_layout=None)
    layout = chosen.kv_layout or "hnd"
    return structs.replace(chosen, tp=prefill_tp, prefill_tp=prefill_tp, decode_tp=decode_tp, kv_layout=layout)

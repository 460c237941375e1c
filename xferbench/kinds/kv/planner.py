"""From the options to the transfers that they mean."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from xferbench.errors import UsageError
from xferbench.kinds.kv import hugging_face, kvbench
from xferbench.kinds.kv.options import DTYPE_BYTES, KvOptions
from xferbench.kinds.kv.plan import Deployment, KvPlan, Model
from xferbench.sweep.bounds import MAX_POINTS
from xferbench.units import MAX_SIZE_BYTES, format_size


def read_plans(options: KvOptions, warn: Callable[[str], None]) -> list[KvPlan]:
    model = read_model(options)
    plans = make_plans(model, options)
    for warning in model.warnings:
        warn(warning)
    return plans


def read_model(options: KvOptions) -> Model:
    path = Path(str(options.model))
    if path.suffix.lower() in (".yaml", ".yml") or (options.model_config and path.suffix.lower() != ".json"):
        return kvbench.read_model(path, Path(options.model_config) if options.model_config else None)
    if options.model_config or options.access_pattern:
        raise UsageError("--model-config and --access-pattern go with kvbench's model YAML, not with a config.json")
    return hugging_face.read_model(path)


def make_plans(model: Model, options: KvOptions) -> list[KvPlan]:
    given = {
        "kv_dtype": options.kv_dtype,
        "access_pattern": options.access_pattern,
        "pp": options.pp,
        "tp": options.tp,
        "requests": options.requests or options.num_requests,
        "tokens": options.tokens or options.isl,
        "page_size": options.page_size,
    }
    lists = {name: values for name, values in given.items() if values}
    if math.prod(map(len, lists.values())) > MAX_POINTS:
        raise UsageError(f"the sweep has more than {MAX_POINTS} points; shorten its lists")
    return [
        _plan(model, structs.replace(model.defaults, **dict(zip(lists, values, strict=True))))
        for values in itertools.product(*lists.values())
    ]


def _plan(model: Model, deployment: Deployment) -> KvPlan:
    if deployment.kv_dtype is None:
        raise UsageError(f"{model.name} names no known dtype or torch_dtype; give --kv-dtype, such as bf16")
    block_bytes, batch = model.shape(deployment, DTYPE_BYTES[deployment.kv_dtype])
    if block_bytes * batch > MAX_SIZE_BYTES:
        raise UsageError(f"the cache is over the limit of {format_size(MAX_SIZE_BYTES)}; lower --tokens or --requests")
    return KvPlan(
        block_bytes=block_bytes,
        batch=batch,
        total_bytes=block_bytes * batch,
        model=model.name,
        attention=model.attention,
        layers=model.layers,
        **structs.asdict(deployment),
    )

"""Reads kvbench's two YAML files, and follows its formulas, oddities included, so that the numbers compare."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from xferbench.errors import UsageError, suggestion
from xferbench.kinds.kv.document import Document, count, read_yaml
from xferbench.kinds.kv.dtypes import dtype, value_bytes
from xferbench.kinds.kv.options import access_pattern
from xferbench.kinds.kv.plan import BlockGroup, Deployment, RankPair, RankTransfers
from xferbench.present.text import printable

_FAMILIES = ("llama3.1", "qwen3", "gpt_oss", "deepseek_r1")
_KEYS = {
    "strategy": ("tp_size", "pp_size", "model_quant_mode", "kvcache_quant_mode"),
    "runtime": ("isl", "osl", "num_requests"),
    "system": ("page_size", "access_pattern", "hardware", "backend", "source", "destination"),
}


@dataclass(frozen=True, kw_only=True)
class KvbenchModel:
    name: str
    attention: Literal["MLA", "GQA"]
    layers: int
    token_values: int  # the values that one layer caches for one token, summed over all ranks
    defaults: Deployment
    warnings: tuple[str, ...]
    follows: str = "kvbench"

    def rank_transfers(self, deployment: Deployment) -> RankTransfers:
        if deployment.decode_tp:
            raise UsageError("kvbench's formulas know no heads; for unequal sides use the model's config.json")
        token_bytes = self.token_values * value_bytes(deployment.kv_dtype, "kvbench's formulas")
        tp, pp, page_size = deployment.tp, deployment.pp, deployment.page_size
        by_stage = deployment.access_pattern == "block"
        if self.attention == "MLA":
            block_bytes = token_bytes * (math.ceil(self.layers / pp) if by_stage else 1) * page_size // tp
        else:
            block_bytes = (token_bytes // tp * self.layers // pp if by_stage else token_bytes // tp) * page_size
        if not block_bytes:
            raise UsageError(f"tp {tp} and pp {pp} leave a block of {self.name} no bytes")
        request_bytes = token_bytes * self.layers * deployment.tokens
        blocks = BlockGroup(block_bytes, math.ceil(request_bytes / block_bytes * deployment.requests))
        return RankTransfers((RankPair(0, 0, (blocks,)),), request_bytes, shrinks_with_tp=False)


def read_model(model_path: Path, config_path: Path | None) -> KvbenchModel:
    model = read_yaml(model_path, "kvbench model")
    config = read_yaml(config_path, "kvbench config") if config_path else Document({}, "kvbench config")
    if model.find(*_KEYS):
        raise model.error("this is a config, which goes to --model-config")
    if config_path and not config.find(*_KEYS):
        raise config.error(f"it has none of the sections {', '.join(_KEYS)}")
    name = model.need(str, "model_name", "model")
    family = next((family for family in _FAMILIES if _letters(family) in _letters(name)), None)
    if family is None:
        raise model.error(f"the name {name!r} holds none of {', '.join(_FAMILIES)}; use the model's config.json")

    strategy, runtime, system = map(config.section, _KEYS)
    weights, cache = (strategy.get(dtype, key) or "fp8" for key in ("model_quant_mode", "kvcache_quant_mode"))
    is_latent, warnings = family == "deepseek_r1", _unknown_keys(config)
    if weights != cache and not is_latent:
        warnings.append(f"as in kvbench, the cache has the type of model_quant_mode ({weights}); see --kv-dtype")
    return KvbenchModel(
        name=printable(name),
        attention="MLA" if is_latent else "GQA",
        layers=model.need(count, "num_layers"),
        token_values=_token_values(model, family),
        defaults=Deployment(
            tokens=runtime.get(count, "isl") or 1,
            requests=runtime.get(count, "num_requests") or 1,
            page_size=system.get(count, "page_size") or 1,
            tp=strategy.get(count, "tp_size") or 1,
            pp=strategy.get(count, "pp_size") or 1,
            kv_dtype=cache if is_latent else weights,
            access_pattern=system.get(access_pattern, "access_pattern") or "layer",
        ),
        warnings=tuple(warnings),
    )


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _token_values(model: Document, family: str) -> int:
    if family == "deepseek_r1":
        return model.need(count, "rope_mla_dimension") + model.need(count, "mla_latent_vector_dimension")
    head_values = 2 * model.need(count, "query_head_dimension")
    if family == "llama3.1":
        return (
            head_values * model.need(count, "num_query_heads_with_mha") // model.need(count, "gqa_num_queries_in_group")
        )
    return head_values * model.need(count, "num_kv_heads")


def _unknown_keys(config: Document) -> list[str]:
    """Returns a warning for each unknown key. They are not errors, because kvbench's own examples have some."""
    parts: list[tuple[Document, Any]] = [(config, _KEYS), *((config.section(name), _KEYS[name]) for name in _KEYS)]
    return [
        f"{part.where}: the unknown key {key!r} is ignored{suggestion(key, known)}"
        for part, known in parts
        for key in part.values
        if key not in known
    ]

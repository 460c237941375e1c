"""Reads the shape of a model's KV cache from its Hugging Face config.json."""

import contextlib
import functools
import os
import re
import reprlib
from collections import Counter
from pathlib import Path

from xferbench.errors import UsageError
from xferbench.kinds.kv import families, layer_kinds, vllm_layout
from xferbench.kinds.kv.document import Document, count, integer_between, read_json
from xferbench.kinds.kv.dtypes import dtype
from xferbench.kinds.kv.hub import find_config
from xferbench.kinds.kv.layers import (
    SIZE_KEYS,
    WIDTH_SPELLINGS,
    check_listed_sizes,
    describe_attention,
    groups_of,
    names_kv_heads,
)
from xferbench.kinds.kv.options import CONFIG_FILE, QUANTISATION_FILE
from xferbench.kinds.kv.paged_cache import AttentionSpan, CachePart, PagedCache
from xferbench.kinds.kv.plan import Deployment
from xferbench.present.text import counted, printable
from xferbench.settings import word

MAX_LAYERS = 4096
_MAX_NESTING = 4

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def read_model(model: str, has_given_dtype: bool = False) -> PagedCache:
    """Returns the layout of the model's cache. With `has_given_dtype` the config's own data type is not read."""
    path = find_config(model)
    configs = _nested_configs(read_json(path, "model config"))
    config, name = configs[0], printable(_name(path))
    _refuse_unsupported(configs)
    _refuse_unknown_sections(config)
    config = _as_vllm_reads(config)
    layers = _layer_count(config)
    check_listed_sizes(config, layers)
    if len(configs) > 1 and config.family not in families.DEFAULT_SIZES and not names_kv_heads(config):
        raise config.error("num_key_value_heads is missing, and its default for this model type is not known; add it")
    kv_dtype, note = ("bf16", None) if has_given_dtype else _dtype(configs, path)
    attention, defaults = describe_attention(config, layers), Deployment(kv_dtype=kv_dtype)
    if config.family in families.COMPRESSED:
        defaults, note = Deployment(kv_dtype="fp8"), None
    else:
        attention += _describe_other_layers(config, layers)
    if config.find("dsa_config") and not has_given_dtype and kv_dtype != "fp8":
        note = f"is planned in {kv_dtype}, but vLLM serves it in FP8 unless told otherwise"
    return PagedCache(
        name=name,
        attention=attention,
        layers=layers,
        groups=functools.cache(functools.partial(groups_of, config, layers)),
        defaults=defaults,
        follows=vllm_layout.NAME,
        served_page_size=functools.partial(vllm_layout.page_size, config),
        packed=vllm_layout.packed_rows if config.family in families.COMPRESSED else None,
        warnings=(f"{name} {note}; see --kv-dtype",) if note else (),
    )


def sized_model(model: str | None, token_bytes: int) -> PagedCache:
    """Returns a cache of `token_bytes` a token in equal layers. Only the model's name and layer count are read."""
    name, layers = "model", 1
    if model is not None:
        path = find_config(model)
        name, config = printable(_name(path)), _nested_configs(read_json(path, "model config"))[0]
        with contextlib.suppress(UsageError):
            layers = _layer_count(config)
    notes: tuple[str, ...] = ()
    if token_bytes % layers:
        notes, layers = (f"{layers} layers do not divide --bytes-per-token, so a block is a page of all layers",), 1
    part = CachePart(name="cache", heads=token_bytes // layers, head_bytes=1, head_text="1 B", unit="bytes a token")
    return PagedCache(
        name=name,
        attention=f"{token_bytes} bytes a token, as given",
        layers=layers,
        groups=lambda _: {part: list(range(layers))},
        defaults=Deployment(kv_dtype="given"),
        follows="--bytes-per-token",
        warnings=notes,
    )


def _name(path: Path) -> str:
    if path.name.lower() != CONFIG_FILE:
        return path.stem
    folder = Path(os.path.abspath(path)).parent
    if folder.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parents[1].name.rpartition("--")[2]
    return folder.name or path.stem


def _nested_configs(outermost: Document) -> list[Document]:
    """Returns the language model's own config, followed by the configs that enclose it, innermost first."""
    configs = [outermost]
    while key := configs[0].find(*_TEXT_CONFIGS):
        if len(configs) > _MAX_NESTING:
            raise outermost.error(f"text configs are nested more than {_MAX_NESTING} deep")
        inner = configs[0].section(key)
        outer = configs[0].family
        if not inner.family and outer in families.STUDIED:
            inner = inner.changed({"model_type": f"{outer}_text" if f"{outer}_text" in families.STUDIED else outer})
        elif not inner.family and outer == "deepseek_vl_v2":
            inner = inner.changed({"model_type": "deepseek_v2"})
        configs.insert(0, inner)
    return configs


def _refuse_unsupported(configs: list[Document]) -> None:
    text = configs[0]
    if text.family in families.STUDIED:
        return
    for config in configs:
        if re.search(r"ForMaskedLM|BertModel", str(config.values.get("architectures"))):
            raise config.error("it is an encoder, which keeps no KV cache")
        signs = [*(key for key, value in config.values.items() if value), config.family]
        for why, pattern in families.UNSUPPORTED.items():
            if sign := next((sign for sign in signs if re.fullmatch(pattern, sign)), None):
                raise config.unsupported(f"{why} ({sign})")
    if text.family in families.PLAIN:
        return
    for key, value in text.values.items():
        is_understood = key in (*SIZE_KEYS, *layer_kinds.WINDOW_KEYS) or re.fullmatch(families.HARMLESS, key)
        if value and not is_understood and re.fullmatch(families.CACHE_WORDS, key):
            raise text.unsupported(f"its key {reprlib.repr(key)} may bear on the cache, and is not understood")


def _refuse_unknown_sections(config: Document) -> None:
    """Refuses a nested key that sounds like a cache, at any depth of a section that is not read."""
    read = (*families.READ_SECTIONS, *families.FAMILY_SECTIONS.get(config.family, ()))
    waiting = [(key, key, value) for key, value in config.values.items() if isinstance(value, dict) and key not in read]
    for section, key, value in waiting:
        if not value or re.fullmatch(f"{families.HARMLESS}|{families.HARMLESS_SECTIONS}", key):
            continue
        if re.fullmatch(families.CACHE_WORDS, key):
            place = reprlib.repr(key) + ("" if key == section else f" in {reprlib.repr(section)}")
            raise config.unsupported(f"its key {place} may bear on the cache, and is not understood")
        if isinstance(value, dict):
            waiting += [(section, *item) for item in Document(value, config.where).values.items()]


def _as_vllm_reads(config: Document) -> Document:
    """Returns the config with its class's defaults, and without the sizes that vLLM does not use."""
    defaults = zip((_LAYERS, *WIDTH_SPELLINGS), families.DEFAULT_SIZES.get(config.family, ()), strict=False)
    sizes = {spellings[0]: size for spellings, size in defaults if not config.find(*spellings)}
    config = config.changed(sizes | families.IMPLIED.get(config.family, {}) | config.values)
    zeros = {key for key, value in config.values.items() if str(value) in ("0", "0.0")}
    config = config.changed(dict.fromkeys(zeros & {*SIZE_KEYS, "v_head_dim", "kv_lora_rank"}))
    if zeros >= {"qk_nope_head_dim", "qk_rope_head_dim"}:  # DeepSeek's way to ask for plain attention
        return config.changed({"kv_lora_rank": None})
    if config.family == "minicpm3":  # vLLM expands its latent to every head, and pads V to the size of K
        head_size = config.need(count, "qk_nope_head_dim") + config.need(count, "qk_rope_head_dim")
        return config.changed(dict.fromkeys((*SIZE_KEYS, "v_head_dim", "kv_lora_rank")) | {"head_dim": head_size})
    if config.find("kv_lora_rank") and config.family not in families.LATENT:
        raise config.unsupported("it is not known whether its latent (kv_lora_rank) is cached, or every head")
    return config


def _layer_count(config: Document) -> int:
    # Only nemotron_h's list of layers gives their count. Other families' lists may include draft layers.
    if config.family == "nemotron_h" and not config.find(*_LAYERS) and (key := config.find(*layer_kinds.LIST_KEYS)):
        config = config.changed({_LAYERS[0]: len(config.entries(str, key))})
    return config.need(integer_between(1, MAX_LAYERS), *_LAYERS)


def _describe_other_layers(config: Document, layers: int) -> str:
    text = ""
    for kind, number in Counter(layer_kinds.kinds_of(config, layers)).items():
        if not isinstance(kind, AttentionSpan):
            text += f", {counted(number, 'layer')} with {'a state' if kind == layer_kinds.STATE else 'no cache'}"
        elif kind.kind in ("sliding", "chunked"):
            text += f", {counted(number, 'layer')} {kind.kind} at {kind.tokens}"
    return text


def _dtype(configs: list[Document], path: Path) -> tuple[str, str | None]:
    """Returns the cache's data type, and a note if it was assumed. Quantised weights alone do not change it."""
    schemes = [
        config.section(key) for config in reversed(configs) for key in ("quantization_config", "compression_config")
    ]
    if path.name.lower() == CONFIG_FILE and os.path.exists(beside := path.with_name(QUANTISATION_FILE)):
        schemes.append(read_json(beside, "quantisation config"))
    for scheme in schemes:
        if declared := _declared_dtype(scheme.section("quantization")) or _declared_dtype(scheme):
            return declared, None
    for config in reversed(configs):
        with contextlib.suppress(UsageError):
            if (named := config.get(dtype, "dtype", "torch_dtype")) in ("bf16", "fp16"):
                return named, None
            if named == "fp32":
                return "bf16", "is saved in float32, which vLLM serves in 16 bits, so bf16 is taken"
    return "bf16", "names no 16-bit dtype, so bf16 is taken, as vLLM serves such a model"


def _declared_dtype(quantisation: Document) -> str | None:
    for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
        if isinstance(value := quantisation.values.get(key), dict):
            scheme = quantisation.section(key)
            bits, is_integer = scheme.get(integer_between(1, 64), "num_bits"), word(scheme.get(str, "type")) == "int"
            value = {(8, False): "fp8", (8, True): "int8", (4, False): "nvfp4"}.get((bits or 0, is_integer), value)
        if value and word(value) != "none":
            try:
                return dtype(value)
            except UsageError:
                raise quantisation.error(f"{key} {reprlib.repr(value)} is not understood; give --kv-dtype") from None
    return None

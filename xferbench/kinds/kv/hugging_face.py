"""Reads the shape of a model's KV cache from its Hugging Face config.json."""

import contextlib
import os
import re
import reprlib
from collections import Counter
from pathlib import Path

from xferbench.errors import UsageError
from xferbench.kinds.kv import families
from xferbench.kinds.kv.document import MAX_COUNT, Document, count, read_json, whole
from xferbench.kinds.kv.options import dtype
from xferbench.kinds.kv.paged_cache import PagedCache, Reach
from xferbench.kinds.kv.plan import Deployment
from xferbench.present.text import printable
from xferbench.settings import flag

MAX_LAYERS = 4096
_MAX_NESTING = 4
FILE_NAME = "config.json"

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KV_HEADS = (
    "num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num", "num_query_groups",
    "num_attention_groups",
)  # fmt: skip
_HEAD_SIZE = ("head_dim", "kv_channels", "attention_head_dim", "head_size")
_WINDOW = ("sliding_window", "sliding_window_size", "window_size")
_FULL_LAYERS, _SLIDING_LAYERS = ("full_attention", "attention", "global"), ("sliding_attention", "local")

_count_or_zero = whole(0, MAX_COUNT)


def read_model(path: Path) -> PagedCache:
    if os.path.isdir(path):
        path /= FILE_NAME
    elif not os.path.exists(path) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(path)) and path.suffix != ".json":
        raise UsageError(f"--model {path}: no such file or folder; for a model on the Hub, download its {FILE_NAME}")
    configs = _nested_configs(read_json(path, "model config"))
    config = configs[0]
    family = _family(config)
    _refuse_unsupported(configs)
    sizes = dict(zip(families.NESTED_SIZE_KEYS, families.NESTED_SIZES.get(family, ()), strict=False))
    config.values = (sizes if len(configs) > 1 else {}) | families.IMPLIED.get(family, {}) | config.values
    reaches = _reaches(config, config.need(whole(1, MAX_LAYERS), *_LAYERS))
    attention, kv_heads, head_values = _attention(config, may_be_sparse=len(configs) > 1 and not sizes)
    limited = Counter(reach for reach in reaches if reach.kind in ("sliding", "chunked"))
    return PagedCache(
        name=printable(_name(path)),
        attention=attention + "".join(f", {n} layers {reach.kind} at {reach.tokens}" for reach, n in limited.items()),
        kv_heads=kv_heads,
        head_values=head_values,
        reaches=reaches,
        defaults=Deployment(kv_dtype=next(filter(None, map(_dtype, reversed(configs))), None)),
    )


def _name(path: Path) -> str:
    if path.name.lower() != FILE_NAME:
        return path.stem
    folder = Path(os.path.abspath(path)).parent
    if folder.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parents[1].name.rpartition("--")[2]
    return folder.name or path.stem


def _family(config: Document) -> str:
    return (config.get(str, "model_type") or "").strip().lower()


def _nested_configs(outermost: Document) -> list[Document]:
    """The language model's config first, then those around it."""
    configs = [outermost]
    while key := configs[0].find(*_TEXT_CONFIGS):
        if len(configs) > _MAX_NESTING:
            raise outermost.error(f"text configs are nested more than {_MAX_NESTING} deep")
        configs.insert(0, configs[0].section(key))
    return configs


def _refuse_unsupported(configs: list[Document]) -> None:
    for config in configs:
        if re.search(r"ForMaskedLM|BertModel", str(config.values.get("architectures"))):
            raise _unsupported(config, "it is an encoder, which keeps no KV cache")
        signs = [*(key for key, value in config.values.items() if value), _family(config)]
        for why, pattern in families.UNSUPPORTED.items():
            if sign := next((sign for sign in signs if re.fullmatch(pattern, sign)), None):
                raise _unsupported(config, f"{why} ({sign})")


def _unsupported(config: Document, why: str) -> UsageError:
    return config.error(f"{_family(config) or 'this model'} is not supported: {why}")


def _dtype(config: Document) -> str | None:
    """Quantised weights leave the cache in the type of the activations, unless the cache has a scheme of its own."""
    scheme = config.section("quantization_config").values.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return None if scheme.get("num_bits") != 8 else "int8" if scheme.get("type") == "int" else "fp8"
    with contextlib.suppress(UsageError):  # --kv-dtype can stand in
        return config.get(dtype, "dtype", "torch_dtype")
    return None


def _attention(config: Document, may_be_sparse: bool) -> tuple[str, int, int]:
    """Its description, the KV heads, and the values that a head keeps per token."""
    if latent := config.get(_count_or_zero, "kv_lora_rank"):
        rope = config.need(_count_or_zero, "qk_rope_head_dim")
        return f"MLA, latent {latent} + {rope}", 1, latent + rope
    heads = config.need(count, *_HEADS)
    kv_heads = _kv_heads(config, heads)
    if kv_heads is None and may_be_sparse:
        raise config.error(f"{_KV_HEADS[0]} is missing, and its default for this model type is not known; add it")
    kv_heads = kv_heads or heads
    if heads % kv_heads:
        raise config.error(f"{kv_heads} KV heads do not divide {heads} attention heads")
    if (key_size := config.get(count, *_HEAD_SIZE)) is None:
        hidden = config.need(count, *_HIDDEN)
        key_size, rest = divmod(hidden, heads)
        if rest:
            raise config.error(f"{heads} heads do not divide the hidden size {hidden}, and head_dim is missing")
    value_size = config.get(count, "v_head_dim") or key_size
    kind = "MHA" if kv_heads == heads else "MQA" if kv_heads == 1 else "GQA"
    size = f"{key_size}" if value_size == key_size else f"{key_size} (V: {value_size})"
    return f"{kind}, {kv_heads} KV head{'s' * (kv_heads > 1)} of {size}", kv_heads, key_size + value_size


def _kv_heads(config: Document, heads: int) -> int | None:
    # Falcon and GPT-BigCode. Falcon-7B also has a num_kv_heads, which it ignores.
    if config.get(flag, "multi_query") and not (
        config.get(flag, "new_decoder_architecture") or config.find("n_head_kv")
    ):
        return 1
    if config.get(flag, "multi_query_attention") is False:  # ChatGLM
        return heads
    attention = config.section("attn_config")  # MPT and DBRX
    if attention.values.get("attn_type") == "multiquery_attention":
        return 1
    return attention.get(count, "kv_n_heads") or config.get(count, *_KV_HEADS)


def _reaches(config: Document, layers: int) -> tuple[Reach, ...]:
    if key := config.find("layer_types", "attention_layers"):
        return tuple(_listed_reach(config, str(kind)) for kind in _per_layer(config, key, layers))
    if chunk := config.get(count, "attention_chunk_size"):  # Llama 4, whose list holds 1 for a layer *with* RoPE
        period = config.get(count, "no_rope_layer_interval") or 4
        is_listed = config.values.get("no_rope_layers")
        chunked = _per_layer(config, "no_rope_layers", layers) if is_listed else _all_but_each(period, layers)
        return tuple(Reach("chunked", chunk) if each else Reach() for each in chunked)
    if (window := _window(config)) is None:
        return (Reach(),) * layers
    if (sliding := _sliding_layers(config, layers)) is None:
        return (Reach("unclear", window),) * layers
    return tuple(Reach("sliding", window) if each else Reach() for each in sliding)


def _window(config: Document) -> int | None:
    if config.get(flag, "use_sliding_window") is False:
        return None
    window = config.get(whole(-1, MAX_COUNT), *_WINDOW)
    return window if window and window > 0 else None


def _sliding_layers(config: Document, layers: int) -> list[bool] | None:
    pattern = config.get(str, "sliding_window_pattern")
    if pattern and set(pattern) <= {"L", "G"}:
        return [pattern[layer % len(pattern)] == "L" for layer in range(layers)]
    if pattern:
        return _all_but_each(config.need(count, "sliding_window_pattern"), layers)
    if _family(config) in families.LATER_LAYERS_SLIDE:
        return [layer >= config.need(_count_or_zero, "max_window_layers") for layer in range(layers)]
    return [True] * layers if _family(config) in families.ALL_LAYERS_SLIDE else None


def _all_but_each(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


def _per_layer(config: Document, key: str, layers: int) -> list[object]:
    entries = config.values[key]
    if not isinstance(entries, list) or len(entries) != layers:
        raise config.error(f"{key} must list one entry for each of the {layers} layers")
    return entries


def _listed_reach(config: Document, kind: str) -> Reach:
    if kind in _FULL_LAYERS:
        return Reach()
    if kind in _SLIDING_LAYERS:
        return Reach("sliding", config.need(count, *_WINDOW))
    if kind == "chunked_attention":
        return Reach("chunked", config.need(count, "attention_chunk_size"))
    raise _unsupported(config, f"it is a hybrid model with {reprlib.repr(kind)} layers")

"""Which of a model's layers attend, and how far back; which keep a state; and which keep nothing."""

import reprlib
from typing import Literal

from xferbench.kinds.kv import families
from xferbench.kinds.kv.document import MAX_COUNT, Document, count, count_or_zero, switch, whole
from xferbench.kinds.kv.paged_cache import Reach
from xferbench.settings import Parser, T, flag

LayerKind = Reach | Literal["state", "nothing"]
STATE: LayerKind = "state"
NOTHING: LayerKind = "nothing"

WINDOW_KEYS = ("sliding_window", "sliding_window_size", "window_size")
LIST_KEYS = ("layers_block_type", "hybrid_override_pattern", "layer_types", "attention_layers")
INDEXED_LAYERS = ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_FULL_LAYERS, _SLIDING_LAYERS = ("full_attention", "attention", "global"), ("sliding_attention", "local")
_GATED_DELTA_LAYERS: dict[str, LayerKind] = {"linear_attention": STATE}
_OWN_NAMES: dict[str, dict[str, LayerKind]] = {
    "nemotron_h": {"*": Reach(), "M": STATE, "mamba": STATE, "linear_attention": STATE}
    | dict.fromkeys(("-", "E", "mlp", "moe"), NOTHING),
    "kimi_linear": _GATED_DELTA_LAYERS,
    **dict.fromkeys(families.GATED_DELTA, _GATED_DELTA_LAYERS),
    **dict.fromkeys((*families.INDEXED_LATENT, *families.INDEXED_HEADS), dict.fromkeys(INDEXED_LAYERS, Reach())),
}


def kinds_of(config: Document, layers: int) -> list[LayerKind]:
    own = layers - (config.get(whole(0, layers - 1), "num_kv_shared_layers") or 0)  # the rest read earlier layers'
    kinds = _kinds(config, layers)
    if config.family in families.GEMMA_4:
        kinds[-1] = Reach()  # whatever the config lists
    return kinds[:own] + [NOTHING] * (layers - own)


def _kinds(config: Document, layers: int) -> list[LayerKind]:
    if key := config.find(*LIST_KEYS):
        return [_listed_kind(config, name) for name in per_layer(config, key, layers, str)]
    if config.family in families.GATED_DELTA:
        period = config.get(count, "full_attention_interval") or 4
        return [STATE if each else Reach() for each in _all_but_each(period, layers)]
    if config.family == "kimi_linear":
        numbers = config.section("linear_attn_config").entries(count, "kda_layers")  # from 1
        return [STATE if layer + 1 in numbers else Reach() for layer in range(layers)]
    if config.find("block_configs"):
        return [_block_kind(config.item("block_configs", layer).section("attention")) for layer in range(layers)]
    if config.find("attn_type_list") and set(per_layer(config, "attn_type_list", layers, count_or_zero)) != {1}:
        raise config.error("attn_type_list: only 1, full attention, is understood; give --bytes-per-token")
    return list(_reaches(config, layers))


def _block_kind(attention: Document) -> LayerKind:
    if attention.get(flag, "no_op") or attention.get(flag, "replace_with_linear"):
        return NOTHING
    if key := attention.find("window_length", "num_sink_tokens"):
        raise attention.error(f"{key} is not understood; give --bytes-per-token")
    return Reach()


def _reaches(config: Document, layers: int) -> list[Reach]:
    if config.find("hybrid_layer_pattern"):
        sliding = _sliding(config)
        return [sliding if each else Reach() for each in per_layer(config, "hybrid_layer_pattern", layers, switch)]
    if config.family in families.MIMO:
        raise config.error("hybrid_layer_pattern is missing (and so is layer_types)")
    if chunk := config.get(count, "attention_chunk_size"):  # Llama 4, whose list holds 1 for a layer *with* RoPE
        period = config.get(count, "no_rope_layer_interval") or 4
        is_listed = config.values.get("no_rope_layers")
        chunked = per_layer(config, "no_rope_layers", layers, switch) if is_listed else _all_but_each(period, layers)
        return [Reach("chunked", chunk) if each else Reach() for each in chunked]
    if config.get(flag, "use_sliding_window") is False:
        return [Reach()] * layers
    if isinstance(config.values.get("sliding_window"), list):
        windows = config.entries(lambda value: count_or_zero(value or 0), "sliding_window")
        if not windows or layers % len(windows):
            raise config.error(f"sliding_window must list a number of windows that divides the {layers} layers")
        return [Reach("sliding", each) if each else Reach() for each in windows] * (layers // len(windows))
    window = config.get(whole(-1, MAX_COUNT), *WINDOW_KEYS)
    if not window or window < 0:
        return [Reach()] * layers
    if (are_sliding := _sliding_layers(config, layers)) is None:
        return [Reach("unclear", window)] * layers
    return [Reach("sliding", window) if each else Reach() for each in are_sliding]


def _sliding(config: Document) -> Reach:
    # vLLM reads MiMo's sliding_window_size, beside which transformers saves a sliding_window of one more.
    is_mimo = config.family in families.MIMO
    return Reach("sliding", (is_mimo and config.get(count, "sliding_window_size")) or config.need(count, *WINDOW_KEYS))


def _sliding_layers(config: Document, layers: int) -> list[bool] | None:
    pattern = config.get(str, "sliding_window_pattern")
    if pattern and set(pattern) <= {"L", "G"}:
        return [pattern[layer % len(pattern)] == "L" for layer in range(layers)]
    if pattern:
        return _all_but_each(config.need(count, "sliding_window_pattern"), layers)
    if config.family in families.LATER_LAYERS_SLIDE:
        return [layer >= config.need(count_or_zero, "max_window_layers") for layer in range(layers)]
    return [True] * layers if config.family in families.ALL_LAYERS_SLIDE else None


def _all_but_each(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


def per_layer(config: Document, key: str, layers: int, parse: Parser[T]) -> list[T]:
    """A list may go on with the draft layers, which only speculative decoding runs."""
    entries = config.entries(parse, key)
    if not layers <= len(entries) <= layers + (config.get(count_or_zero, *_DRAFT_LAYERS) or 0):
        raise config.error(f"{key} must list one entry for each of the {layers} layers")
    return entries[:layers]


def _listed_kind(config: Document, name: str) -> LayerKind:
    if name in _FULL_LAYERS:
        return Reach()
    if name in _SLIDING_LAYERS:
        return _sliding(config)
    if name == "chunked_attention":
        return Reach("chunked", config.need(count, "attention_chunk_size"))
    if kind := _OWN_NAMES.get(config.family, {}).get(name):
        return kind
    raise config.unsupported(f"it is a hybrid model with {reprlib.repr(name)} layers")

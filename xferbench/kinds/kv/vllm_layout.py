"""Follows how vLLM lays a cache out: the page sizes that it forces, and the layers that it packs into one block."""

import math
from collections import Counter

from xferbench.kinds.kv import families
from xferbench.kinds.kv.document import Document
from xferbench.kinds.kv.layers import has_indexed_latent
from xferbench.kinds.kv.paged_cache import CachePart, Groups, LayerCounts
from xferbench.kinds.kv.plan import Deployment
from xferbench.results.grouping import grouped
from xferbench.units import round_up

NAME = "vLLM 0.35"
_HYBRID_MULTIPLE, _HYBRID_LATENT_MULTIPLE = 16, 128
_KIMI_REFERENCE_TP = 16


def page_size(config: Document, groups: Groups, deployment: Deployment) -> int:
    """Returns the tokens in a page that vLLM takes when it is asked for the deployment's."""
    asked = round_up(deployment.page_size, _kernel_page_size(config))
    if not any(part.states for part in groups) or all(part.states for part in groups):
        return asked
    sides = deployment.prefill_tp or deployment.tp, deployment.decode_tp or deployment.tp
    return max(_hybrid_page_size(config, groups, asked, tp) for tp in sides)


def _kernel_page_size(config: Document) -> int:
    """Returns the number of tokens of which a sparse-attention kernel needs a multiple in a page, or else 1."""
    if config.family in families.COMPRESSED:
        return 256
    if config.family in families.INDEXED_HEADS:
        return 128
    return 64 if has_indexed_latent(config) else 1


def _hybrid_page_size(config: Document, groups: Groups, asked: int, tp: int) -> int:
    """Returns the page size from which one layer's page holds one layer's state, since both share a pool."""
    rank_bytes = {part: part.page_bytes(len(part.heads_of_rank(0, tp)), 1) for part in groups}
    state_bytes = sum(part.states * size for part, size in rank_bytes.items())
    token_bytes = sum(size for part, size in rank_bytes.items() if not part.states)
    if config.find("dsa_config"):  # here the pages of all attention layers together hold several states
        attending, recurrent = (max(len(groups[p]) for p in groups if bool(p.states) == kind) for kind in (False, True))
        states = math.ceil(recurrent / math.ceil(recurrent / attending))
        multiple = _kernel_page_size(config) * math.lcm(_KIMI_REFERENCE_TP, tp) // tp
        return max(asked, round_up(math.ceil(states * state_bytes / (attending * token_bytes)), multiple))
    least = _HYBRID_LATENT_MULTIPLE if config.find("kv_lora_rank") else _HYBRID_MULTIPLE
    return round_up(round_up(math.ceil(state_bytes / token_bytes), max(asked, least)), _HYBRID_MULTIPLE)


def packed_rows(layer_counts: LayerCounts, page_tokens: int) -> LayerCounts:
    """Returns the cache as rows, each holding one page of a group of layers, with the number of such groups.

    Layers with the same span and page size share a block table, and are split into groups of about equal numbers of
    layers. Every row is as long as the longest group needs, and moves whole.
    """
    tables = grouped(layer_counts, lambda part: (part.span, part.page_tokens or page_tokens))
    layers_by_size = {table: Counter[int]() for table in tables}
    for table, parts in tables.items():
        for part in parts:
            layers_by_size[table][part.page_bytes(1, page_tokens)] += layer_counts[part]
    # Only a table with equally many layers of each page size can be split, and one of several sizes sets the minimum.
    repeats = {table: max(sizes.values()) for table, sizes in layers_by_size.items() if len({*sizes.values()}) == 1}
    groups = dict.fromkeys(tables, 1)
    if fewest := max((number for table, number in repeats.items() if len(layers_by_size[table]) > 1), default=0):
        candidates = range(max(repeats.values()), fewest - 1, -1)
        per_group = min(candidates, key=lambda size: sum(-number % size for number in repeats.values()))
        groups |= {table: math.ceil(number / per_group) for table, number in repeats.items()}
    rows = [{size: math.ceil(n / groups[table]) for size, n in layers_by_size[table].items()} for table in tables]
    longest = max(rows, key=_row_bytes)
    return {
        CachePart(
            name=" + ".join(part.name for part in parts),
            head_bytes=_row_bytes(longest),
            head_text=" + ".join(f"{layers} x {size} B" for size, layers in longest.items()),
            span=span,
            tokens_per_entry=tokens,
            page_tokens=tokens,
            is_packed=True,
        ): groups[span, tokens]
        for (span, tokens), parts in tables.items()
    }


def _row_bytes(layers_by_size: dict[int, int]) -> int:
    return sum(size * layers for size, layers in layers_by_size.items())

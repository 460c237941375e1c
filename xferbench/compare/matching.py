"""Which case of the base stands against which new one."""

from collections.abc import Collection, Sequence

from xferbench.compare.side import Case
from xferbench.errors import unknown_choice
from xferbench.results import nixlbench_table
from xferbench.settings import word

Pair = tuple[Case | None, Case | None]

# nixlbench has other backends and does not print its devices. Its cache is always hot, which the output then shows.
_NOT_IN_TABLES = ("backend", "engine", "cache", "initiator_device", "target_device")
_ONLY_IN_BANNERS = ("op", "initiator_seg", "target_seg", "scheme", "threads", "depth", "renew")
_OPTION_FIELDS = {
    "op_type": "op",
    "initiator_seg_type": "initiator_seg",
    "target_seg_type": "target_seg",
    "block_size": "block_bytes",
    "batch_size": "batch",
    "num_threads": "threads",
    "pipeline_depth": "depth",
}


def field_name(name: str) -> str:
    """A point's field, from its own name or from that of the option that sets it."""
    name = word(name).lstrip("-").replace("-", "_")
    return _OPTION_FIELDS.get(name, name)


def match(base: Sequence[Case], new: Sequence[Case], ignore: Collection[str] = ()) -> list[Pair]:
    """Every case at least once, in the order of `new`; None stands for a missing partner."""
    cases = [*base, *new]
    fields = dict.fromkeys(name for case in cases for name in case.view.identity)
    ignored = set(map(field_name, ignore))
    if unknown := sorted(ignored - set(fields)):
        raise unknown_choice("field to ignore", unknown[0], fields)
    base_by_key: dict[frozenset[str], dict[tuple[object, ...], list[Case]]] = {}

    def partners_of(case: Case, without: set[str], tables_only: bool = False) -> list[Case]:
        loose = frozenset(without)
        if loose not in base_by_key:
            base_by_key[loose] = {}
            for other in base:
                base_by_key[loose].setdefault(_key(other, loose), []).append(other)
        found = base_by_key[loose].get(_key(case, loose), [])
        return [other for other in found if not tables_only or _unstated(case) | _unstated(other) | ignored == loose]

    pairs: list[Pair] = []
    for case in new:
        partners = (
            partners_of(case, set())
            or partners_of(case, ignored)
            or partners_of(case, ignored | {*_NOT_IN_TABLES}, tables_only=True)
            or partners_of(case, ignored | {*_NOT_IN_TABLES, *_ONLY_IN_BANNERS}, tables_only=True)
        )
        pairs += [(partner, case) for partner in partners] or [(None, case)]
    matched = {partner for partner, _ in pairs}
    return pairs + [(case, None) for case in base if case not in matched]


def _unstated(case: Case) -> set[str]:
    if not case.from_table:
        return set()
    return {*_NOT_IN_TABLES, *(_ONLY_IN_BANNERS if case.points[0].op == nixlbench_table.UNKNOWN else ())}


def _key(case: Case, without: frozenset[str]) -> tuple[object, ...]:
    return (case.kind, *(value for name, value in case.identity.items() if name not in without))

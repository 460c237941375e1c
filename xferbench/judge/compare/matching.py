"""Pairs the cases of BASE with those of NEW."""

import functools
from collections.abc import Collection, Sequence

from xferbench.errors import unknown_choice
from xferbench.judge.compare.pools import PooledCase
from xferbench.judge.identity import point_fields
from xferbench.results import nixlbench_table
from xferbench.results.grouping import grouped
from xferbench.results.model import SweepPoint
from xferbench.settings import word
from xferbench.sweep.options import Sweep

Pair = tuple[PooledCase | None, PooledCase | None]

# nixlbench has other backends and does not print its devices. Its cache is always hot, which the output then shows.
_NOT_IN_TABLES = ("backend", "engine", "cache", "initiator_device", "target_device")
_ONLY_IN_BANNERS = ("op", "initiator_seg", "target_seg", "scheme", "threads", "depth", "renew")


def field_name(name: str) -> str:
    """Returns the name of a point's field, given that name or the name of the option that sets the field."""
    name = word(name).lstrip("-").replace("-", "_")
    # These options set a field indirectly, so their values cannot be compared with it.
    if name.startswith(("start_", "max_")) or name in ("recreate_xfer", "reregister_mem"):
        return name
    return point_fields(Sweep, SweepPoint).get(name, name)


def match(base: Sequence[PooledCase], new: Sequence[PooledCase], ignore: Collection[str] = ()) -> list[Pair]:
    """Returns (base, new) pairs in the order of `new`. None stands for a missing partner."""
    fields = dict.fromkeys(name for case in (*base, *new) for name in (*case.identity, *case.conditions.place))
    ignored = frozenset(map(field_name, ignore))
    if unknown := sorted(ignored - set(fields)):
        raise unknown_choice("field to ignore", unknown[0], fields)
    unstated_in_base = sorted(dict.fromkeys(map(_unstated, base)), key=len)

    @functools.cache
    def base_by_key(without: frozenset[str]) -> dict[tuple[object, ...], list[PooledCase]]:
        return grouped(base, lambda case: _key(case, without))

    def alike(case: PooledCase) -> list[PooledCase]:
        for loose in (frozenset[str](), ignored):
            if found := base_by_key(loose).get(_key(case, loose)):
                return found
        found = []
        for unstated in unstated_in_base:
            loose = ignored | unstated | _unstated(case)
            found += [other for other in base_by_key(loose).get(_key(case, loose), []) if _unstated(other) == unstated]
        return found

    candidates = {case: alike(case) for case in new}
    in_same_place = {case: [c for c in found if _place(c) == _place(case)] for case, found in candidates.items()}
    taken = {partner for partners in in_same_place.values() for partner in partners}
    pairs: list[Pair] = []
    for case, found in candidates.items():
        partners = in_same_place[case] or _newest_place([c for c in found if c not in taken] or found)
        pairs += [(partner, case) for partner in partners] or [(None, case)]
    accounted_for = {partner for partner, _ in pairs}
    # If NEW ran in one place, the same case on other hosts of BASE does not count as missing.
    if len(set(map(_place, new))) == 1:
        accounted_for.update(*candidates.values())
    return pairs + [(case, None) for case in base if case not in accounted_for]


def without_absent_hosts(pairs: Sequence[Pair], hostnames: Collection[str]) -> tuple[list[Pair], list[str]]:
    """Returns the pairs without BASE's cases on hosts that are not in NEW's `hostnames`, and the absent hosts.

    A cluster of other hosts is paired up differently. So a host pair that only BASE tested is dropped too, if NEW
    tested both of its hosts in the same case.
    """
    compared_places = {_place(base) for base, new in pairs if base and new}
    unmatched = [base for base, new in pairs if base and not new]
    absent = {
        case: names
        for case in unmatched
        if (case.view.fleet or _place(case) not in compared_places)
        and (names := [name for name in case.hostnames if name not in hostnames])
    }
    left_out = set(absent)
    if absent or any(base is None for base, _ in pairs):
        covered = {key for _, new in pairs if new and new.view.fleet and new.measured for key in _host_cases(new)}
        left_out |= {case for case in unmatched if case.view.fleet and _host_cases(case) <= covered}
    kept = [(base, new) for base, new in pairs if base not in left_out]
    return kept, sorted({name for names in absent.values() for name in names})


def _host_cases(case: PooledCase) -> set[tuple[object, ...]]:
    key = _key(case, frozenset(case.view.derived_fields))
    return {(name, len(set(case.hostnames)), *key) for name in case.hostnames}


def _newest_place(cases: list[PooledCase]) -> list[PooledCase]:
    newest = max(cases, key=lambda case: case.started, default=None)
    return [case for case in cases if newest and (case.from_table or _place(case) == _place(newest))]


def _place(case: PooledCase) -> frozenset[tuple[str, object]]:
    return frozenset(case.conditions.place.items())


def _unstated(case: PooledCase) -> frozenset[str]:
    if not case.from_table:
        return frozenset()
    no_banner = case.points[0].op == nixlbench_table.UNKNOWN
    return case.conditions.unstated.union(_NOT_IN_TABLES, _ONLY_IN_BANNERS if no_banner else ())


def _key(case: PooledCase, without: frozenset[str]) -> tuple[object, ...]:
    return (case.kind, *(item for item in case.identity.items() if item[0] not in without))

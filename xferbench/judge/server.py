"""Judges the tests of `xferbench check`, and blames each slow or failed one on the smallest part that explains it."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xferbench.gpu.vendor_info import vendor_info_of
from xferbench.judge import gpus, rates
from xferbench.judge import thresholds as t
from xferbench.judge.conditions import is_disturbed
from xferbench.judge.counters import check_counters
from xferbench.judge.gpu_compute import check_own_gemm, clocks_remedy
from xferbench.judge.gpu_links import SWITCH_REMEDY
from xferbench.judge.parts import devices_below, gpu_part, host_name, host_part, nic_part, pcie_switch_part
from xferbench.judge.result_index import ResultIndex
from xferbench.judge.speed import GPUDIRECT_REMEDY, REMEDIES, SLOW
from xferbench.judge.topology import numa_crossing
from xferbench.judge.verdict import Evidence, Part, Status
from xferbench.results.link_limits import find_port
from xferbench.results.model import CheckPoint
from xferbench.results.rails import rail_ports_of, rails_of, shares_switch
from xferbench.system.facts import Gpu, Host, Port
from xferbench.system.pcie import link_gb_s
from xferbench.wording import format_number

_AT_ONCE = ("H2D at once", "D2H at once")
_THROUGH_UPLINKS = ("H2D", "D2H", "NIC loopback")
_BETWEEN_TWO = ("P2P", "NIC to NIC")
_BROKEN = "failed-test", "a part hung, reported an error or delivered wrong bytes"
_SHARED = "another job may share its uplink or the host's memory"
_CABLE_REMEDY = "check the cable, the optics and the switch port, and look for other traffic on the fabric"
_BROKEN_REMEDY = "look for its lines in `dmesg`; reset it or reboot, and have it replaced if it fails again"


@dataclass(frozen=True)
class _Shortfall:
    """A test that was slow or failed, before a part is blamed for it."""

    point: CheckPoint
    status: Status
    seen: str
    blocks_pass: bool = True


def are_alike(one: CheckPoint, other: CheckPoint) -> bool:
    """Whether two points should be equally fast. That does not hold for GPU pairs over PCIe, whose distances differ."""
    is_comparable = one.test not in _AT_ONCE and (one.test != "P2P" or one.limit_kind == "nvlink")
    return is_comparable and (one.test, one.limit_path, one.threads) == (other.test, other.limit_path, other.threads)


def gpu_models(host: Host, point: CheckPoint) -> tuple[str, ...]:
    return tuple(gpu.name for index in point.gpus for gpu in host.gpus if gpu.index == index)


def broken_devices(points: Sequence[CheckPoint]) -> set[int | str]:
    """Returns the GPUs and NICs that failed a single-device test, or with two partners. They get no more tests."""
    partners: dict[int | str, set[int | str]] = defaultdict(set)
    for point in points:
        if point.status == "failed" and point.fault and point.test != "GPUDirect":
            devices: set[int | str] = {*point.gpus, *point.nics}
            for device in devices:
                partners[device] |= devices
    return {device for device, met in partners.items() if len(met) != 2}


def worth_repeating(host: Host, points: Sequence[CheckPoint]) -> list[int]:
    """Returns the indices of the points that were slow, and that could be measured alone."""
    return [
        index
        for index, point in enumerate(points)
        if point.speed and point.test not in _AT_ONCE and not (point.fault or point.wrong_elements)
        and (_shortfall(host, point, points) or any(e.status != "pass" and e.code for e in _check_gemm(host, point)))
    ]  # fmt: skip


def measured_parts(host: Host) -> list[Part]:
    rails = [port for port in rail_ports_of(host) if port.is_up]
    return [*(gpu_part(host, gpu) for gpu in host.gpus), *(nic_part(host, port) for port in rails)]


def check_run(index: ResultIndex, others: Sequence[Evidence]) -> Iterator[Evidence]:
    """Judges every test. `others` is the evidence so far, which may already explain a slow one."""
    host, points = index.result.hosts[0], index.result.points
    busy = {used.gpu.index for used in gpus.used_gpus(index) if used.others}
    has_other_job = bool(busy) or any(point.is_busy for point in points)
    shortfalls = []
    evidence: list[Evidence] = []
    for point in points:
        if point.test == "counters" and point.placement:
            evidence += check_counters(host, point.placement["initiator"].counters, point.seconds)
        elif point.status == "skipped" or (point.status == "failed" and not point.fault):
            evidence += _not_measured(host, point, points)
        elif (shortfall := _shortfall(host, point, points)) is None:
            evidence += _passed(host, point, points)
        elif not point.fault and (loaded := _loaded_gpus(host, point, busy)):
            seen = f"{point.test} speed (another program was using the GPU)"
            evidence += [Evidence(part, "untested", seen, blocks_pass=True) for part in loaded]
        elif has_other_job and not point.fault and point.test in (*_THROUGH_UPLINKS, "NIC to NIC"):
            seen = f"{point.test} speed ({_SHARED})"
            evidence.append(Evidence(_devices(host, point)[0], "untested", seen, blocks_pass=True))
        elif point.fault or not (is_disturbed(point) or numa_crossing(index, point)):
            shortfalls.append(shortfall)
        else:  # throttling, other load or remote NUMA memory explains it as well as a fault would
            shortfalls.append(replace(shortfall, status="warn"))
        evidence += _check_gemm(host, point)
    yield from evidence
    yield from _blame(host, points, shortfalls, [*others, *evidence])
    excused = busy | {gpu for one in shortfalls for gpu in one.point.gpus[:1]}
    for one in _check_at_once(host, points, excused):
        seen = f"the speed of all GPUs at once ({_SHARED})"
        yield replace(one, status="untested", seen=seen, remedy="") if has_other_job else one


def _devices(host: Host, point: CheckPoint) -> list[Part]:
    nics = [nic_part(host, port) for nic in point.nics if (port := find_port(host, nic))]
    return [*(gpu_part(host, gpu) for index in point.gpus for gpu in host.gpus if gpu.index == index), *nics]


def _others_on(gpu: Gpu, point: CheckPoint) -> str | None:
    states = [state for side in point.placement.values() for state in side.gpus if state.index == gpu.index]
    return gpus.other_programs(gpu, states)


def _loaded_gpus(host: Host, point: CheckPoint, busy: set[int]) -> list[Part]:
    used = [gpu for gpu in host.gpus if gpu.index in point.gpus]
    return [gpu_part(host, gpu) for gpu in used if gpu.index in busy or _others_on(gpu, point)]


def _check_gemm(host: Host, point: CheckPoint) -> Iterator[Evidence]:
    """Judges a GEMM point's results and speed against its GPU's rating."""
    for gpu in host.gpus:
        if point.tflop_s and gpu.index == point.initiator_device:
            yield from check_own_gemm(host, gpu, point.tflop_s, point.wrong_elements, _others_on(gpu, point))


def _like_speeds(host: Host, point: CheckPoint, points: Sequence[CheckPoint]) -> list[float]:
    """Returns the speeds of the same test on parts of the same model, this point's among them."""

    def model(one: CheckPoint) -> list[object]:
        cards = [port.board for nic in one.nics[:1] if (port := find_port(host, nic))]
        return [*cards, *((gpu.name, gpu.power_limit_w) for gpu in host.gpus if gpu.index in one.gpus[:1])]

    own = model(point)
    return [
        one.speed
        for one in points
        if one.test == point.test and one.speed and are_alike(point, one) and model(one) == own
    ]


def _shortfall(host: Host, point: CheckPoint, points: Sequence[CheckPoint]) -> _Shortfall | None:
    if point.status == "failed":
        return _Shortfall(point, "fail", f"{point.test}: {point.reason}")
    if point.fault:
        seen = f"{point.test} failed once ({point.fault}), and not when it was repeated alone"
        return _Shortfall(point, "fail" if point.fault == "wrong bytes" else "warn", seen)
    if point.test in _AT_ONCE:
        return None
    by_limit, likes = rates.judge_point(point), _like_speeds(host, point, points)
    rate = f"{point.test} {format_number(point.speed)} {'TFLOPS' if point.tflop_s else 'GB/s'}"
    seen = rates.describe_shortfall(point.test, point) if by_limit in ("warn", "fail") else rate
    if point.test == "P2P" and point.limit_kind != "nvlink":  # many healthy CPUs forward peer traffic slowly
        return _Shortfall(point, "warn", seen, blocks_pass=False) if by_limit in ("warn", "fail") else None
    share = (t.LIKE_DRAM if point.test == "DRAM" else t.LIKE_PARTS).value
    if faster := [other for other in likes if point.speed < share * other]:
        seen += f"; like parts give {format_number(statistics.median_high(faster))}"
        # Half of the GPUs or more may be far from the memory by design, which a virtual machine hides.
        may_be_far = point.test in ("H2D", "D2H") and 2 * len(faster) <= len(likes)
        is_excused = may_be_far and any(gpu.passthrough for gpu in host.gpus)
        is_outvoted = 2 * len(faster) >= len(likes) >= t.FEWEST_LIKE_PARTS.value and point.test != "DRAM"
        if by_limit == "pass" and may_be_far:
            return _Shortfall(point, "warn", seen, blocks_pass=not is_excused)
        is_sure = is_outvoted or by_limit == "fail" or (by_limit == "warn" and not is_excused)
        return _Shortfall(point, "fail" if is_sure else "warn", seen)
    if point.like_speed and point.speed < share * point.like_speed:
        seen += f"; a good server gives {format_number(point.like_speed)}"
        return _Shortfall(point, "warn" if point.test == "DRAM" else "fail", seen)
    return _Shortfall(point, by_limit, seen) if by_limit in ("warn", "fail") else None


def _passed(host: Host, point: CheckPoint, points: Sequence[CheckPoint]) -> Iterator[Evidence]:
    if point.test in _AT_ONCE or not point.bandwidth_gb_s:
        return
    status: Status = "pass"
    if rates.tests_its_link(point):
        seen = rates.describe_rate(point.test, point)
    elif point.like_speed or _like_speeds(host, point, points)[1:]:
        seen = f"{point.test} {format_number(point.speed)} GB/s, which no limit but only its like can judge"
    else:
        status, seen = "untested", f"{point.test} speed ({rates.why_not_a_test(point)})"
    parts = _devices(host, point) or [host_part(host)]
    yield from (Evidence(part, status, seen) for part in (parts[:1] if point.test in _BETWEEN_TWO else parts))


def _not_measured(host: Host, point: CheckPoint, points: Sequence[CheckPoint]) -> Iterator[Evidence]:
    parts, cause = _devices(host, point) or [host_part(host)], point.cause or point.reason
    own = [one for one in points if one.gpus == point.gpus[:1] and not one.nics and one.test not in _AT_ONCE]
    if broken_devices(points).intersection((*point.gpus, *point.nics)):
        return
    if point.is_busy:
        if len(parts) == 1:
            yield Evidence(parts[0], "untested", str(cause), blocks_pass=True)
        elif not any(one.is_busy and _devices(host, one) == [part] for one in points for part in parts):
            yield Evidence(parts[0], "untested", f"{point.test} ({cause})", blocks_pass=True)
        return
    is_rail_loopback = point.test == "NIC loopback" and point.nic in rails_of(host)
    if is_rail_loopback and point.status == "skipped" and any(one.speed for one in points if one.test == point.test):
        seen = f"cannot loop back, as other NICs do: {cause}"
        yield Evidence(parts[0], "fail", seen, point.remedy or "", *_BROKEN)
    elif point.gpus and not any(one.speed for one in own):
        first = next(iter(own), point)
        yield Evidence(parts[0], "untested", str(first.cause or first.reason), blocks_pass=True)
    else:
        # A GPU may be too old for the GEMM or lack GPUDirect by design, and rails need not reach each other.
        is_optional = point.status == "skipped" and (bool(point.nics) or point.test in ("GEMM", "DRAM", "counters"))
        cause = "the fabric does not join them" if point.test == "NIC to NIC" and is_optional else cause
        remedy = point.remedy or ""
        yield Evidence(parts[-1], "untested", f"{point.test} ({cause})", remedy, blocks_pass=not is_optional)


def _blame(
    host: Host, points: Sequence[CheckPoint], shortfalls: Sequence[_Shortfall], known: Sequence[Evidence]
) -> Iterator[Evidence]:
    """Blames the tests of single devices first, as a faulty device also slows every pair that it is in."""
    faulty = {one.part: one for one in known if one.status == "fail" or one.code == "port-rate"}
    slowed = {part: one for one in faulty.values() for part in one.slows}
    switches = _slow_switches(host, points, shortfalls, {*faulty, *slowed})
    said = set()
    for one in sorted(shortfalls, key=lambda one: (len(_devices(host, one.point)), one.status, one.point.speed)):
        point, status, ends = one.point, one.status, _devices(host, one.point)
        remedy = _remedy(host, point)
        same_test = [other.point for other in shortfalls if other.point.test == point.test]
        tested = sum(other.test == point.test and other.status != "skipped" for other in points)
        seen = one.seen if len(ends) == 1 else f"{point.subject}: {one.seen}"
        may_cross_uplink = not point.fault and point.test != "GEMM" and point.limit_kind not in ("nvlink", "vram")
        causes = (slowed if may_cross_uplink else {}) | faulty
        if explained := [causes[end] for end in ends if end in causes]:
            part, remedy = explained[0].part, explained[0].remedy
            status = status if explained[0].status == "fail" else "warn"
        elif not ends:
            part = host_part(host)
            remedy = "look for other load, and for a DIMM that is missing or slower than the rest"
        elif len(same_test) == tested >= t.FEWEST_LIKE_PARTS.value or (point.fault and point.status == "ok"):
            part, seen = host_part(host), f"{point.subject}: {one.seen}"
            status = "warn" if point.test == "GPU memory" and not point.fault else status  # some models have few SMs
        elif point.test in _THROUGH_UPLINKS and ends[0] in switches:
            part, seen, remedy = switches[ends[0]], f"{point.subject}: {one.seen}", SWITCH_REMEDY
        elif point.test == "GPUDirect":
            part, seen, remedy = Part(host_name(host), "path", point.subject), one.seen, GPUDIRECT_REMEDY
            if not (point.fault or _is_beside_its_gpu(host, point)):
                one, status = replace(one, blocks_pass=False), "warn"
                remedy = "if GPUDirect matters here, move the NIC to the GPU's PCIe switch"
        else:
            part = _shared_end(host, point, same_test)
        remedy = _BROKEN_REMEDY if point.fault and not explained else remedy
        evidence = Evidence(part, status, seen, remedy, *(_BROKEN if point.fault else SLOW), one.blocks_pass)
        if len(ends) == 1 and (status == "fail" or point.test == "NIC loopback"):
            (slowed if part.kind == "switch" else faulty).setdefault(ends[0], evidence)
        if (part, point.test) not in said and not (explained and len(ends) > 1 and explained[0].status == "fail"):
            said.add((part, point.test))
            yield evidence


def _remedy(host: Host, point: CheckPoint) -> str:
    if point.test == "GEMM":
        return clocks_remedy(host)
    kind = "rdma" if point.nics else "vram" if point.test == "GPU memory" else point.limit_kind or "pcie"
    return _CABLE_REMEDY if point.test == "NIC to NIC" else REMEDIES[kind].format(vendor_info_of(host))


def _is_beside_its_gpu(host: Host, point: CheckPoint) -> bool:
    """Whether a NIC shares its GPU's switch, or else may do so, as a virtual machine hides the switches."""
    port, gpu = find_port(host, point.nics[0]), next(gpu for gpu in host.gpus if gpu.index in point.gpus)
    return port is not None and (shares_switch(port, gpu) or bool(gpu.passthrough))


def _shared_end(host: Host, point: CheckPoint, same_test: Sequence[CheckPoint]) -> Part:
    """Returns the end that is slow with more partners than the other one is, or else the link between the two."""
    ends = _devices(host, point)
    counts = Counter(end for pair in {frozenset(_devices(host, other)) for other in same_test} for end in pair)
    most = [end for end in ends if counts[end] == max(counts[one] for one in ends)]
    return most[0] if len(most) == 1 else Part(host_name(host), "link", " to ".join(sorted(end.name for end in ends)))


def _slow_switches(
    host: Host, points: Sequence[CheckPoint], shortfalls: Sequence[_Shortfall], faulty: set[Part]
) -> dict[Part, Part]:
    """Maps devices to their PCIe switch, if all devices below it are slow through its uplink but not to each other."""
    measured = {_devices(host, point)[0] for point in points if point.test in _THROUGH_UPLINKS and point.speed}
    slow = {
        _devices(host, one.point)[0] for one in shortfalls if one.point.test in _THROUGH_UPLINKS and one.point.speed
    }
    slow_within = {end for one in shortfalls if one.point.test == "GPUDirect" for end in _devices(host, one.point)}
    devices: list[Gpu | Port] = [*host.gpus, *host.ports]
    bridges = dict.fromkeys(bridge.address for device in devices for bridge in device.pcie_bridges)
    below = {address: (measured - faulty).intersection(devices_below(host, address)) for address in bridges}
    return {
        part: pcie_switch_part(host, address)
        for address, parts in sorted(below.items(), key=lambda item: len(item[1]))
        if len(parts) > 1 and parts <= slow and not parts <= slow_within
        for part in parts
    }


def _check_at_once(host: Host, points: Sequence[CheckPoint], excused: set[int]) -> Iterator[Evidence]:
    """Names a switch whose GPUs get much less of their fair share of its uplink than the other GPUs get of theirs."""
    for test in _AT_ONCE:
        loaded = {p.initiator_device: p for p in points if p.test == test and p.limit_gb_s and not p.is_alone}
        used = [gpu for gpu in host.gpus if gpu.index in loaded]
        sharers = Counter(bridge.address for gpu in used for bridge in gpu.pcie_bridges)
        shares = {}
        for gpu in used:
            fair_gb_s = [link_gb_s(up.generation, up.width) / sharers[up.address] for up in gpu.pcie_bridges]
            shares[gpu.index] = loaded[gpu.index].speed / min(filter(None, [loaded[gpu.index].limit_gb_s, *fair_gb_s]))
        usual = statistics.median_high(shares.values() or [0])
        slow = {index for index, share in shares.items() if share < t.LIKE_AT_ONCE.value * usual} - excused
        for address in sharers:
            behind = [gpu for gpu in used if any(bridge.address == address for bridge in gpu.pcie_bridges)]
            if len(behind) > 1 and (indices := {gpu.index for gpu in behind}) <= slow:
                total = format_number(sum(loaded[index].speed for index in indices))
                seen = f"{test} gives GPUs {', '.join(map(str, sorted(indices)))} only {total} GB/s together"
                yield Evidence(pcie_switch_part(host, address), "warn", seen, SWITCH_REMEDY, *SLOW, blocks_pass=True)
                slow -= indices
        if slow:
            seen = f"{test} gives GPU {', '.join(map(str, sorted(slow)))} much less than the others"
            yield Evidence(host_part(host), "warn", seen, "see if they share an uplink, or a node with fewer DIMMs")

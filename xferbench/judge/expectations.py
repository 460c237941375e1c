"""Compares a server with what its owner expects: the --expect-* counts of parts, and the server that --like names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from xferbench.judge import thresholds as t
from xferbench.judge.missing_rails import MISSING_CARD_REMEDY
from xferbench.judge.parts import gpu_part, host_name, host_part, nic_part
from xferbench.judge.verdict import Evidence, Part, PartKind
from xferbench.results.rails import rail_ports_of
from xferbench.system.facts import Gpu, Host, Port

_MISSING = "part-missing", "a part is missing"
_UNLIKE = "unlike-reference", "the server differs from the one that --like names"
_GPU_FIELDS = {
    "model": "name",
    "VBIOS": "firmware",
    "SM count": "sm_count",
    "power limit": "power_limit_w",
    "slot's PCIe generation": "pcie_max_generation",
    "slot's width": "pcie_max_width",
}
_NIC_FIELDS = {"model": "board", "firmware": "firmware", "rate in Gbit/s": "gbit_s", "MTU": "mtu_bytes"}
_HOST_FIELDS = {"GPU driver": "gpu_driver", "CPU": "cpu_model", "CPU count": "cpu_count"}


def check_host(
    host: Host, options: Mapping[str, Sequence[str]], like: Host | None, known: Sequence[Evidence]
) -> Iterator[Evidence]:
    """Judges the host by the stored --expect-* `options` and by `like`. A part in `known` is not named again."""
    rails, like_rails = rail_ports_of(host), rail_ports_of(like) if like else []
    absent = [one.part for one in known if one.status == "fail" and one.code in ("gpu-unusable", "rail-missing")]
    kinds: list[tuple[PartKind, Sequence[Gpu | Port], Sequence[Gpu | Port]]]
    kinds = [("gpu", host.gpus, like.gpus if like else []), ("nic", rails, like_rails)]
    for kind, own, theirs in kinds:
        expected = int(options.get(f"expect_{kind}s", [len(theirs)])[0])
        if len(own) + len({part for part in absent if part.kind == kind}) < expected:
            addresses = {device.pci_address for device in own}
            gone = [device.pci_address for device in theirs if device.pci_address not in addresses]
            name = (
                f"{kind.upper()} at {gone[0]}" if len(gone) == 1 == expected - len(own) else f"missing {kind.upper()}"
            )
            seen = f"{len(own)} of {expected} {kind.upper()}s are present"
            yield Evidence(Part(host_name(host), kind, name), "fail", seen, MISSING_CARD_REMEDY, *_MISSING)
    if sum(port.is_up for port in rails) < int(options.get("expect_nics", [sum(p.is_up for p in like_rails)])[0]):
        down = {nic_part(host, port) for port in rails if not port.is_up}  # these are expected, so they are no spares
        yield from (replace(one, status="fail") for one in known if one.code == "rdma-port-down" and one.part in down)
    if like is None:
        for one in known if "expect_nics" not in options else ():
            if one.code == "rail-missing" and one.status == "warn":
                yield Evidence(one.part, "untested", "whether it is built in (give --expect-nics)", blocks_pass=True)
        return
    for gpu in host.gpus:
        yield from _differences(gpu_part(host, gpu), gpu, like.gpus, _GPU_FIELDS)
    for port in rails:
        yield from _differences(nic_part(host, port), port, like_rails, _NIC_FIELDS)
    yield from _differences(host_part(host), host, [like], _HOST_FIELDS)
    if host.memory_bytes < t.LIKE_MEMORY.value * like.memory_bytes:
        seen = f"has {host.memory_bytes >> 30} GiB of DRAM, and the --like server {like.memory_bytes >> 30}"
        yield Evidence(host_part(host), "fail", seen, "look for a DIMM that is missing or disabled", *_UNLIKE)
    if host.kernel != like.kernel:
        seen = f"kernel is {host.kernel}, and {like.kernel} on the --like server"
        yield Evidence(host_part(host), "warn", seen, "boot the same kernel, unless that is intended", *_UNLIKE)


def _differences(part: Part, own: object, theirs: Sequence[object], fields: Mapping[str, str]) -> Iterator[Evidence]:
    for title, name in fields.items():
        good = [value for other in theirs if (value := getattr(other, name))]
        if (value := getattr(own, name)) and good and value not in good:
            seen = f"{title} is {value}, and {good[0]} on the --like server"
            yield Evidence(part, "fail", seen, f"give it the same {title}, or name another server in --like", *_UNLIKE)

"""Judges GPUs' PCIe links and NVLinks: whether they are down, narrower or slower than built, or left unused."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xferbench.gpu.vendor_info import VendorInfo, vendor_info_of
from xferbench.judge import thresholds as t
from xferbench.judge.parts import devices_below, gpu_part, pcie_switch_part
from xferbench.judge.result_index import ResultIndex, more_cases, rate_gb_s, transfer_bytes
from xferbench.judge.verdict import Evidence, Finding, Status
from xferbench.results.link_limits import recorded_crossings
from xferbench.results.model import SweepPoint
from xferbench.system.facts import NVSWITCH, Gpu, GpuState, Host
from xferbench.system.pcie import link_gb_s, link_name
from xferbench.wording import format_number

_PCIE_FINDING = ("pcie-link", "a PCIe link is below its maximum")
_RESEAT = "reseat the card or its riser, and check the slot's settings in the BIOS"
SWITCH_REMEDY = "reseat that switch's board or the cable of its uplink"
_ASK_THE_OWNER = "ask the owner of the host whether that is intended, as a virtual machine cannot change it"
# NVML has no call for the form factor, and cards report a module ID too. So only a card's name tells it from a module.
_CARD_FORM_FACTOR = re.compile(r"\b(PCIE|NVL)\b", re.IGNORECASE)


def check_pcie(host: Host, gpu: Gpu, likes: Sequence[Gpu]) -> Iterator[Evidence]:
    """Judges the link's width, and the slot. An idle GPU slows its link, so the generation at rest shows nothing."""
    if gpu.c2c_links:  # its PCIe link is one lane, and carries no data
        return
    part = gpu_part(host, gpu)
    if not (gpu.pcie_width and gpu.pcie_max_width):
        yield Evidence(part, "untested", "PCIe link (the driver does not report it)")
    elif gpu.pcie_width < gpu.pcie_max_width:
        yield _narrow_link(host, gpu, gpu.pcie_width, likes)
    else:
        yield Evidence(part, "pass", f"PCIe link is x{gpu.pcie_width}")
    for bridge in gpu.pcie_bridges:
        if bridge.current_width and bridge.current_width < bridge.width:
            yield slow_uplink(host, bridge.address, f"x{bridge.current_width} of x{bridge.width}")
    if slot := _lesser_slot(gpu, likes):
        remedy = _ASK_THE_OWNER if gpu.passthrough else "unless that is intended, check the BIOS or use another slot"
        yield Evidence(part, "warn", slot, remedy, *_PCIE_FINDING)


def slow_uplink(host: Host, address: str, runs_at: str, status: Status = "fail") -> Evidence:
    """Blames a PCIe switch, and not the devices below it, for an uplink that has trained below its maximum."""
    below = devices_below(host, address)
    seen = f"its uplink runs at {runs_at}, which slows {', '.join(part.name for part in below)}"
    return Evidence(pcie_switch_part(host, address), status, seen, SWITCH_REMEDY, *_PCIE_FINDING, slows=below)


def _narrow_link(host: Host, gpu: Gpu, width: int, likes: Sequence[Gpu]) -> Evidence:
    """Fails a narrow PCIe link. It only warns if like GPUs are no wider, or if a virtual machine hides the slot."""
    is_virtual = gpu.passthrough or (gpu.passthrough is None and gpu.pci_address[5:7] == "00")
    widest = max((like.pcie_width or 0 for like in likes), default=0)
    status: Status = "fail" if widest > width or not (widest or is_virtual) else "warn"
    remedy = _ASK_THE_OWNER if is_virtual else _RESEAT if status == "fail" else f"unless that is intended, {_RESEAT}"
    seen = f"PCIe link is x{width} of x{gpu.pcie_max_width}"
    return Evidence(gpu_part(host, gpu), status, seen, remedy, *_PCIE_FINDING)


def _lesser_slot(gpu: Gpu, likes: Sequence[Gpu]) -> str | None:
    if not (gpu.pcie_max_generation and gpu.pcie_max_width):
        return None
    best_slot = max((like.pcie_max_generation or 0 for like in likes), default=0)
    generation = max(gpu.pcie_card_generation or gpu.pcie_max_generation, best_slot)
    width = gpu.pcie_card_width or gpu.pcie_max_width
    is_outdated = gpu.pcie_max_generation <= t.OUTDATED_PCIE_GENERATION.value < generation
    if gpu.pcie_max_width < width or is_outdated or gpu.pcie_max_generation < best_slot:
        slot = f"Gen{gpu.pcie_max_generation} x{gpu.pcie_max_width}"
        return f"is in a slot that gives {slot}; the card's {_would_carry(generation, width)}"
    return None


def check_busy_pcie(
    host: Host, gpu: Gpu, points: Sequence[SweepPoint], states: Sequence[tuple[SweepPoint, GpuState]]
) -> Iterator[Evidence]:
    """Judges a GPU's PCIe link during a run. A low generation fails it only if the measured rates agree with that."""
    if gpu.c2c_links or not (gpu.pcie_max_generation and gpu.pcie_max_width):
        return
    best_gb_s = max(map(_reached_over_pcie_gb_s, points), default=0)
    width = max((state.pcie_width or 0 for _, state in states), default=0) or gpu.pcie_width or gpu.pcie_max_width
    busy = max((state.pcie_generation or 0 for point, state in states if _reached_over_pcie_gb_s(point)), default=0)
    part, remedy = gpu_part(host, gpu), _ASK_THE_OWNER if gpu.passthrough else _RESEAT

    def explains_the_rate(generation: int, lanes: int, was_busy: bool = False) -> bool:
        least_share = 0 if was_busy else t.FULL_PCIE_LINK_SHARE.value
        return least_share * link_gb_s(generation, lanes) <= best_gb_s <= link_gb_s(generation, lanes)

    if width < (gpu.pcie_width or 0):
        seen = f"PCIe link fell from x{gpu.pcie_width} to x{width} during the run"
        yield Evidence(part, "fail", seen, remedy, *_PCIE_FINDING)
    generation = busy or gpu.pcie_generation or gpu.pcie_max_generation
    if generation < gpu.pcie_max_generation and explains_the_rate(generation, width, was_busy=bool(busy)):
        seen = f"runs at Gen{generation} x{width}; {_would_carry(gpu.pcie_max_generation, gpu.pcie_max_width)}"
        yield Evidence(part, "fail", seen, remedy, *_PCIE_FINDING)
    for bridge in gpu.pcie_bridges:
        generation, lanes = bridge.current_generation or bridge.generation, bridge.current_width or bridge.width
        if generation < bridge.generation and explains_the_rate(generation, lanes):
            yield slow_uplink(host, bridge.address, f"Gen{generation} of Gen{bridge.generation}")


def outruns_its_width(gpu: Gpu, points: Sequence[SweepPoint]) -> bool:
    """Whether a copy was faster than the lanes in the GPU's description could carry."""
    lanes_gb_s = link_gb_s(gpu.pcie_max_generation, gpu.pcie_width)
    return 0 < lanes_gb_s < max(map(_reached_over_pcie_gb_s, points), default=0)


def _reached_over_pcie_gb_s(point: SweepPoint) -> float:
    is_usable = {point.initiator_seg, point.target_seg} == {"dram", "vram"} and not point.shares
    if not is_usable or transfer_bytes(point) < t.BANDWIDTH_BYTES.value:
        return 0.0
    return max(rate_gb_s(point), 0 if point.crosses_network else point.ceiling_gb_s or 0)


def _would_carry(generation: int, width: int) -> str:
    return f"{link_name(generation, width)} would carry {format_number(link_gb_s(generation, width))} GB/s"


def check_nvlinks(host: Host, gpu: Gpu, likes: Sequence[Gpu]) -> Iterator[Evidence]:
    """Judges the GPU's NVLinks or xGMI links by their own states and by those of like GPUs, and its C2C links."""
    vendor, part = vendor_info_of(host), gpu_part(host, gpu)
    finding = (_fabric_remedy(vendor), "nvlink-down", f"{vendor.fabric}s are down")
    if down := sum(not link.up for link in gpu.c2c_links):
        yield Evidence(part, "fail", f"has {down} of its {len(gpu.c2c_links)} C2C links down", *finding)
    elif gpu.c2c_links:
        yield Evidence(part, "pass", f"{len(gpu.c2c_links)} C2C links are up")
    up, most = _links_up(gpu), max(map(_links_up, likes), default=0)
    if not up and not _needs_nvlinks(host, gpu, likes):
        return
    # The dies of some AMD boards differ in their number of links.
    is_behind = up < most and gpu.vendor != "amd"
    links = gpu.nvlinks if is_behind else gpu.wired_nvlinks
    if up < len(links):
        lacks_a_bridge = up and not (is_behind or _is_on_a_switch(gpu) or up % t.LINKS_PER_BRIDGE.value)
        seen = f"has {len(links) - up} of its {len(links)} {vendor.fabric}s down"
        yield Evidence(part, "warn" if lacks_a_bridge else "fail", seen, *finding)
    elif is_behind:
        yield Evidence(part, "fail", f"has {up} {vendor.fabric}s up, where a like GPU has {most}", *finding)
    elif up:
        yield Evidence(part, "pass", f"{up} {vendor.fabric}s are up")


def _links_up(gpu: Gpu) -> int:
    return sum(link.up for link in gpu.nvlinks)


def _is_on_a_switch(gpu: Gpu) -> bool:
    return any(link.peer == NVSWITCH for link in gpu.nvlinks)


def _needs_nvlinks(host: Host, gpu: Gpu, likes: Sequence[Gpu]) -> bool:
    """Whether a GPU with no link up should have some. A card without a bridge, or a lone GPU, has none by design."""
    if len(host.gpus) < 2 or not (gpu.nvlinks or gpu.pcie_max_width):  # the latter shows that NVML answered
        return False
    if gpu.vendor == "amd":  # a guest sees every link as down, so only a neighbour's working links prove anything
        return bool(gpu.nvlinks) and any(map(_links_up, host.gpus))
    if any(map(_is_on_a_switch, likes)):
        return True
    is_module = len(gpu.nvlinks) >= t.FEWEST_BASEBOARD_LINKS.value and not _CARD_FORM_FACTOR.search(gpu.name)
    return bool(gpu.nvlinks) and (is_module or host.nvswitches > 0)


def _fabric_remedy(vendor: VendorInfo) -> str:
    return (
        f"see {vendor.show_fabric} and {vendor.fabric_suspects}, "
        "reset the GPU, and have the board serviced if the links stay down"
    )


def find_gpus_over_pcie(index: ResultIndex) -> Iterator[Finding]:
    """Reports GPUs that have NVLinks but talk over PCIe, except in a matrix or with a socket backend."""
    findings: dict[Finding, None] = {}
    for point in index.transfers if index.one_machine and not index.view.visits_every_pair else ():
        if point.limit_kind not in ("pcie", "c2c") or point.traits.fills_link == "ip" or point.crosses_network:
            continue
        for stream in recorded_crossings(point, index.result.hosts):
            near, far = stream.source.gpu, stream.destination.gpu
            if near is None or far is None or near.uuid == far.uuid:
                continue
            if finding := _unused_nvlinks(point, stream.source.host, near, far):
                findings[finding] = None
    if findings:
        gravest = max(findings, key=lambda finding: finding.about_hardware)
        yield replace(gravest, evidence=gravest.evidence + more_cases(len(findings) - 1))


def _unused_nvlinks(point: SweepPoint, host: Host, near: Gpu, far: Gpu) -> Finding | None:
    vendor, (first, second) = vendor_info_of(host), sorted((near.index, far.index))
    links, peers = f"{vendor.fabric}s", {link.peer for link in near.nvlinks if link.up}

    def finding(cause: str, remedy: str, about_hardware: bool = False) -> Finding:
        evidence = f"GPU {first} and GPU {second} talk over {point.limit_path}, as {cause}"
        return Finding("gpus-over-pcie", f"two GPUs with {links} talk over PCIe", evidence, remedy, about_hardware)

    if point.traits.leaves_the_gpus and peers & {NVSWITCH, far.pci_address}:
        remedy = f"--backend {vendor.ipc_backend} uses their {links}"
        return finding(f"{point.backend} takes the path {point.path}", remedy)
    if partner := next((gpu for gpu in host.gpus if gpu.pci_address in peers), None):
        pair = f"--initiator-device {near.index} --target-device {partner.index}"
        return finding(f"their {links} lead elsewhere", f"choose GPUs that {links} join, such as {pair}")
    if any(one.status == "fail" for one in check_nvlinks(host, near, like_gpus(host, near, distinct_gpus([host])))):
        return finding(f"their {links} are down", _fabric_remedy(vendor), about_hardware=True)
    return None


def distinct_gpus(hosts: Sequence[Host]) -> list[tuple[Host, Gpu]]:
    """Returns two GPUs of each model and link state. Comparing a GPU with these is as good as comparing it with all."""
    alike: dict[object, dict[object, tuple[Host, Gpu]]] = defaultdict(dict)
    for host in hosts:
        for gpu in host.gpus:
            links = gpu.pcie_width, gpu.pcie_max_generation, _links_up(gpu), _is_on_a_switch(gpu)
            alike[gpu.name, links][host.machine, gpu.uuid] = host, gpu  # two processes on one machine see the same GPUs
    return [one for same in alike.values() for one in list(same.values())[:2]]


def like_gpus(host: Host, gpu: Gpu, known: Sequence[tuple[Host, Gpu]]) -> list[Gpu]:
    own = host.machine, gpu.uuid
    return [other for owner, other in known if other.name == gpu.name and (owner.machine, other.uuid) != own]

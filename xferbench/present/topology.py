"""Draws a machine's PCIe tree with each part's status, and lists what a vendor needs to find a faulty part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xferbench.judge.parts import gpu_part, host_name, nic_part
from xferbench.judge.verdict import Part, Verdict
from xferbench.present.blocks import Block, Box, Facts, Heading, TableBlock, Trees
from xferbench.present.text import TextTable
from xferbench.system.facts import Gpu, Host, PcieBridge, Port
from xferbench.system.pcie import as_it_runs, link_name

_TITLES = ("part", "status", "address", "serial", "model", "firmware", "evidence")
_STATUS_ORDER = ("fail", "warn", "untested", "pass")


@dataclass
class _Node:
    """A NUMA node, a PCIe switch or a device, with what is plugged into it."""

    part: Part
    links: str = ""
    model: str = ""
    firmware: str = ""
    numa_node: int | None = None
    bridges: Sequence[PcieBridge] = ()  # the switches above it, nearest first
    children: dict[str, "_Node"] = field(default_factory=dict)


def topology_blocks(host: Host, verdict: Verdict) -> Iterator[Block]:
    """Yields the drawing, the facts about each faulty part, and a table of all the parts."""
    parts = [part for part in verdict.parts if part.host == host_name(host) and part.kind != "host"]
    if not (devices := _devices(host, parts)):
        return
    roots: dict[int | None, _Node] = {}
    switches = {part.address: part for part in parts if part.kind == "switch"}
    drawn = {device.part.key: device for device in devices}
    for device in sorted(devices, key=lambda device: (device.numa_node is None, device.numa_node, device.part.address)):
        name = "host" if device.numa_node is None else f"NUMA {device.numa_node}"
        node = roots.setdefault(device.numa_node, _Node(Part("", "host", name)))
        for bridge in reversed(device.bridges):
            switch = switches.get(bridge.address) or Part("", "switch", "", address=bridge.address)
            node = node.children.setdefault(bridge.address, _Node(switch, link_name(*as_it_runs(bridge))))
            drawn[switch.key] = node
        node.children[device.part.name] = device
    yield Heading(f"Parts of {host_name(host)}")
    yield Trees([_boxes(root, 0, 0, None, _depth(root)) for root in roots.values()])
    nodes = [drawn.get(part.key) or _Node(part) for part in parts]
    nodes.sort(key=lambda node: _STATUS_ORDER.index(node.part.status))
    for node in nodes:
        if node.part.status in ("fail", "warn"):
            yield Heading(f"{'Failed' if node.part.status == 'fail' else 'Warning'}: {node.part.name}")
            yield _facts(node)
    table = TextTable(_TITLES, list(map(_row, nodes)), left=_TITLES)
    yield TableBlock(table, summary=f"All {len(nodes)} parts, with the evidence for each", is_folded=True)


def _devices(host: Host, parts: Sequence[Part]) -> list[_Node]:
    """Returns a node for each GPU and NIC of the verdict. One that is missing or unusable has no known place."""
    nodes = {part.key: _Node(part) for part in parts if part.kind in ("gpu", "nic")}
    for gpu in host.gpus:
        if node := nodes.get(gpu_part(host, gpu).key):
            node.links, node.model, node.firmware = _gpu_links(gpu), gpu.name, gpu.firmware or ""
            node.numa_node, node.bridges = gpu.numa_node, gpu.pcie_bridges
    for port in sorted(host.ports, key=lambda port: port.kind == "rdma"):  # an RDMA port overrides its IP interface
        if node := nodes.get(nic_part(host, port).key):
            node.links, node.model, node.firmware = _port_links(port), port.board, port.firmware
            node.numa_node, node.bridges = port.numa_node, port.pcie_bridges
    return list(nodes.values())


def _gpu_links(gpu: Gpu) -> str:
    # An idle GPU lowers its link's generation, so only the width is worth showing from a description at rest.
    pcie = gpu.pcie_width and f"PCIe x{gpu.pcie_width}"
    fabric = "xGMI" if gpu.vendor == "amd" else "NVLink"
    peers = gpu.nvlinks and f"{fabric} {sum(link.up for link in gpu.nvlinks)} of {len(gpu.wired_nvlinks)} up"
    return ", ".join(str(text) for text in (pcie, peers) if text)


def _port_links(port: Port) -> str:
    state = f"{port.gbit_s:g} Gbit/s" if port.is_up and port.gbit_s else f"port {port.state or 'unknown'}"
    return f"{link_name(*as_it_runs(port.pcie_link))}, {state}" if port.pcie_link else state


def _depth(node: _Node) -> int:
    return max((1 + _depth(child) for child in node.children.values()), default=0)


def _boxes(node: _Node, column: int, first_row: int, parent: Box | None, last_column: int) -> list[Box]:
    """Returns the node's box and those below it. Each device has a row, and a switch lies midway between its rows."""
    part = node.part
    title = "PCIe switch" if part.kind == "switch" else part.name
    status = "" if node.children and part.status == "untested" else part.status
    row = first_row + (_row_count(node) - 1) / 2
    texts = [text for text in (part.address, node.links) if text]
    boxes = [Box(column if node.children else last_column, row, title, texts, status, not node.children, parent)]
    for child in node.children.values():
        boxes += _boxes(child, column + 1, first_row, boxes[0], last_column)
        first_row += _row_count(child)
    return boxes


def _row_count(node: _Node) -> int:
    return sum(map(_row_count, node.children.values())) or 1


def _devices_below(node: _Node) -> list[str]:
    return [name for child in node.children.values() for name in _devices_below(child) or [child.part.name]]


def _facts(node: _Node) -> Facts:
    part = node.part
    place = [] if node.numa_node is None else [f"NUMA node {node.numa_node}"]
    place += [f"PCIe switch {bridge.address}" for bridge in reversed(node.bridges)]
    texts = {
        "model": [node.model],
        "serial": [part.serial],
        "address": [part.address],
        "below": [", then ".join(place)],
        "serves": [", ".join(_devices_below(node))],
        "firmware": [node.firmware],
        "links": [node.links],
        "evidence": [part.reason],
        "remedy": [part.remedy],
    }
    return Facts({topic: lines for topic, lines in texts.items() if any(lines)})


def _row(node: _Node) -> list[str]:
    part = node.part
    return [part.name, part.status, part.address, part.serial, node.model, node.firmware, part.reason]

"""Stand-ins for GPU servers: the driver's, NVML's and sysfs's answers, for the real code to read.

The values follow NVIDIA's data sheets, nvml.h and the kernel's sysfs ABI. None was recorded on such a machine.
"""

import ctypes
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pynvml as nvml

from tests.stand_in_ports import NDR, add_rails
from xferbench.gpu import driver, management
from xferbench.results.model import Host
from xferbench.system import pcie, ports

GT_S = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0"}


@dataclass
class Card:
    name: str
    memory_clock_khz: int
    memory_bus_bits: int
    generation: int  # of card and slot together
    width: int = 16
    card_generation: int | None = None
    card_width: int | None = None
    current_generation: int = 1  # at rest
    current_width: int | None = None
    switch: int | None = None  # the PCIe switch above it
    nvlinks: list = field(default_factory=list)  # for each: "switch", a GPU's index, or None if it is down
    nvlink_mb_s: int = 0
    nvlink_error_field: int = nvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC
    nvlink_errors: int = 7  # on each link, since boot
    c2c_links: list = field(default_factory=list)  # whether each is up
    pcie_replays: int = 3
    pcie_kb_s: int = 900
    pids: list = field(default_factory=list)
    busy_percent: int = 0


@dataclass
class Machine:
    cards: list
    uplink: tuple = (5, 16)  # the generation and width of each PCIe switch's link to the CPU
    current_uplink: tuple | None = None
    port_vendor: str = "0x8086"
    rails: tuple = ()  # the rate of each InfiniBand port

    def address(self, index):
        return f"0000:{0x18 + 0x10 * index:02x}:00.0"

    def install(self, monkeypatch, sysfs: Path):
        """Has the code that gathers facts see this machine."""
        self._write_pci_tree(sysfs)
        if not (sysfs / "class/infiniband").exists():
            add_rails(sysfs, self.rails)
        monkeypatch.setattr(ports, "SYSFS", sysfs)
        devices = [self._device(index, card) for index, card in enumerate(self.cards)]
        monkeypatch.setattr(pcie, "DEVICES", sysfs / "bus/pci/devices")
        monkeypatch.setattr(driver, "device_count", lambda: len(devices))
        monkeypatch.setattr(driver, "device", devices.__getitem__)
        monkeypatch.setattr(management, "_nvml", lambda: Nvml(self))
        management._nvlink_error_fields.cache_clear()

    def hosts(self, monkeypatch, sysfs: Path):
        self.install(monkeypatch, sysfs)
        return [
            Host(role=role, pid=1, machine="m", gpus=management.describe_gpus(), ports=ports.describe_ports())
            for role in ("initiator", "target")
        ]

    def _device(self, index, card):
        return SimpleNamespace(
            index=index,
            name=card.name,
            uuid=f"GPU-{index}",
            pci_address=self.address(index),
            memory_bytes=80 << 30,
            l2_bytes=50 << 20,
            memory_clock_khz=card.memory_clock_khz,
            memory_bus_bits=card.memory_bus_bits,
            can_address=lambda other: True,
        )

    def _write_pci_tree(self, sysfs):
        links = sysfs / "bus/pci/devices"
        links.mkdir(parents=True)
        for index, card in enumerate(self.cards):
            slot, own = (card.generation, card.width), (card.card_generation, card.card_width)
            chain = [(f"0000:00:{index + 1:02x}.0", slot, slot)]
            if card.switch is not None:
                now = self.current_uplink or self.uplink
                chain = [
                    (f"0000:00:{card.switch + 0x10:02x}.0", self.uplink, now),
                    (f"0000:{0xA0 + card.switch:02x}:00.0", (5, 16), now),
                    (f"0000:{0xB0 + card.switch:02x}:{index:02x}.0", slot, slot),
                ]
            now = (card.current_generation, card.current_width or card.width)
            chain.append((self.address(index), (own[0] or slot[0], own[1] or slot[1]), now))
            folder = sysfs / "devices/pci0000:00"
            for address, built, current in chain:
                folder /= address
                folder.mkdir(parents=True, exist_ok=True)
                files = {"numa_node": 2 * index // len(self.cards)}
                files["vendor"] = "0x10de" if address == self.address(index) else self.port_vendor
                for prefix, (generation, width) in (("max", built), ("current", current)):
                    files |= {f"{prefix}_link_speed": f"{GT_S[generation]} GT/s PCIe", f"{prefix}_link_width": width}
                for name, value in files.items():
                    (folder / name).write_text(f"{value}\n")
            (links / self.address(index)).symlink_to(folder)


class Nvml:
    """Answers in the bindings' own types, and by their constants."""

    def __init__(self, machine):
        self._machine = machine

    def __getattr__(self, name):
        getattr(nvml, name)  # the bindings must have it
        return {
            "nvmlDeviceGetHandleByUUID": lambda uuid: self._machine.cards[int(uuid.removeprefix("GPU-"))],
            "nvmlDeviceGetCurrPcieLinkGeneration": lambda card: card.current_generation,
            "nvmlDeviceGetCurrPcieLinkWidth": lambda card: card.current_width or card.width,
            "nvmlDeviceGetMaxPcieLinkGeneration": lambda card: card.generation,
            "nvmlDeviceGetMaxPcieLinkWidth": lambda card: card.width,
            "nvmlDeviceGetGpuMaxPcieLinkGeneration": lambda card: card.card_generation or card.generation,
            "nvmlDeviceGetVirtualizationMode": lambda card: nvml.NVML_GPU_VIRTUALIZATION_MODE_NONE,
            "nvmlDeviceGetPcieReplayCounter": lambda card: card.pcie_replays,
            "nvmlDeviceGetPcieThroughput": lambda card, way: card.pcie_kb_s,
            "nvmlDeviceGetUtilizationRates": lambda card: nvml.c_nvmlUtilization_t(gpu=card.busy_percent),
            "nvmlDeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
            "nvmlDeviceGetNvLinkState": lambda card, link: int(card.nvlinks[link] is not None),
            "nvmlDeviceGetNvLinkRemoteDeviceType": lambda card, link: (
                nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
                if card.nvlinks[link] == "switch"
                else nvml.NVML_NVLINK_DEVICE_TYPE_GPU
            ),
            "nvmlDeviceGetNvLinkRemotePciInfo": lambda card, link: nvml.nvmlPciInfo_t(
                bus=int(self._machine.address(card.nvlinks[link])[5:7], 16)
            ),
            "nvmlDeviceGetFieldValues": lambda card, fields: [self._field(card, *each) for each in fields],
        }[name]

    @staticmethod
    def _field(card, number, link):
        values = {}
        if card.nvlinks:
            values[nvml.NVML_FI_DEV_NVLINK_LINK_COUNT] = len(card.nvlinks)
            values[nvml.NVML_FI_DEV_NVLINK_GET_SPEED] = card.nvlink_mb_s
            values[card.nvlink_error_field] = card.nvlink_errors
        if card.c2c_links:
            values[nvml.NVML_FI_DEV_C2C_LINK_COUNT] = len(card.c2c_links)
            values[nvml.NVML_FI_DEV_C2C_LINK_GET_STATUS] = int(card.c2c_links[link % len(card.c2c_links)])
            values[nvml.NVML_FI_DEV_C2C_LINK_GET_MAX_BW] = 44712
        answer = nvml.c_nvmlFieldValue_t(fieldId=number, scopeId=link, valueType=nvml.NVML_VALUE_TYPE_UNSIGNED_INT)
        answer.nvmlReturn = nvml.NVML_SUCCESS if number in values else nvml.NVML_ERROR_NOT_SUPPORTED
        answer.value.uiVal = ctypes.c_uint(values.get(number, 0))
        return answer


def hgx_h100():
    """Two GPUs below each PCIe switch."""
    links = {"nvlink_mb_s": 26562}
    return Machine(
        [
            Card("NVIDIA H100 80GB HBM3", 2619000, 5120, 5, switch=n // 2, nvlinks=["switch"] * 18, **links)
            for n in range(8)
        ],
        rails=(NDR,) * 8,
    )


def hgx_b200():
    links = {"nvlink_mb_s": 53125, "nvlink_error_field": nvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS}
    return Machine(
        [Card("NVIDIA B200", 3996000, 7680, 5, switch=n, nvlinks=["switch"] * 18, **links) for n in range(8)]
    )


def pcie_a100():
    """Without bridges, the cards' NVLinks are all inactive."""
    links = {"nvlink_mb_s": 25000, "nvlink_error_field": nvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL}
    return Machine([Card("NVIDIA A100 80GB PCIe", 1512000, 5120, 4, nvlinks=[None] * 12, **links) for _ in range(4)])


def bridged_a100():
    machine = pcie_a100()
    for index, card in enumerate(machine.cards):
        card.nvlinks = [index ^ 1] * 12
    return machine


def pcie_l40s():
    return Machine([Card("NVIDIA L40S", 9001000, 384, 4, switch=n // 2) for n in range(4)], uplink=(4, 16))


def gh200():
    links = {"nvlinks": [None] * 18, "c2c_links": [True] * 10}
    return Machine([Card("NVIDIA GH200 480GB", 2619000, 6144, 4, current_generation=4, current_width=1, **links)])

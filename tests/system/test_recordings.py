"""`doctor --record` and `doctor --machine`."""

import json

import pytest

from tests.fixtures.rail_server import RailServer
from tests.fixtures.stand_in_ports import NDR, add_interface, add_rdma, card, show_acs, write
from xferbench.cli.main import run_command
from xferbench.doctor.recording import read_recording, write_recording
from xferbench.errors import UsageError
from xferbench.system import pcie, ports
from xferbench.system.facts import GpuLink

GUID = "f8615163-df3e-46c5-913f-f2d2f965ed0e"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(pcie, "DEVICES", tmp_path / "sys/bus/pci/devices")
    return RailServer(tmp_path / "sys", down=[3])


def test_a_recording_reads_back_as_the_machine(server, tmp_path):
    add_interface(server.root, "eth0", 200_000, device := card(server.root, 2, 0))
    add_interface(server.root, "bond0", 200_000, lower=["eth0"])
    add_rdma(server.root, "mlx5_bond_0", NDR, device, netdev="bond0", board="front end")
    show_acs(server.slots[0][1], 0x1D)
    host = server.host()
    host.gpus[0].nvlinks = [GpuLink(up=True, gb_s=25.0, peer="switch"), GpuLink(up=False)]
    write_recording(host, tmp_path / "copy")
    read = read_recording(tmp_path / "copy")
    for gpu, original in zip(read.gpus, host.gpus, strict=True):
        gpu.uuid = original.uuid
    assert (read.ports, read.gpus) == (host.ports, host.gpus)
    with pytest.raises(UsageError, match="exists"):
        write_recording(host, tmp_path / "copy")


def test_a_recording_identifies_nothing(server, tmp_path):
    device = card(server.root, 2, 0, slot=write(server.root / f"devices/VMBUS:00/{GUID}/pci7870:00"))
    add_interface(server.root, "enx0c42a1000001", 1000, device)
    host = server.host("node17")
    host.environment, host.gpus[0].serial = {"NCCL_COMM_ID": "192.0.2.7:1"}, "1650123456789"
    write_recording(host, tmp_path / "copy")
    text = "".join(file.read_text() for file in (tmp_path / "copy").iterdir())
    assert [word for word in ("node17", "0c42", "0c:42", GUID, "192.0.2", "1650123456789") if word in text] == []
    assert read_recording(tmp_path / "copy").ports[0].pci_address == "0000:02:00.0"


def test_doctor_names_the_failed_part_of_a_recording(server, tmp_path, capfd):
    write_recording(server.host(), tmp_path / "copy")
    assert run_command(["doctor", "--machine", str(tmp_path / "copy")]) == 1
    text = capfd.readouterr().out
    assert "FAIL" in text and "mlx5_3 (0000:44:00.0)" in text
    assert run_command(["doctor", "--machine", str(tmp_path / "copy"), "--json"]) == 1
    checkup = json.loads(capfd.readouterr().out)
    assert (checkup["outcome"], checkup["rails"]) == ("fail", {f"mlx5_{k}": k for k in range(8)})
    assert [part["name"] for part in checkup["parts"] if part["status"] == "fail"] == ["mlx5_3"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", "", "holds none of"),
        ("gpus.json", "[{", "gpus.json is not a valid recording"),
        ("gpus.json", [{"name": "GPU"}], "GPU 0, .* `pci_address`"),
        ("gpus.json", [{"name": "GPU", "pci_address": "../.."}], "write it like"),
        ("gpus.json", [{"name": "GPU", "pci_address": "0000:01:00.0", "width": "x8"}], "width"),
        ("gpus.json", [{}] * 257, "length <= 256"),
        ("host.json", '{"a":' * 100_000, "nested too deeply"),
        ("sysfs.json", {"../outside": "1"}, "not a path under /sys"),
        ("sysfs.json", {"class/net": {"link": "../.."}}, "outside /sys"),
        ("sysfs.json", {"class/net": {"link": "net"}}, "symbolic links"),
        ("sysfs.json", {"class": "1", "class/net/eth0/mtu": "1"}, "unusable entry"),
        ("sysfs.json", {"class/infiniband/a/ports/one/rate": "", "class/infiniband/a/device/net/b/mtu": ""}, "'one'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_recording_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UsageError, match=cause):
        read_recording(tmp_path)

"""Stand-in sysfs trees for network ports, in the forms of the kernel's sysfs-class-net and sysfs-class-infiniband."""

NDR, EDR = "400 Gb/sec (4X NDR)", "100 Gb/sec (4X EDR)"


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")
    return folder


def card(root, bus, node, driver="mlx5_core"):
    folder = write(root / f"devices/pci0000:00/0000:{bus:02x}:00.0", numa_node=node)
    (folder / "driver").symlink_to(write(root / "bus/pci/drivers" / driver))
    return folder


def add_interface(root, name, mbit_s, device=None, lower=(), state="up"):
    folder = write(root / "class/net" / name, speed=mbit_s, operstate=state, type=1)
    write(folder / "statistics", rx_errors=0)
    if device:
        (folder / "device").symlink_to(device)
    for member in lower:
        (folder / f"lower_{member}").symlink_to(folder.parent / member)
    return folder


def add_rdma(root, name, rate, device=None, netdev=None, state="4: ACTIVE", board="MT_0000000838"):
    folder = write(root / "class/infiniband" / name, board_id=board)
    if device:
        (folder / "device").symlink_to(device)
    port = write(folder / "ports/1", rate=rate, state=state, link_layer="Ethernet" if netdev else "InfiniBand")
    write(port / "counters", port_xmit_data=0, port_rcv_data=0, symbol_error=0, port_xmit_wait=0)
    if netdev:
        write(port / "gid_attrs/ndevs", **{"0": netdev})
    return port


def add_rails(root, rates=(NDR,) * 8):
    """An HGX server's eight ConnectX-7 cards, four on each socket."""
    return [add_rdma(root, f"mlx5_{k}", rate, card(root, 0xE0 + k, k // 4)) for k, rate in enumerate(rates)]

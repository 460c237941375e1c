"""Options, config files, and faults that must be found before anything is measured."""

import dataclasses
import socket

import pytest

from tests.fixtures.harness import ROOT, SMALL
from xferbench import Sweep, UsageError
from xferbench.gpu import driver
from xferbench.settings import option_name, read_config
from xferbench.system.address import parse_address
from xferbench.units import format_size, parse_size


@pytest.mark.parametrize("text", ["4096", "4K", "4k", "4KB", "4KiB", " 4 kib ", "0x1000", "4096B", "0.00390625M"])
def test_sizes_are_binary_however_they_are_written(text):
    assert parse_size(text) == 4096


@pytest.mark.parametrize("text", ["", "K", "-1", "1.5", "4.000", "4X", "1e3", "9999P", "4,096"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UsageError):
        parse_size(text)


@pytest.mark.parametrize("size_bytes", [1, 1023, 4097, 1536 << 10, 64 << 20, 5 << 30, 1234567 << 10, 10_486_016])
def test_a_printed_size_reads_back_exactly(size_bytes):
    assert parse_size(format_size(size_bytes)) == size_bytes


@pytest.mark.parametrize("text", ["4,096", "4K,1,048,576", "65,536", "16,777,216"])
def test_a_thousands_separator_does_not_make_a_list(text):
    with pytest.raises(UsageError, match="may be one number or two"):
        Sweep(block_size=text)
    assert Sweep(block_size="64,128,256").block_size == (64, 128, 256)
    assert Sweep(block_size="65, 536").block_size == (65, 536)
    assert Sweep(batch_size="1,128,1024").batch_size == (1, 128, 1024)


def test_the_api_takes_text_or_values():
    assert Sweep(block_size="4K, 1.5 MiB", op_type="WRITE") == Sweep(block_size=[4096, 1536 << 10], op_type=["write"])
    assert Sweep(start_block_size="3K", max_block_size="13K").block_sizes() == (3072, 6144, 12288)
    assert dataclasses.replace(Sweep(backend="CUDA_IPC"), seed=7).arguments() == [
        "--backend",
        "cuda-ipc",
        "--seed",
        "7",
    ]


def test_a_secret_backend_parameter_stays_out_of_the_recorded_command():
    arguments = Sweep(backend_param={"secret_key": "hunter2", "num_workers": 2}).arguments()
    assert arguments == ["--backend-param", "secret_key=HIDDEN", "--backend-param", "num_workers=2"]


@pytest.mark.parametrize(
    ("text", "address"),
    [("node7:1", ("node7", 1)), ("[::1]:9", ("::1", 9)), ("tcp://*:7", ("0.0.0.0", 7)), ("a.b", ("a.b", 5555))],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--block-size 0", 2, "at least 1 byte"),
        ("--start-block-size 1M --max-block-size 4K", 2, "(1 MiB) is above --max-block-size (4 KiB)"),
        ("--backend shmm", 2, "did you mean 'shm'"),
        ("--backend shm --engine kernel", 2, "unknown shm engine"),
        ("--block-size 1M --batch-size 4 --num-threads 2 --total-buffer-size 4M", 2, "larger than --total-buffer-size"),
        ("--block-size 64T", 2, "is free"),
        ("--initiator-cpus 8000", 2, "may run only on"),
        ("--target-cpus 8000", 2, "the target may run only on"),
        ("-o /proc/result.json", 2, "cannot write"),
    ],
)
def test_a_fault_is_one_message_before_anything_is_measured_or_overwritten(cli, arguments, status, cause):
    earlier = cli.folder / "earlier.json"
    earlier.write_text("precious")
    outcome = cli("run", arguments, *([] if "-o " in arguments else ["-o", earlier]))
    assert (outcome.status, outcome.stdout, earlier.read_text()) == (status, "", "precious")
    assert cause in outcome.error
    assert len(outcome.stderr.splitlines()) == 1


@pytest.mark.skipif(not driver.unavailable_reason(), reason="this machine has a GPU")
def test_vram_without_a_gpu_is_one_message(cli):
    earlier = cli.folder / "earlier.json"
    earlier.write_text("precious")
    outcome = cli("run --target-seg-type vram -o", earlier)
    assert (outcome.status, outcome.stdout, earlier.read_text()) == (1, "", "precious")
    assert outcome.stderr.splitlines() == [f"not saved: {earlier} is left as it was", outcome.error]
    assert outcome.error.count("VRAM needs a GPU") == 1


def test_a_busy_port_is_one_message(cli):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        outcome = cli(f"target --listen 127.0.0.1:{holder.getsockname()[1]}")
    assert outcome.status == 1
    assert "already in use" in outcome.error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_from_windows_works_and_the_command_line_wins(cli, encoding):
    config = cli.folder / "sweep.toml"
    config.write_bytes('Block-Size = ["4K", 8192]\r\n\r\nop_type = "READ"\r\nbatch_size = 2\r\n'.encode(encoding))
    points = cli("run --batch_size 3 --config", config, *SMALL).verified_points()
    assert [(p["block_bytes"], p["op"], p["batch"]) for p in points] == [(4096, "read", 3), (8192, "read", 3)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("blok_size = 1", "did you mean 'block_size'"),
        ("a = ", "not valid TOML"),
        ("a = " + "[" * 9999, "nested too deeply"),
    ],
    ids=["misspelt", "cut off", "nested"],
)
def test_a_bad_config_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_config(tmp_path / "bad.toml", ["block_size"])


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/sweeps.md").read_text()
    assert [field.name for field in dataclasses.fields(Sweep) if f"`{option_name(field.name)}" not in manual] == []

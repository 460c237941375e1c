"""nixlbench's command line, without a second process."""

import codecs
import dataclasses
from pathlib import Path

import pytest

from tests.fixtures.harness import ROOT, Outcome, words
from tests.fixtures.nixlbench_commands import CI, VRAM
from xferbench import interrupts
from xferbench.backends.support import nixl_library
from xferbench.cli.main import run_command
from xferbench.gpu import driver
from xferbench.nixlbench import arguments, table
from xferbench.nixlbench.flag_help import FLAG_HELP
from xferbench.nixlbench.flags import Flags
from xferbench.nixlbench.plan import Plan
from xferbench.nixlbench.study import Figures
from xferbench.results.model import Latency, SweepPoint
from xferbench.sweep.case import Flow

ETCD = "--etcd_endpoints http://127.0.0.1:2379"
ASIO = "--runtime_type=ASIO --asio_port=12345"

# From ai-dynamo/nixl's READMEs, CI script, user guide and issue tracker; with the rows they mean, or the refusal.
USERS_LINES = {
    f"{ETCD} --backend UCX": 15,
    f"{ETCD} --backend UCX {VRAM}": 15,
    f"{ETCD} --backend UCX --num_threads 4 --enable_pt --progress_threads 2": 15,
    f"{ETCD} --backend UCX --device_list mlx5_0,mlx5_1": "--device_list mlx5_0,mlx5_1",
    f"{ETCD} --backend GPUNETIO --gpunetio_device_list 0,1": "GPUNETIO",
    f"{ETCD} --worker_type nvshmem {VRAM}": 15,
    "--config_file nixlbench.toml": 2,
    "--backend POSIX --filepath /mnt/storage/testfile --posix_api_type URING --storage_enable_direct": 15,
    "--backend GDS --filepath /mnt/storage/testfile --gds_batch_pool_size 64 --gds_batch_limit 256": 15,
    "--backend GDS_MT --filepath /mnt/storage/testfile --gds_mt_num_threads 8": 15,
    "--backend=GUSLI --device_list=11:F:./store0.bin --num_initiator_dev=1 --num_target_dev=1 --op_type=WRITE": "GUSLI",
    "--backend INFINIA --infinia_config_file infinia.conf --initiator_seg_type DRAM --target_seg_type DRAM "
    "--num_iter 16": "INFINIA",
    "--backend GDS --max_batch_size 5958 --max_block_size 589824 --start_batch_size 5958 --start_block_size 589824 "
    "--target_seg_type VRAM": 1,
    "--check_consistency True --initiator_seg_type VRAM --max_batch_size 22500 --max_block_size 16384 "
    "--start_batch_size 22500 --start_block_size 16384 --target_seg_type VRAM --total_buffer_size 368640000": 1,
    f"{CI} --backend POSIX --op_type READ --check_consistency": 1,
    f"{ASIO} {CI} --backend UCX --op_type READ --initiator_seg_type DRAM --target_seg_type DRAM --check_consistency": 1,
    f"{ASIO} {CI} --backend UCX --op_type WRITE --initiator_seg_type VRAM --target_seg_type DRAM "
    "--check_consistency": 1,
    f"{ASIO} {CI} --backend UCX --op_type READ {VRAM} --check_consistency": 1,
    f"{ETCD} {CI} --benchmark_group ci1 --backend UCX --op_type WRITE --initiator_seg_type DRAM "
    "--target_seg_type VRAM --check_consistency": 1,
    "--runtime_type ASIO --asio_address 127.0.0.1 --asio_port 12345 --backend UCX": 15,
    f"{ETCD} --backend UCX {VRAM} --max_block_size 1073741824 --num_iter=128 --warmup_iter=32": 19,
    f"--backend UCX {VRAM} --enable_pt 0 --num_threads 1 --max_batch_size 1 --num_iter 64": 15,
    "--mode SG --backend UCX --num_initiator_dev 4 --num_target_dev 4": 15,
    "--mode SG --scheme manytoone --num_initiator_dev 4 --num_target_dev 1": 15,
}


@pytest.fixture
def nixlbench(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xferbench.nixlbench.process.rendezvous", lambda *_: pytest.fail("it went looking for a peer"))

    def run(*given):
        with interrupts.held():  # restores pytest's signal handlers
            status = run_command(["nixlbench", *words(given)])
        return Outcome(status, *capsys.readouterr(), None)

    return run


def parse(line):
    return arguments.parse(line.split(), pytest.fail)


def rows_of(stdout):
    return [tuple(map(int, line.split())) for line in stdout.splitlines() if line[:1].isdigit()]


@pytest.mark.parametrize(("line", "expected"), USERS_LINES.items(), ids=range(len(USERS_LINES)))
def test_users_lines_parse_and_are_planned_or_refused_by_name(nixlbench, line, expected):
    Path("nixlbench.toml").write_text('backend = "UCX"\nmax_block_size = 8192\n')
    assert isinstance(parse(line), Flags)
    outcome = nixlbench(line, "--dry-run")
    if isinstance(expected, int):
        assert (outcome.status, len(rows_of(outcome.stdout))) == (0, expected), outcome.stderr
    else:
        assert outcome.status == 1 and expected in outcome.error


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("-num_iter 5 --num-threads=0x10 -warmup-iter=010", {"num_iter": 5, "num_threads": 16, "warmup_iter": 10}),
        ("--num_iter x --num_iter 7", {"num_iter": 7}),
        ("--enable_pt --check_consistency=Y", {"enable_pt": True, "check_consistency": True}),
        ("--enable_pt True --recreate_xfer=t", {"enable_pt": True, "recreate_xfer": True}),
        ("--enable_pt 0 --check_consistency false --recreate_xfer=NO", {}),
        ("--enable_pt --noenable_pt", {}),
        ("--op_type read --max_block_size 1M --filepath=", {"op_type": "READ", "max_block_size": 1 << 20}),
        ("--backend CUDA_IPC -o a=b.json", {"backend": "cuda-ipc", "output": "a=b.json"}),
    ],
)
def test_gflags_syntax(line, changed):
    assert parse(line).changed() == changed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--num_itr 5", "did you mean 'num_iter'"),
        ("--num_iter", "--num_iter needs a value"),
        ("--filepath --enable_pt", "--filepath needs a value"),
        ("--noenable_pt=1", "takes no value"),
        ("--enable_pt=maybe", "--enable_pt: expected true or false"),
        ("--flagfile x", "use --config_file"),
        ("--num_iter 0", "--num_iter: must be from 1"),
        ("--start_block_size 0", "at least 1 byte"),
        ("--start_batch_size 2", "--start_batch_size (2) is above --max_batch_size (1)"),
        ("--scheme ring", "unknown scheme"),
        ("--mode XG", "unknown mode"),
        ("--backend UXC", "did you mean 'UCX'"),
        ("--asio_port 65536", "--asio_port"),
        ("--runtime_type ASIO --asio_address 127.0.0.1:80", "--asio_address"),
        ("--etcd_endpoints ftp://127.0.0.1", "not an endpoint"),
        ("--total_buffer_size 1M", "is above --total_buffer_size / --num_initiator_dev (1048576)"),
        ("--num_threads 3", "the next such value is 8589934593"),
        ("--num_initiator_dev 2", "pairwise needs equal device counts"),
        ("--runtime_type ASIO --num_initiator_dev 2 --num_target_dev 2", "these flags need 4"),
        ("--backend POSIX --num_files 2", "must divide"),
        ("--backend POSIX --filenames a,b", "--num_files is 1"),
        ("--backend POSIX --posix_api_type POSIXAIO --initiator_seg_type VRAM", "POSIXAIO without NIXL's POSIX plugin"),
        ("--undefok=old --older=1", "unknown flag --older"),
        ("--backend POSIX --randomize_location_mode bytealigned", "bytealigned is not supported"),
        ("--use_device_api", "device API) is not supported"),
        ("--prepared_xfer --reregister_mem", "--prepared_xfer with"),
        ("--reregister_mem --pipeline_depth 2", "--reregister_mem with"),
        ("--config_file missing.toml", "cannot read config file missing.toml"),
    ],
)
def test_bad_flags_exit_1_and_name_the_cause(nixlbench, line, cause):
    outcome = nixlbench("--dry-run", line)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert cause in outcome.error


def test_rows_double_with_the_batch_innermost_and_iterations_are_rounded(nixlbench):
    outcome = nixlbench("--dry_run --start_block_size 1048576 --max_block_size 3000000 --max_batch_size 3")
    assert rows_of(outcome.stdout) == [
        (1 << 20, 1, 1008, 112), (1 << 20, 2, 1008, 112), (2 << 20, 1, 63, 7), (2 << 20, 2, 63, 7),
    ]  # fmt: skip
    assert outcome.stdout.startswith(
        "WARNING: Adjusting num_iter to 1008 to allow equal distribution to 1 threads\n"
        "WARNING: Adjusting warmup_iter to 112 to allow equal distribution to 1 threads\n"
        f"{'*' * 160}\nNIXLBench Configuration\n{'*' * 160}\n"
        f"{'Runtime (--runtime_type=[ETCD,ASIO])':60}: ETCD\n{'ETCD Endpoint':60}: http://localhost:2379\n"
    )
    assert f"\n{'Num iter (--num_iter=N)':60}: 1008\n" in outcome.stdout
    assert f"\n{'Use Device API (--use_device_api=[0,1])':60}: 0\n{'-' * 160}\n\nBlock Size (B)" in outcome.stdout
    assert Plan(parse("--num_threads 4 --warmup_iter 0")).iterations(2 << 20) == (16, 0)


def test_flags_become_the_sweeps_options():
    plan = Plan(parse("--num_initiator_dev 2 --num_target_dev 2 --device_list a,b --progress_threads 3 --enable_pt"))
    sweep = plan.sweep_on(1)
    assert (sweep.device_list, sweep.backend_param, sweep.enable_pt) == (("b",), ("num_threads=3",), True)
    assert Plan(parse("--backend nixl --progress_threads 3")).sweep.backend_param == ("num_threads=3",)
    plan = Plan(parse("--pipeline_depth 8 --total_buffer_size 128M"))
    assert (plan.slots(4096, 1), plan.slots(64 << 20, 1)) == (8, 2)
    assert Plan(Flags()).touched_bytes() == 64 << 20


@pytest.mark.parametrize("encode", [str.encode, lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()])
def test_the_command_line_wins_over_the_config_file(tmp_path, encode):
    (path := tmp_path / "a.toml").write_bytes(encode('num_iter = 32\n\nenable_pt = true\nOp-Type = "READ"\n'))
    assert parse(f"--noenable_pt --config_file {path}").changed() == {"num_iter": 32, "op_type": "READ"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("num_thread = 2", "unknown key 'num_thread' (did you mean 'num_threads'?)"),
        ("num_iter = 1.5", "--num_iter: 1.5 is not a whole number"),
        ("[global]\nnum_iter = 2", "not under [global]"),
        ("backend = UCX", "not valid TOML"),
    ],
)
def test_a_wrong_config_file_is_an_error(nixlbench, text, cause):
    Path("a.toml").write_text(text)
    outcome = nixlbench("--dry-run --config_file a.toml")
    assert outcome.status == 1 and cause in outcome.error


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--backend OBJ --obj_secret_key 271828 --obj_access_key 271828 --filepath x", 0),
        ("--backend AZURE_BLOB --azure_blob_connection_string 271828 --filepath x", 0),
        ("--obj_secret_key 271828 --azure_blob_connection_string=271828", 0),
        ("--obj_secret_kee=271828", 1),
        ("--obj_secret_key= 271828", 0),
        ("--num_iter --obj_secret_key=271828", 1),
        ("--etcd_endpoints http://me:271828@127.0.0.1:1", 1),
        ("--config_file a.toml", 1),
    ],
)
def test_no_secret_is_printed(nixlbench, line, status):
    Path("a.toml").write_text("obj_secret_key = 271828")
    outcome = nixlbench("--dry-run", line)
    assert outcome.status == status and outcome.stderr
    assert "271828" not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    "line",
    [
        "--version",
        "--old=1 --noolder --undefok old,older",
        "--prepared_xfer --recreate_xfer",
        "--reregister_mem --num_threads 2",
    ],
)
def test_what_nixlbench_takes_exits_0(nixlbench, line):
    outcome = nixlbench("--dry-run", line)
    assert outcome.status == 0 and outcome.stdout


@pytest.mark.parametrize(
    ("line", "parameters"),
    [
        ("GDS --gds_batch_limit 7", {"batch_pool_size=32", "batch_limit=7"}),
        ("GDS_MT --gds_mt_num_threads 8", {"thread_count=8"}),
        ("AZURE_BLOB --azure_blob_connection_string 271828", {"connection_string=271828"}),
    ],
)
def test_a_plugins_flags_become_its_parameters_and_secrets_are_not_repeated(line, parameters):
    plan = Plan(parse(f"--backend {line}"))
    assert (plan.sweep.backend, set(plan.sweep.backend_param)) == (("nixl-storage",), parameters)
    assert "271828" not in " ".join(plan.command())


def test_another_backends_flags_are_pointed_out_and_not_recorded(nixlbench):
    line = "--filepath /tmp --obj_secret_key 271828 --num_iter 16"
    assert "warning: --filepath has no effect with --backend UCX" in nixlbench("--dry-run", line).stderr
    assert Plan(parse(line)).command() == ["xferbench", "nixlbench", "--num_iter=16"]


def test_what_is_missing_is_named_before_waiting_for_a_peer(nixlbench, monkeypatch):
    monkeypatch.setattr(nixl_library, "_WHEELS", {13: "absent"})
    monkeypatch.setattr(driver, "unavailable_reason", lambda: "no driver")
    error = nixlbench().error
    assert "pip install" in error and "shm, cuda-ipc" in error
    assert "VRAM needs a GPU" in nixlbench("--backend cuda-ipc", VRAM).error


def test_help_and_the_manual_cover_the_flags(nixlbench):
    outcome = nixlbench("--help")
    assert outcome.status == 0 and "--large_blk_iter_ftr=N" in outcome.stdout
    manual = (ROOT / "docs/nixlbench.md").read_text()
    named = [field.name for field in dataclasses.fields(Flags) if field.metadata["help"]]
    assert [name for name in named if f"`--{name}" not in manual] == []
    assert FLAG_HELP.keys() <= set(named)
    assert "--use_device_api=[0,1]\n      Not supported." in outcome.stdout


def measured(seconds, transfers):
    phases_us = {
        "prepare": Latency(samples=2, mean=3, max=4),
        "post": Latency(samples=1000, mean=5, p99=6, max=99),
        "wait": Latency(samples=100, mean=7, p99=7.5, max=8),
    }
    shape = {"backend": "shm", "op": "write", "initiator_seg": "dram", "target_seg": "dram", "block_bytes": 1000}
    return SweepPoint(
        **shape, batch=4, transfers=transfers, bytes=4000 * transfers, seconds=seconds, phases_us=phases_us
    )


def test_columns_follow_nixlbenchs_formulas():
    plan = Plan(parse("--mode MG --num_initiator_dev 2 --num_target_dev 2 --num_threads 2"))
    # 500 iterations on each of 2 threads of 2 devices, in 8 ms: Avg Lat. = 8000 us / (500 x batch 4 x 2 devices).
    cells = ["4", "1.000000", "2.0", "3.0", "4.0", "5.0", "6.0", "7.0", "8.0"]
    assert table.row(plan, measured(0.008, 2000), []) == "1000".ljust(20) + "".join(cell.ljust(15) for cell in cells)


@pytest.mark.parametrize(
    ("rate", "capacity_gb_s", "util"),
    [("--link_gbit_s 40", None, "50.000000"), ("", 20, "25.000000"), ("", None, "nan")],
)
def test_the_aggregate_is_the_initiators_sum_over_their_real_links(rate, capacity_gb_s, util):
    plan = Plan(parse(f"--num_initiator_dev 2 --num_target_dev 2 {rate}"))
    pair_gb_s = capacity_gb_s and capacity_gb_s / 2
    pairs = [Figures(Flow(0, 0), 1000, 4_000_000, seconds, pair_gb_s, False) for seconds in (0.004, 0.001)]
    point = measured(0.004, 2000)
    assert table.row(plan, point, pairs).split()[2:6] == ["1.000000", "5.000000", util, "1.0"]
    assert "B/W (GB/Sec)   Aggregate B/W (GB/Sec)   Network Util (%)    Avg Lat." in table.header(plan)[0]

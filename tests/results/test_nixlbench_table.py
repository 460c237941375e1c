import json
from pathlib import Path

import pytest

from tests.fixtures.nixlbench_logs import log
from xferbench.results.nixlbench_table import parse


def stamped(text, header_prefix, row_prefixes):
    rows = iter(row_prefixes)
    return "\n".join((next(rows) if line[:1].isdigit() else header_prefix) + line for line in text.splitlines())


@pytest.mark.parametrize(
    "prefixes",
    [
        ("T10:00:01.123456Z stdout F ", "T10:00:02.12345Z stdout F ", "T10:00:03Z stdout F "),
        ("T10:00:01.1Z ", "T10:00:02.123456789Z ", "T10:00:03.12Z "),
        ("[9,0]<stdout>:", "[10,0]<stdout>:", "[9,0]<stdout>:"),
        ("[ 9.99] ", "[10.00] ", "[100.00] "),
        ("[10.00] ", "[ 9.99] ", "[    9.99] "),
        ("99.5 ", "100.25 ", "101 "),
        ("Dec  9 2026 node7: ", "Dec 10 2026 node12: ", "Dec 10 2026 n1: "),
        ("job-1  | ", "job-10 | ", ""),
    ],
)
def test_prefixes_of_varying_width_leave_the_rows_whole(prefixes):
    (result,) = parse(stamped(log(), prefixes[0], prefixes[1:]), "log")
    assert [(each.block_bytes, each.batch, each.bandwidth_gb_s) for each in result.points] == [
        (4096, 1, 2),
        (8192, 1, 4),
    ]
    assert result.warnings == []


@pytest.mark.parametrize("prefix", ["", "1700000000 ", "0: "])
@pytest.mark.parametrize("damage", [lambda row: row.rsplit(None, 1)[0], lambda row: f"{row[:2]}WARN x {row[2:]}"])
def test_a_damaged_row_is_said_and_never_read_as_another(prefix, damage):
    *lines, last = log().splitlines()
    (result,) = parse("\n".join(prefix + line for line in [*lines, damage(last)]), "log")
    assert [each.block_bytes for each in result.points] == [4096]
    assert "garbled" in result.warnings[0]


@pytest.mark.parametrize("backend", ["POSIX", "GDS", "GDS_MT", "HF3FS", "OBJ", "GUSLI", "AZURE_BLOB"])
def test_storage_tables_have_a_file_as_their_target(backend):
    point = parse(log(backend=backend, num_initiator_dev=2, num_threads=3), "log")[0].points[0]
    assert (point.initiator_seg, point.target_seg, point.scheme, point.threads) == ("dram", "file", None, 6)


@pytest.mark.parametrize(
    ("mode", "layout"), [("none", "contiguous"), ("blockaligned", "scattered"), ("bytealigned", "unaligned")]
)
def test_random_locations_are_a_layout(mode, layout):
    assert parse(log(randomize_location_mode=mode), "log")[0].points[0].layout == layout


def test_a_storage_table_describes_the_case_that_its_result_file_does(cli):
    flags = "--backend POSIX --max_block_size 4096 --total_buffer_size 1048576 --num_iter 16 --warmup_iter 16"
    outcome = cli("nixlbench", flags, "--randomize_location_mode blockaligned --output ours.json")
    assert outcome.status == 0, outcome.stderr
    Path(cli.folder, "theirs.log").write_text(outcome.stdout)
    compared = cli("compare theirs.log ours.json --format json").stdout
    assert [point["verdict"] for point in json.loads(compared)["points"]] == ["unclear"]

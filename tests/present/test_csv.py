import csv
import io
import json

import pytest

from tests.fixtures.samples import make_point, make_result
from xferbench.present.spreadsheet import format_csv
from xferbench.results.model import Placement, Share


def read_back(*results):
    return list(csv.DictReader(io.StringIO(format_csv(results))))


def test_nested_fields_are_flattened_and_numbers_round_trip():
    share = Share(op="read", initiator_device=0, target_device=1, bytes=2**60 + 1, bandwidth_gb_s=1e-9)
    point = make_point(
        bandwidth_gb_s=0.1 + 0.2, repeats_gb_s=[1 / 3, 2.0], shares=[share], placement={"target": Placement(cpus=[2])}
    )
    row, skipped = read_back(make_result([point, make_point(status="skipped", latency_us=None)]))
    assert float(row["bandwidth_gb_s"]) == 0.1 + 0.2
    assert json.loads(row["repeats_gb_s"]) == [1 / 3, 2.0]
    assert int(row["shares.0.bytes"]) == 2**60 + 1
    assert (row["latency_us.p50"], row["latency_us.p99"], row["verified"]) == ("0.41", "", "true")
    assert (row["placement.target.cpus"], row["run.build.mode"]) == ("[2]", "release")
    assert (skipped["status"], skipped["latency_us.p50"], skipped["shares.0.bytes"]) == ("skipped", "", "")


def test_the_header_does_not_depend_on_what_was_measured():
    full = format_csv([make_result([make_point()], label="x")])
    assert format_csv([make_result([], error="lost")]).splitlines() == full.splitlines()[:1]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_formulas_stay_text(text):
    (row,) = read_back(make_result([make_point(path=text, prepare_us=-1.5)], label=text))
    assert row["path"][0] == row["run.label"][0] == "'"
    assert row["prepare_us"] == "-1.5"


def test_a_point_stays_on_one_line():
    result = make_result([make_point(reason='a,"b"\nc\x1b')])
    assert len(format_csv([result]).splitlines()) == 2
    assert read_back(result)[0]["reason"] == r'a,"b"\nc\x1b'

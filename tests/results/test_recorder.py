"""The recorder's part in every kind of run."""

import os

import pytest

from xferbench import load
from xferbench.results.kinds import Invocation
from xferbench.results.model import CheckPoint, Mismatch, Suspect, SweepPoint, TimelineWindow
from xferbench.results.recorder import Recorder

SHAPE = {"backend": "shm", "op": "write", "initiator_seg": "dram", "target_seg": "dram", "block_bytes": 1, "batch": 1}


def test_a_point_that_comes_after_the_conclusion_changes_nothing(tmp_path):
    recorder = Recorder.start("sweep", [], Invocation(output=tmp_path / "result.json"), {})
    recorder.record(SweepPoint(**SHAPE, status="failed", reason="it stalled"))
    recorder.conclude()
    recorder.record(SweepPoint(**SHAPE), index=0)
    result = load(tmp_path / "result.json")
    assert (result.status, result.error, result.points[0].status) == ("failed", "it stalled", "failed")


def test_a_file_name_need_not_be_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    Recorder.start(
        "sweep", ["--filepath", name], Invocation(output=tmp_path / "result.json"), {"filepath": [name]}
    ).write()
    result = load(tmp_path / "result.json")
    assert result.command[1] == result.options["filepath"][0] == "caf\ufffd"


def start(path):
    return Recorder.start("sweep", [], Invocation(output=path), {})


@pytest.mark.parametrize("earlier", ["precious", "", None])
def test_a_run_with_nothing_to_keep_is_saved_only_where_nothing_is_lost(tmp_path, earlier):
    path = tmp_path / "result.json"
    if earlier is not None:
        path.write_text(earlier)
    recorder = start(path)
    recorder.write()
    recorder.record(SweepPoint(**SHAPE, status="skipped", reason="no plugin"))
    recorder.record(SweepPoint(**SHAPE, status="failed", reason="no target"))
    recorder.result.suspects = [Suspect(kind="unreachable", host="a", evidence="a never joined")]
    recorder.conclude()
    assert path.read_text() == earlier if earlier else load(path).error == "no target"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"status": "failed", "timeline": [TimelineWindow(seconds=1, gb_s=2)]},
        {"status": "failed", "mismatch": Mismatch(block=0, offset=0, expected=1, found=2, slot=0, stray=False)},
    ],
)
def test_figures_or_wrong_data_replace_an_earlier_file_and_keep_its_mode(tmp_path, fields):
    path = tmp_path / "result.json"
    path.write_text("earlier")
    path.chmod(0o640)
    start(path).record(SweepPoint(**SHAPE, **fields))
    assert (len(load(path).points), path.stat().st_mode & 0o777) == (1, 0o640)


@pytest.mark.parametrize("recovers", [True, False])
def test_a_run_outlives_a_failed_write_and_has_an_error_only_if_the_last_one_fails(tmp_path, recovers):
    path = tmp_path / "folder/result.json"
    recorder = start(path)
    path.parent.rmdir()
    recorder.record(SweepPoint(**SHAPE))
    if recovers:
        path.parent.mkdir()
    recorder.conclude()
    result = load(path) if recovers else recorder.result
    assert (result.status, len(result.points)) == ("ok", 1)
    assert result.error is None if recovers else result.error.startswith("cannot write")


def test_the_cause_of_a_skip_is_stored_without_its_secrets(tmp_path):
    recorder, cause = start(tmp_path / "result.json"), "http://me:hunter2@store does not answer"
    recorder.record(SweepPoint(**SHAPE, status="skipped", reason=f"{cause}; start it", cause=cause, remedy="start it"))
    recorder.conclude()
    assert "hunter2" not in (tmp_path / "result.json").read_text()


def test_a_fleets_checks_are_stored_without_their_secrets(tmp_path):
    recorder = start(tmp_path / "result.json")
    point = CheckPoint(**SHAPE, test="H2D", status="failed", reason="http://me:hunter2@store does not answer")
    recorder.result.checks["node0"] = [point]
    recorder.conclude()
    stored = (tmp_path / "result.json").read_text()
    assert "store does not answer" in stored
    assert "hunter2" not in stored

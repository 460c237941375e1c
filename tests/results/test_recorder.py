"""The recorder's part in every kind of run."""

import os

from xferbench import load
from xferbench.results.kinds import Invocation
from xferbench.results.model import SweepPoint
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

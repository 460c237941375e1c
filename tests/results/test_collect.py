import gzip

import pytest

import xferbench
from tests.fixtures.samples import make_point, make_result
from xferbench.errors import UsageError
from xferbench.results import store
from xferbench.results.collect import collect

RESULT = store.encode(make_result([make_point()]))


def test_a_folder_gives_each_result_once_and_passes_over_other_files(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    foreign = {"list.json": b"[1]", "lines.json": b"{}\n{}", "._b.json": b"\0", "plot.png": b"\0", "program": b"\0"}
    for name, content in ({"b.json": RESULT, "deep/A.JSON": RESULT} | foreign).items():
        (tmp_path / name).write_bytes(content)
    found = collect([tmp_path, tmp_path / "deep/../b.json"])
    assert [path.name for path, _ in found] == ["b.json", "A.JSON"]
    with pytest.raises(UsageError, match="not an xferbench result"):
        collect([tmp_path / "list.json"])


@pytest.mark.parametrize("content", [b"", RESULT[:7], RESULT[:-9], b"\0" * 99, RESULT.replace(b'"batch"', b'"b"')])
def test_a_damaged_result_in_a_folder_is_not_passed_over(tmp_path, content):
    (tmp_path / "good.json").write_bytes(RESULT)
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(UsageError, match=r"bad\.json"):
        collect([tmp_path])
    damaged = {}
    assert (len(collect([tmp_path], damaged.__setitem__)), len(damaged)) == (1, 1)


@pytest.mark.parametrize("name", ["holes.log", "packed.log.gz", "large.txt", "gone.out", "gone.json"])
def test_a_log_in_a_folder_that_cannot_be_read_is_not_passed_over(tmp_path, name):
    (tmp_path / "good.json").write_bytes(RESULT)
    (tmp_path / "a.out").write_bytes(b"\x7fELF\0")
    header = b"Block Size (B)  Batch Size  B/W (GB/Sec)\n"
    contents = {"holes.log": b"\0" * 9 + header, "packed.log.gz": gzip.compress(header), "large.txt": b"x" * (17 << 20)}
    if name in contents:
        (tmp_path / name).write_bytes(contents[name])
    else:
        (tmp_path / name).symlink_to("nowhere")
    damaged = {}
    assert len(collect([tmp_path], damaged.__setitem__)) == 1
    assert [name in str(error) for error in damaged.values()] == [True]


def test_a_report_does_not_replace_a_damaged_input_that_it_left_out(tmp_path):
    (tmp_path / "good.json").write_bytes(RESULT)
    (damaged := tmp_path / "bad.json").write_bytes(RESULT[:-9])
    with pytest.raises(UsageError, match="would overwrite"):
        xferbench.report(tmp_path, damaged, data_format="json", warn=lambda _: None)
    assert damaged.read_bytes() == RESULT[:-9]

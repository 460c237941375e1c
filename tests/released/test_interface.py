"""Programs written against a released main keep working. Add to the released files here; never change them."""

import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.fixtures.harness import ROOT, SMALL
from xferbench import core
from xferbench.core.loop import Burst, Loop
from xferbench.core.transfer import NativeTransfer
from xferbench.sweep.area import Area
from xferbench.sweep.layout import blocks_of

FOLDER = Path(__file__).parent
RELEASE = "bce26d8"
LAST_RELEASE = "c7f38e6"

PROGRAM = """
import xferbench
from xferbench.results.observer import Observer

class Log(Observer):
    calls = []
    def planned(self, result, points, repeats): self.calls.append(f"planned {len(points)}x{repeats}")
    def advanced(self): self.calls.append("advanced")
    def finished(self, point): self.calls.append(f"finished {point.block_bytes}")

sweep = xferbench.Sweep(block_size=["4K", 8192], op_type="write", total_buffer_size="4M", measure_time="4ms")
result = xferbench.run(sweep, output="first.json", label="mine", observer=Log())
xferbench.save(xferbench.load("first.json"), "second.json")
again = xferbench.load("second.json")
assert isinstance(again, xferbench.Result) and isinstance(again.points[0], xferbench.SweepPoint)
print(again.status, again.label, all(point.verified and point.ceiling_gb_s for point in again.points), *Log.calls)
"""


def test_released_commands_flags_names_and_arguments_are_there_and_none_newly_required(cli):
    described = cli(program=(sys.executable, "-P", FOLDER / "interface.py"))
    assert described.status == 0, described.stderr
    released = {fact for path in FOLDER.glob("interface-*.txt") for fact in path.read_text().splitlines()}
    now = set(described.stdout.splitlines())
    assert sorted(released - now - {fact.removesuffix(" (optional)") for fact in now}) == []
    required = [fact for fact in now if re.search(r" (keyword|argument \d+) \w+$", fact)]
    assert len(required) > 50
    assert [fact for fact in required if fact.split()[0] in released and fact not in released] == []


def test_a_released_program_runs(cli):
    outcome = cli(program=(sys.executable, "-P", "-c", PROGRAM))
    expected = "ok mine True planned 2x1 advanced finished 4096 advanced finished 8192\n"
    assert outcome.stdout == expected, outcome.stderr


def test_scattered_blocks_lie_where_the_release_put_them():
    blocks = blocks_of(Area(100, 3, "scattered", slots=2, seed=5), "initiator")
    assert blocks.local.tolist() == [[4352, 4224, 4096], [4480, 4608, 4736]]
    assert blocks.remote.tolist() == [[4608, 4352, 4480], [4736, 4224, 4096]]


def test_the_header_still_declares_and_the_core_still_exports_all_that_was_released():
    def declarations(path):
        code = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        return {" ".join(each.split()) for each in re.split(r"\n\s*\n|\n(?=XB_EXPORT)", code)} - {""}

    released = declarations(FOLDER / f"xferbench-{RELEASE}.h")
    now = " ".join(declarations(ROOT / "xferbench/core/xferbench.h"))
    assert [each for each in released if not each.startswith("#") and each not in now] == []
    exported = [re.search(r"(xb_\w+)\(", each)[1] for each in released if each.startswith("XB_EXPORT")]
    assert len(exported) == 6
    assert all(map(core.address_of, exported))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Environment variables under which the command is the released one, built from git's history."""
    archive = subprocess.run(["git", "archive", LAST_RELEASE, "xferbench", "backends"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {LAST_RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    sources = [*folder.glob("xferbench/core/*.c"), *folder.glob("backends/*.c")]
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", '-DXB_COMMIT="released"', "-Ixferbench/core"]
    subprocess.run(["cc", *flags, "-o", "xferbench/core/libxferbench.so", *sources], cwd=folder, check=True)
    # An editable install's import hook would win over PYTHONPATH.
    (folder / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [hook for hook in sys.meta_path if 'ScikitBuild' not in type(hook).__name__]\n"
    )
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("released_role", ["initiator", "target"])
def test_a_side_of_the_last_release_and_one_of_this_say_which_to_upgrade(cli, release, released_role):
    target = cli.target(env=release if released_role == "target" else None)
    options = f"initiator --target {target.address} --backend tcp --block-size 4K"
    outcome = cli(options, *SMALL, env=release if released_role == "initiator" else None)
    older = f"the target at {target.address}" if released_role == "target" else "the connecting side"
    assert outcome.status == 1
    assert f"upgrade xferbench on {older}" in outcome.error


def test_a_native_transfer_takes_none_for_its_thread_hooks():
    transfer = NativeTransfer("", None, "xb_null_post", enter_thread=None, leave_thread=None)
    (timing,) = Loop().run([Burst(transfer, 1, 0, count=4)])
    assert timing.done == 4

"""What container/offline.py and its install.sh refuse. installs.py fills and installs real folders."""

import shutil
import subprocess
import sys

import pytest

from tests.fixtures.harness import ROOT


def test_a_folder_that_holds_something_is_left_alone(tmp_path):
    (tmp_path / "notes").touch()
    done = subprocess.run([sys.executable, ROOT / "container/offline.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2 and "is not an empty folder" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    ("version", "arguments", "cause"),
    [
        ("3.99", ["new"], "is for Python 3.99"),
        (f"3.{sys.version_info.minor}", ["taken"], "holds another Python"),
        ("3.11", [], "give the place"),
        ("3.11", ["--help"], "give the place"),
    ],
)
def test_the_installer_refuses_before_it_writes(tmp_path, version, arguments, cause):
    shutil.copy(ROOT / "container/install.sh", tmp_path)
    (tmp_path / "python-version").write_text(f"{version}\n")
    (tmp_path / "taken/bin").mkdir(parents=True)
    (tmp_path / "taken/bin/python").touch()
    before = sorted(tmp_path.rglob("*"))
    command = ["env", f"PYTHON={sys.executable}", "sh", "install.sh", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and cause in done.stderr
    assert sorted(tmp_path.rglob("*")) == before

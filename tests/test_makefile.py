"""What the Makefile asks of pip, with stand-ins for pip and nvidia-smi."""

import os
import re
import subprocess

import pytest

from tests.fixtures.harness import ROOT


@pytest.fixture
def install(tmp_path):
    """Runs `make install`, and gives the torch requirements that pip got."""
    (programs := tmp_path / "bin").mkdir()
    for name, script in {"pip": 'echo "pip got $*"', "python": "", "nvidia-smi": 'echo "$VERSION"'}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)

    def run(*arguments, driver=""):
        variables = {"PATH": f"{programs}:{os.environ['PATH']}", "VERSION": driver}
        command = ["make", "-s", "install", f"VENV={tmp_path}", *arguments]
        ran = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        return re.findall(r"pip got .*(torch\S*)", ran.stdout) if ran.returncode == 0 else ran.stderr

    return run


@pytest.mark.parametrize(("driver", "version"), [("570.86.15", "2.10.0"), ("580.65.06", "2.13.0"), ("", "2.13.0")])
def test_the_driver_chooses_torch(install, driver, version):
    assert install(driver=driver) == [f"torch=={version}"]


def test_a_later_choice_takes_effect_and_holds(install):
    assert install() == ["torch==2.13.0"]
    assert install() == []
    assert install("CUDA=12") == ["torch==2.10.0"]
    assert install() == []
    assert install("TORCH=torch>=2.8") == ["torch>=2.8"]
    assert install("--always-make") == ["torch>=2.8"]


def test_an_unknown_cuda_is_refused(install):
    assert "give CUDA=12 or CUDA=13" in install("CUDA=12.4")

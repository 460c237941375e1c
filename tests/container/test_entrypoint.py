"""The scripts that run inside the image, in a folder laid out like it, with a stand-in for the benchmark."""

import hashlib
import shutil
import subprocess
from dataclasses import dataclass

import pytest

from tests.fixtures.container_engine import ROOT

STAND_IN = """#!/bin/sh
printf '%s\\0' "$$" "$XFERBENCH_CORE_LIBRARY" "$CC" "$@"
exit 7
"""


@dataclass
class Started:
    core: str
    compiler: str
    arguments: list


@pytest.fixture
def image(tmp_path):
    for folder in ("bin", "libexec", "triton", "venv/bin", "tools"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "container/entrypoint.sh", tmp_path / "bin/xferbench")
    shutil.copy(ROOT / "container/triton-cc.sh", tmp_path / "libexec")
    (tmp_path / "venv/bin/xferbench").write_text(STAND_IN)
    (tmp_path / "venv/bin/xferbench").chmod(0o755)
    for tool in ("dirname", "tr"):
        (tmp_path / "tools" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def start(image, *arguments, **variables):
    """What the benchmark was started with."""
    command, variables = [image / "bin/xferbench", *arguments], {"PATH": str(image / "tools"), **variables}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        pid, core, compiler, *given = process.stdout.read().split("\0")[:-1]
    # It became the very process that was started, so signals reach it.
    assert (process.returncode, int(pid.split()[-1])) == (7, process.pid)
    return Started(core, compiler, given)


@pytest.mark.parametrize(
    ("given", "mode", "passed_on"),
    [
        ("", None, "run"),
        ("--backend tcp", None, "run --backend tcp"),
        ("target --once", None, "target --once"),
        ("--help", None, "--help"),
        ("--build-mode debug", "debug", "run"),
        ("--build-mode release --version", "release", "--version"),
        ("--build_mode=DebugOptimized target", "debugoptimized", "target"),
        ("run --seed 1 --build-mode debug -o a.json", "debug", "run --seed 1 -o a.json"),
    ],
)
def test_picks_the_core_and_the_command(image, given, mode, passed_on):
    started = start(image, *given.split())
    assert started.core == (f"{image}/cores/{mode}/libxferbench.so" if mode else "")
    assert started.arguments == passed_on.split()


def test_arguments_stay_text(image):
    arguments = ["run", "--label", "a  b; $(id) *\n'\"", ""]
    assert start(image, "--build-mode", "debug", *arguments).arguments == arguments


@pytest.mark.parametrize("given", ["--build-mode", "--build-mode=", "--build-mode fast", "--build-mode run"])
def test_unknown_mode_is_refused(image, given):
    done = subprocess.run([image / "bin/xferbench", *given.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "use release, debugoptimized or debug" in done.stderr


def test_triton_gets_the_stand_in_only_where_there_is_no_compiler(image):
    assert start(image).compiler == f"{image}/libexec/triton-cc.sh"
    assert start(image, CC="tcc").compiler == "tcc"
    (image / "tools/gcc").symlink_to(shutil.which("true"))
    assert start(image).compiler == ""


def test_triton_gets_only_a_module_built_from_the_same_source(image):
    source, module = image / "driver.c", image / "cuda_utils.so"
    (image / "triton" / f"{hashlib.sha256(b'known').hexdigest()}.so").write_text("prebuilt")
    command = [image / "libexec/triton-cc.sh", source, "-O3", "-shared", "-o", module, "-lcuda"]

    source.write_text("another")
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, module.exists()) == (1, False)
    assert "Triton 3.7" in refused.stderr

    source.write_text("known")
    subprocess.run(command, check=True)
    assert module.read_text() == "prebuilt"

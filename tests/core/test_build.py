"""The three build modes, other CPUs, and the wheel."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.fixtures.harness import ROOT, SMALL, environment


def build_core(folder, build_type, *options):
    configure = ["cmake", "-S", ROOT / "xferbench/core", "-B", folder, f"-DCMAKE_BUILD_TYPE={build_type}"]
    subprocess.run([*configure, "-DXFERBENCH_WERROR=ON", *options], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cmake", "--build", folder], check=True, stdout=subprocess.DEVNULL)
    return {"XFERBENCH_CORE_LIBRARY": str(folder / "libxferbench.so")}


@pytest.fixture(scope="module")
def debug_core(tmp_path_factory):
    return build_core(tmp_path_factory.mktemp("debug"), "Debug")


@pytest.mark.system
def test_the_optimised_debug_build_knows_its_mode(cli):
    assert "debugoptimized build" in cli("--version", env=build_core(cli.folder, "RelWithDebInfo")).stdout


def test_the_mode_comes_from_the_core_and_not_from_the_variable(cli, debug_core):
    assert "(debug build" in cli("--version", env=debug_core | {"XFERBENCH_BUILD_MODE": "release"}).stdout


def test_sides_of_different_modes_work_together_and_the_debug_one_is_warned_about(cli, debug_core):
    target = cli.target(env=debug_core)
    outcome = cli("initiator --block-size 4K --target", target.address, *SMALL)
    outcome.verified_points()
    assert outcome.result["hosts"][1]["build"]["mode"] == "debug"
    assert "the target is a debug build, so its numbers are low" in outcome.stderr


def test_a_debug_core_checks_every_descriptor(debug_core):
    program = """
import numpy as np
from xferbench.core import cpu_copy
from xferbench.core.transfer import Blocks
from xferbench.memory.dram import DramRegion
region = DramRegion.allocate(1)
inside, outside = np.array([[0, 64]], np.uint64), np.array([[0, region.size_bytes - 63]], np.uint64)
cpu_copy.prepare("memcpy", "write", Blocks(64, inside, outside), region, region).post(0)
"""
    ran = subprocess.run(
        [sys.executable, "-P", "-c", program], env=environment(debug_core), capture_output=True, text=True
    )
    assert "Assertion" in ran.stderr
    assert "region_bytes" in ran.stderr


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs a cross compiler for Arm")
@pytest.mark.system
def test_the_core_builds_for_arm(tmp_path):
    core = build_core(tmp_path, "Release", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc")
    assert b"xb_copy_nt_stnp" in Path(core["XFERBENCH_CORE_LIBRARY"]).read_bytes()


@pytest.mark.system
def test_a_release_wheel_from_the_source_archive_runs_outside_the_checkout(tmp_path):
    variables = {
        name: value for name, value in environment().items() if not name.startswith(("XFERBENCH", "PYTHONPATH"))
    }
    build = [
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "-Ccmake.define.XFERBENCH_WERROR=ON",
        "-o",
        tmp_path,
        ROOT,
    ]
    subprocess.run(build, check=True, env=variables, cwd=tmp_path, stdout=subprocess.DEVNULL)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    # A bare environment, so that the editable install cannot stand in for a file that the wheel lacks.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    variables["PYTHONPATH"] = f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"
    command = [tmp_path / "bare/bin/python", "-m", "xferbench", "run", "--block-size", "4K", *SMALL]
    ran = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
    assert "release build" in ran.stdout
    assert len(list(tmp_path.glob("results/runs/*.json"))) == 1
    assert (tmp_path / "site/xferbench/gpu/table_copy.cu").exists()
    assert (tmp_path / "site/xferbench/py.typed").exists()

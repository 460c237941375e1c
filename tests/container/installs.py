"""Installs from a folder on an offline node with glibc 2.28, and from a git URL. `make test-container` runs it."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.fixtures.container_engine import Containers, Engine, output_of
from tests.fixtures.harness import ROOT
from tests.fixtures.parts import require_program

pytestmark = pytest.mark.timeout(900)

NODE_IMAGE = "localhost/xferbench-test:glibc-2.28"
TORCH = os.environ.get("XFERBENCH_TEST_TORCH") or "torch"


@pytest.fixture(scope="module")
def on_node(tmp_path_factory):
    """Runs a script where there is RHEL 8's glibc, Python and a shell, but no network and no compiler."""
    for program in ("micromamba", "busybox"):
        require_program(program)
    engine, scratch = Engine(), tmp_path_factory.mktemp("node")
    sysroot = f"sysroot_linux-{platform.machine().removeprefix('x86_')}=2.28"
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    create = ("micromamba", "create", "-qy", "--channel=conda-forge", "--prefix", scratch / "python")
    output_of(*create, python, sysroot, "libstdcxx")
    root = scratch / "root"
    (libraries,) = scratch.glob("python/*/sysroot/lib64")
    shutil.copytree(libraries, root / "lib64", ignore=lambda _, names: [name for name in names if ".so" not in name])
    for name in ("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"):  # manylinux expects these of every system
        shutil.copy(scratch / "python/lib" / name, root / "lib64")
    (root / "lib").symlink_to("lib64")
    (root / "bin").mkdir()
    for program in ("sh", "dirname", "grep"):
        shutil.copy(shutil.which("busybox"), root / "bin" / program)
    output_of("tar", "-C", root, "-cf", scratch / "root.tar", ".")
    engine("import", scratch / "root.tar", NODE_IMAGE)
    containers = Containers(engine, scratch)

    def run_script(folder, script):
        (containers.results / "script.sh").write_text(script)
        shutil.rmtree(containers.results / "runs", ignore_errors=True)
        flags = f"--volume {scratch}/python:/python:ro,z --volume {folder}:/folder:ro,z --tmpfs /tmp --workdir /work"
        flags += " --env PATH=/bin:/python/bin"
        outcome = containers.start(NODE_IMAGE, "sh -e results/script.sh", flags=flags).finish(600)
        outcome.output = next(containers.results.glob("runs/*.json"), None)
        return outcome

    yield run_script
    containers.close()


@pytest.mark.parametrize("option", ["--slim", pytest.param(f"--with={TORCH}", marks=pytest.mark.long)])
def test_a_folder_installs_offline_on_glibc_2_28_and_runs_the_default_sweep(on_node, tmp_path, option):
    output_of(sys.executable, ROOT / "container/offline.py", option, tmp_path / "folder")
    assert len(list(tmp_path.glob("folder/xferbench-*-py3-none-manylinux_2_28_*.whl"))) == 1
    outcome = on_node(tmp_path / "folder", "sh /folder/install.sh /opt/x\n/opt/x/bin/xferbench run")
    assert max(point["block_bytes"] for point in outcome.verified_points()) == 64 << 20
    assert outcome.result["hosts"][0]["libraries"]["libc"] == "glibc 2.28"


def test_a_git_url_installs(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    output_of(sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    # -S keeps the editable install out of sight.
    paths = os.pathsep.join([str(tmp_path), *(path for path in sys.path if path.endswith("site-packages"))])
    command = [sys.executable, "-S", "-P", "-m", "xferbench", "--version"]
    version = subprocess.run(command, env={"PYTHONPATH": paths}, capture_output=True, text=True, check=True).stdout
    assert f"commit {output_of('git', '-C', ROOT, 'rev-parse', '--short=12', 'HEAD')}" in version

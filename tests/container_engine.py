"""A real container engine for tests/container_images.py, and the base image and wheels that builds need."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.harness import Running, environment, words

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "build" / "container"
BUILD_SCRIPT = ROOT / "container" / "build.sh"
OWN_BASE = "localhost/xferbench-test-base:bookworm"
# crun, and podman's default limits, need rights that a sandbox often lacks.
SANDBOX_FLAGS = ("--runtime=runc", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def succeeds(*command, limit_s=120):
    try:
        return subprocess.run(command, capture_output=True, timeout=limit_s).returncode == 0
    except subprocess.TimeoutExpired:
        return False


class Engine:
    """docker or podman, whichever build.sh takes."""

    def __init__(self):
        planned = output_of(BUILD_SCRIPT, "--dry-run").split()
        self.name = planned[0]
        if not (shutil.which(self.name) and succeeds(self.name, "info")):
            pytest.exit("this needs docker or podman; on Debian: apt-get install podman runc debootstrap", 1)
        self.flags = SANDBOX_FLAGS if self.name == "podman" and shutil.which("runc") else ()
        (default_base,) = [word.removeprefix("BASE_IMAGE=") for word in planned if word.startswith("BASE_IMAGE=")]
        self.base = self._find_base(default_base)

    def __call__(self, *arguments):
        return output_of(self.name, *arguments)

    def _find_base(self, default):
        for image in (default, OWN_BASE):
            if succeeds(self.name, "image", "inspect", image):
                return image
        print(f"\npulling {default}")
        if succeeds(self.name, "pull", default):
            return default
        self._bootstrap()
        return OWN_BASE

    def _bootstrap(self):
        if os.geteuid() != 0 or not shutil.which("debootstrap"):
            pytest.exit("no image registry answers, and making a base image needs root and debootstrap", 1)
        mirrors = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
        if not mirrors:
            pytest.exit("no image registry answers, and apt knows no Debian mirror; run apt-get update", 1)
        print(f"no image registry answers, so making {OWN_BASE} from apt's mirror")
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            output_of("debootstrap", "--variant=minbase", "bookworm", f"{folder}/root", mirrors[0])
            output_of("tar", "-C", f"{folder}/root", "--exclude=*.deb", "-cf", f"{folder}/root.tar", ".")
            self("import", f"{folder}/root.tar", OWN_BASE)

    def build_command(self, *options):
        return [BUILD_SCRIPT, "--base-image", self.base, *options, "--", "--network=host", *self.flags]


def fill_wheelhouse(extra_requirements):
    """A folder of wheels for Debian 12's Python, downloaded anew only when the requirements change."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = [*project["build-system"]["requires"], *project["project"]["dependencies"], *extra_requirements]
    folder = CACHE / f"wheels-{hashlib.sha256(repr(requirements).encode()).hexdigest()[:12]}"
    if not folder.is_dir():
        print(f"\ndownloading wheels to {folder}")
        shutil.rmtree(CACHE, ignore_errors=True)
        download = (sys.executable, "-m", "pip", "download", "--python-version=3.11", "--only-binary=:all:")
        output_of(*download, "-qq", "--dest", CACHE / "partial", *requirements)
        (CACHE / "partial").rename(folder)
    return folder


class Containers:
    """Starts containers whose results land in one folder. They have no network unless `flags` gives them one."""

    def __init__(self, engine, folder):
        self._engine, self._folder = engine, folder
        self._started = []
        self.results = folder / "results"
        self.results.mkdir()
        self.results.chmod(0o777)

    def start(self, image, *arguments, flags=""):
        name, given, flags = f"xferbench-test-{os.urandom(4).hex()}", words(arguments), flags.split()
        if "--network" not in flags:
            flags += ["--network", "none"]
        if {"run", "initiator"} & set(given):
            given += ["-o", f"results/{name}.json"]
        command = [self._engine.name, "run", *self._engine.flags, "--name", name, *flags]
        command += ["--volume", f"{self.results}:/work/results:z", image, *given]
        running = Running(command, self._folder, name, self.results / f"{name}.json", environment())
        running.name = name
        self._started.append(running)
        return running

    def __call__(self, image, *arguments, flags=""):
        return self.start(image, *arguments, flags=flags).finish()

    def target(self, image, *arguments, flags=""):
        running = self.start(image, "target", *arguments, flags=flags)
        running.wait_for_stderr("listening on")
        return running

    def close(self):
        while self._started:
            running = self._started.pop()
            succeeds(self._engine.name, "kill", running.name)
            succeeds(self._engine.name, "rm", "--force", running.name)
            running.process.wait(30)

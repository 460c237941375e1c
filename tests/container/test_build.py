"""container/build.sh, against stand-in engines. images.py builds real images."""

import os
import shlex
import shutil
import subprocess

import pytest

import xferbench
from tests.fixtures.container_engine import BUILD_SCRIPT, ROOT
from tests.fixtures.harness import environment, words

DEFAULT_BASE = "docker.io/library/debian"


@pytest.fixture
def build(tmp_path):
    """Runs the script. An engine that works prints its name and arguments, and exits with 7."""

    def run(*arguments, working=("docker", "podman"), script=BUILD_SCRIPT):
        for name in ("docker", "podman"):
            works = f'[ "$1" = info ] && exit; printf "%s\\n" {name} "$@"; exit 7'
            (tmp_path / name).write_text(f"#!/bin/sh\n{works if name in working else 'echo no daemon >&2; exit 1'}\n")
            (tmp_path / name).chmod(0o755)
        variables = environment({"PATH": f"{tmp_path}:{os.environ['PATH']}", "XFERBENCH_COMMIT": ""})
        return subprocess.run([script, *words(arguments)], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def values(done, option):
    given = done.stdout.splitlines()
    return [given[index + 1] for index, word in enumerate(given) if word == option]


def build_arguments(done):
    return dict(value.split("=", 1) for value in values(done, "--build-arg"))


@pytest.mark.parametrize(
    ("option", "mode"),
    [("", "release"), ("--build-type debug", "debug"), ("--build_type=DebugOptimized", "debugoptimized")],
)
def test_mode_is_built_and_is_part_of_the_tag(build, option, mode):
    done = build(option)
    assert done.returncode == 7
    assert (build_arguments(done)["BUILD_TYPE"], build_arguments(done)["VERSION"]) == (mode, xferbench.__version__)
    assert values(done, "--tag") == [f"xferbench:{mode}", f"xferbench:{xferbench.__version__}-{mode}"]
    assert ("warning" in done.stderr) == (mode != "release")


@pytest.mark.parametrize("mode", ["release", "debug"])
def test_a_slim_image_has_tags_of_its_own(build, mode):
    done = build("--slim --build-type", mode)
    assert build_arguments(done)["SLIM"]
    assert values(done, "--tag") == [f"xferbench:{mode}-slim", f"xferbench:{xferbench.__version__}-{mode}-slim"]
    assert "SLIM" not in build_arguments(build("--build-type", mode))


@pytest.mark.parametrize(
    ("options", "base"),
    [
        ("", f"{DEFAULT_BASE}:bookworm-slim"),
        ("--base-image-tag trixie", f"{DEFAULT_BASE}:trixie"),
        ("--base-image ubuntu:24.04", "ubuntu:24.04"),
        ("--base-image localhost:5000/ubuntu --base-image-tag 24.04", "localhost:5000/ubuntu:24.04"),
    ],
)
def test_base_image(build, options, base):
    assert build_arguments(build(options))["BASE_IMAGE"] == base


def test_options_reach_the_engine(build):
    done = build("--tag mine:1 --arch aarch64 --no-cache --torch 2.13.0 --with a --with b>=2 -- --label --help")
    assert (values(done, "--tag"), values(done, "--platform")) == (["mine:1"], ["linux/arm64"])
    assert (build_arguments(done)["TORCH"], build_arguments(done)["WITH"]) == ("torch==2.13.0", "a b>=2")
    assert "--no-cache" in done.stdout.splitlines()
    assert done.stdout.splitlines()[-3:] == ["--label", "--help", str(ROOT.resolve())]


def test_dry_run_prints_the_same_command_and_builds_nothing(build, tmp_path):
    wheels = tmp_path / "my $wheels; 'here'"
    wheels.mkdir()
    (wheels / "a.whl").touch()
    planned, done = build("--dry-run --wheelhouse", wheels), build("--wheelhouse", wheels)
    assert planned.returncode == 0
    assert shlex.split(planned.stdout) == done.stdout.splitlines()
    assert values(done, "--build-context") == [f"wheels={wheels}"]


def test_a_changed_wheel_changes_the_cache_key(build, tmp_path):
    keys = []
    for content in ("one", "one", "two"):
        (tmp_path / "a.whl").write_text(content)
        keys.append(build_arguments(build("--wheelhouse ."))["WHEELHOUSE"])
    assert keys[0] == keys[1] != keys[2]


def test_commit_says_whether_the_sources_differ_from_it(build, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "container", checkout / "container")
    shutil.copy(ROOT / "pyproject.toml", checkout)

    def recorded():
        return build_arguments(build(script=checkout / "container/build.sh")).get("COMMIT")

    assert recorded() is None
    for command in ("init", "add .", "commit --no-gpg-sign -m first", "rev-parse --short=12 HEAD"):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *command.split()]
        commit = subprocess.run(git, cwd=checkout, check=True, capture_output=True, text=True).stdout.strip()
    assert recorded() == commit
    (checkout / "container/Dockerfile").write_text("FROM scratch")
    assert recorded() == f"{commit}-dirty"


@pytest.mark.parametrize(
    ("options", "working", "engine"),
    [("", "docker podman", "docker"), ("", "podman", "podman"), ("--engine Podman", "docker podman", "podman")],
)
def test_takes_the_engine_that_works(build, options, working, engine):
    assert build(options, working=working).stdout.split()[:2] == [engine, "build"]


def test_says_why_no_engine_works(build):
    done = build(working=())
    assert done.returncode == 1
    assert "docker: no daemon\n  podman: no daemon" in done.stderr
    assert build("--engine docker", working=["podman"]).returncode == 1
    assert build("--dry-run", working=()).stdout.startswith("docker build ")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--build-type fast", "'fast'; use release, debugoptimized or debug"),
        ("--build-type", "needs a value"),
        ("--build-type=", "needs a value"),
        ("--tag --no-cache", "needs a value"),
        ("--no-cache=false", "takes no value"),
        ("-- --build-arg BUILD_TYPE=debug", "--build-type"),
        ("--slim --torch 2.13.0", "--slim has no torch"),
        ("--slim --rocm 7.1", "--slim has no torch"),
        ("--arch riscv", "'riscv'"),
        ("--engine lxc", "'lxc'"),
        ("--pull", "go after --"),
        ("--ucx /src", "--with nixl-cu13"),
        ("--base-image ubuntu:24.04 --base-image-tag 22.04", "already has a tag"),
        ("--rocm latest", "give a version"),
        ("--rocm 7.1 --arch aarch64", "no ROCm build"),
        ("--wheelhouse missing", "not a folder"),
        ("--wheelhouse .", "no .whl file"),
        ("--wheelhouse . --torch-index http://localhost/simple", "no index"),
        ("--torch-index http://me:hunter2@localhost/simple", "password"),
    ],
)
def test_bad_usage_is_refused_before_building(build, options, cause):
    done = build(options)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "hunter2" not in done.stderr


def test_a_rocm_image_takes_torchs_rocm_build_and_a_tag_of_its_own(build):
    words = build("--rocm 7.1 --dry-run").stdout.split()
    assert {"ROCM=7.1", "TORCH_INDEX=https://download.pytorch.org/whl/rocm7.1", "xferbench:release-rocm"} <= {*words}
    assert "TORCH_INDEX=http://localhost/a" in build("--rocm 7.1 --torch-index http://localhost/a --dry-run").stdout


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes():
    checked = subprocess.run(["shellcheck", *(ROOT / "container").glob("*.sh")], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout

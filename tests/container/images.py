"""Builds the images, full and slim, and uses them. It takes minutes, so only `make test-container` runs it."""

import dataclasses
import json
import os
import random
import subprocess

import pytest

import xferbench
from container.requirements import ONLY_IN_SLIM
from tests.fixtures.container_engine import ROOT, Containers, Engine, fill_wheelhouse
from tests.fixtures.harness import FIXTURES, SMALL, wait_until
from tests.fixtures.stand_in_server import DESIGNS, StandInServer, build_libraries

pytestmark = pytest.mark.timeout(1800)

TORCH = os.environ.get("XFERBENCH_TEST_TORCH") or "torch"
# torch's CPU build brings no Triton, and the way it works without a compiler needs testing.
TRITON = "triton>=3.7"
FULL = ("--torch", TORCH, "--with", TRITON)
QUICK = ("--block-size 64,1M", *SMALL)


@pytest.fixture(scope="module")
def engine():
    return Engine()


@pytest.fixture(scope="module")
def build(engine):
    wheelhouse = fill_wheelhouse([TORCH, TRITON, *ONLY_IN_SLIM])

    def build_image(name, *options):
        tag = f"localhost/xferbench-test:{name}"
        print(f"\nbuilding {tag}")
        command = engine.build_command("--wheelhouse", wheelhouse, "--tag", tag, *options)
        built = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert built.returncode == 0, built.stdout[-4000:]
        return tag

    return build_image


@pytest.fixture(scope="module")
def release(build):
    return build("release", *FULL)


@pytest.fixture(scope="module")
def debug(build):
    return build("debug", "--build-type", "debug", *FULL)


@pytest.fixture(scope="module")
def slim(build):
    return build("slim", "--slim")


@pytest.fixture(scope="module")
def slim_debug(build):
    return build("slim-debug", "--slim", "--build-type", "debug")


@pytest.fixture
def containers(engine, tmp_path):
    started = Containers(engine, tmp_path)
    yield started
    started.close()


@pytest.fixture
def shell(containers):
    """Runs a script in an image, in place of the entrypoint."""

    def run_script(image, script, flags=""):
        (containers.results / "script.sh").write_text(script)
        return containers(image, "-e results/script.sh", flags=f"--entrypoint sh {flags}")

    return run_script


@pytest.fixture
def gpu_flags(fake_gpu):
    """Flags that put the stand-in CUDA driver in a container."""
    os.chmod(fake_gpu["LD_LIBRARY_PATH"], 0o755)
    return f"--volume {fake_gpu['LD_LIBRARY_PATH']}:/driver:ro,z --env LD_LIBRARY_PATH=/driver --env FAKE_GPUS=2"


@pytest.fixture
def network(engine, containers):
    """A network with no way out, on which the target is 198.51.100.10."""
    name = f"xferbench-test-{os.urandom(4).hex()}"
    engine("network", "create", "--internal", "--subnet", "198.51.100.0/24", name)
    yield name
    containers.close()
    engine("network", "rm", name)


def modes(outcome):
    outcome.verified_points()
    return outcome.result["build"]["mode"], *(host["build"]["mode"] for host in outcome.result["hosts"])


def test_no_arguments_run_the_default_sweep_in_release_mode(containers, release):
    outcome = containers(release, flags="--shm-size 64m")
    assert outcome.status == 0, outcome.stderr
    (outcome.output,) = (containers.results / "runs").iterdir()
    assert modes(outcome) == ("release",) * 3
    assert outcome.result["warnings"] == []
    assert outcome.result["hosts"][0]["limits"]["dev_shm_bytes"] == 64 << 20
    assert max(point["block_bytes"] for point in outcome.points) == 64 << 20
    assert max(point["pool_bytes"] for point in outcome.points) > 64 << 20


@pytest.mark.parametrize(
    ("image", "option", "mode"),
    [
        ("debug", "", "debug"),
        ("slim", "", "release"),
        ("slim_debug", "", "debug"),
        ("debug", "--build-mode release", "release"),
        ("release", "--build-mode debug", "debug"),
        ("release", "--build-mode debugoptimized", "debugoptimized"),
    ],
)
def test_result_names_the_mode_that_ran(containers, request, image, option, mode):
    outcome = containers(request.getfixturevalue(image), option, "run", *QUICK)
    assert modes(outcome) == (mode,) * 3
    assert (f"is a {mode} build" in outcome.stderr) == (mode != "release")


@pytest.mark.parametrize("mode", ["release", "debug"])
def test_labels_agree_with_the_core(engine, containers, request, mode):
    image = request.getfixturevalue(mode)
    labels = json.loads(engine("image", "inspect", image))[0]["Config"]["Labels"]
    assert (labels["org.opencontainers.image.version"], labels["xferbench.build.mode"]) == (xferbench.__version__, mode)
    commit = labels["org.opencontainers.image.revision"] or "unknown"
    assert (commit != "unknown") == ((ROOT / ".git").exists() or "XFERBENCH_COMMIT" in os.environ)
    assert f"({mode} build, commit {commit}," in containers(image, "--version").stdout


def test_dockerfile_refuses_an_unknown_mode(engine):
    arguments = ("--build-arg", f"BASE_IMAGE={engine.base}", "--build-arg", "BUILD_TYPE=fast", "--network=host")
    command = [engine.name, "build", "-f", ROOT / "container/Dockerfile", *arguments, *engine.flags, ROOT]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode != 0
    assert "BUILD_TYPE is 'fast'" in built.stderr


def test_release_image_has_no_root_user_compiler_debugger_or_symbols(shell, release):
    script = """
        id -u
        find /usr ! -type d '(' -name cc1 -o -name cc -o -name gcc -o -name clang -o -name gdb -o -name cmake ')'
        find /opt/xferbench -name loop.c
        grep -l debug_info /opt/xferbench/cores/*/*.so || echo stripped
    """
    assert shell(release, script).stdout.split() == ["1000", "stripped"]


@pytest.mark.parametrize("image", ["debug", "slim_debug"])
def test_gdb_shows_the_source_of_a_running_core(shell, request, image):
    script = "gdb -q -batch -ex 'set breakpoint pending on' -ex 'break xb_build_mode' -ex run"
    outcome = shell(request.getfixturevalue(image), f"{script} --args python -m xferbench --version")
    assert 'return "debug";' in outcome.stdout, outcome.stderr


@pytest.mark.parametrize("image", ["slim", "slim_debug"])
def test_a_slim_image_is_under_500_mb_and_names_what_it_lacks(engine, containers, request, image):
    image = request.getfixturevalue(image)
    assert json.loads(engine("image", "inspect", image))[0]["Size"] < 500e6
    assert "collective needs torch" in containers(image, "collective").error


def test_the_slim_image_passes_a_check_with_its_own_nvrtc(containers, slim, tmp_path):
    (libraries := tmp_path / "libraries").mkdir()
    build_libraries(libraries)
    (libraries / "libnvrtc.so.13").unlink()
    server = StandInServer(dataclasses.replace(DESIGNS["hgx-h100"], switches=2), random.Random(1))
    variables = server.write(tmp_path / "server", libraries)
    (tmp_path / "env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    flags = f"--user {os.getuid()} --env-file {tmp_path}/env --volume {tmp_path}:{tmp_path}:z"
    outcome = containers(slim, "check --quick", flags=f"{flags} --volume {FIXTURES}:{FIXTURES}:ro,z")
    assert outcome.status == 0 and "passed: 2 GPUs" in outcome.stdout, outcome.stdout + outcome.stderr


def test_any_user_can_run_torch_and_plot_on_a_read_only_image(containers, release):
    flags = "--user 4321:4321 --read-only --tmpfs /tmp"
    outcome = containers(release, "run --backend torch,torch-copy --plot results/plot.png", *QUICK, flags=flags)
    outcome.verified_points()
    assert (containers.results / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_triton_loads_its_module_without_a_compiler(shell, release, gpu_flags):
    # Lazy binding, as the stand-in driver lacks most of the functions.
    program = (
        "import os, sys; from triton.backends.nvidia.driver import CudaUtils; "
        "sys.setdlopenflags(os.RTLD_LAZY); print(CudaUtils().launch)"
    )
    outcome = shell(release, f"CC=/opt/xferbench/libexec/triton-cc.sh python -c '{program}'", gpu_flags)
    assert outcome.stdout == "<built-in function launch>\n", outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [("--build-mode fast", 2, "'fast'"), ("--block-size 0", 2, "--block-size"), ("initiator --timeout 1", 1, "5555")],
)
def test_exit_status_is_the_benchmarks(containers, release, arguments, status, cause):
    outcome = containers(release, arguments)
    assert outcome.status == status
    assert cause in outcome.error


@pytest.mark.parametrize("signal", ["TERM", "INT"])
def test_a_signal_ends_the_run_in_order(engine, containers, release, signal):
    running = containers.start(release, "run --block-size 4K --duration 100", *SMALL)
    wait_until(running.output.exists, "the sweep to start")
    engine("kill", "--signal", signal, running.name)
    outcome = running.finish(30)
    assert (outcome.status, outcome.result["status"]) == (130, "interrupted")


def test_a_sweep_beyond_the_memory_limit_is_refused_not_killed(containers, release):
    outcome = containers(release, "run --block-size 1M --total-buffer-size 1G", flags="--memory 512m")
    assert outcome.status == 2
    assert "is free" in outcome.error


def test_two_containers_of_different_modes(containers, release, debug):
    target = containers.target(debug, "--once")
    outcome = containers(release, "initiator", *QUICK, flags=f"--network container:{target.name}")
    assert modes(outcome) == ("release", "release", "debug")
    assert {point["backend"] for point in outcome.points} == {"shm"}
    assert target.finish().status == 0


def test_separate_networks_need_a_token_and_shm_names_the_flag(containers, release, network):
    listen, token = "--listen 0.0.0.0:5555", f"--env XFERBENCH_TOKEN={os.urandom(8).hex()}"
    assert "XFERBENCH_TOKEN" in containers(release, "target", listen, flags=f"--network {network}").error
    containers.target(release, listen, flags=f"--network {network} --ip 198.51.100.10 {token}")

    def initiate(backend):
        arguments = ("initiator --target 198.51.100.10:5555 --backend", backend, *QUICK)
        return containers(release, *arguments, flags=f"--network {network} {token}")

    assert "--network container:TARGET" in initiate("shm").error
    assert {point["backend"] for point in initiate("auto").verified_points()} == {"tcp"}


@pytest.mark.parametrize("backend", ["cma", "cuda-ipc --initiator-seg-type vram --target-seg-type vram --engine copy"])
def test_backends_that_need_one_pid_namespace_name_the_flag(containers, release, gpu_flags, backend):
    target = containers.target(release, flags=gpu_flags)
    arguments, flags = ("initiator --backend", backend, *QUICK), f"{gpu_flags} --network container:{target.name}"
    assert "--pid container:TARGET" in containers(release, *arguments, flags=flags).error
    containers(release, *arguments, flags=f"{flags} --pid container:{target.name}").verified_points()

"""`xferbench cluster` under real sshd, Slurm, Open MPI, MPICH and torchrun, on three nodes."""

import contextlib
import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.fixtures.harness import COMMAND, ROOT, wait_until
from tests.fixtures.parts import require_program, require_root
from tests.fixtures.site import Site

pytestmark = pytest.mark.timeout(240)

# These tests are about starting, so only a gross fault may count, however busy the machine is.
OPTIONS = ["--backend", "tcp", "--block-size", "256K", "--tolerance", "60"]
CLUSTER = ["cluster", *OPTIONS, "-o", "fleet.json"]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nnodes=3", "--master-addr=node1", "--no-python")
SECRET = {"XFERBENCH_TOKEN": "a secret for the test"}


@pytest.fixture(scope="module")
def site():
    require_root()
    require_program("ip")
    with contextlib.closing(Site(nodes=3, mbit_s=200)) as made:
        made.build()
        yield made


@pytest.fixture(scope="module")
def ssh_config(site):
    return site.start_sshd()


@pytest.fixture(scope="module")
def slurm(site):
    return site.start_slurm()


@pytest.fixture
def slow_node2(site):
    site.hosts["node2"].shape(site.mbit_s // 8)
    yield
    site.hosts["node2"].shape(site.mbit_s)


@pytest.fixture
def through_ssh(cli, site, ssh_config):
    def start(hosts, *more):
        ssh = Path(f"ssh -F {ssh_config}")  # a path is not split into words
        return cli.start(*CLUSTER, "--hosts", hosts, "--ssh", ssh, *more, prefix=site.on("login"))

    return start


@pytest.fixture
def mpirun(site, ssh_config):
    command = [require_program("mpirun.openmpi"), "--allow-run-as-root", "--host", ",".join(site.nodes)]
    command += ["--mca", "plm_rsh_args", f"-F {ssh_config}", "--mca", "plm_rsh_no_tree_spawn", "1"]
    return (*site.on("login"), *command, "--bind-to", "none", "-x", "XFERBENCH_TOKEN")


def verified_pairs(result):
    points = [p for p in result["points"] if p["status"] == "ok" and p["verified"] and p["stage"] != "control"]
    return {(p["initiator_host"], p["target_host"]) for p in points}


def wait_for_a_point(running):
    output = running.output
    wait_until(lambda: output.exists() and verified_pairs(json.loads(output.read_text())), "a point", 90)


def check_all_pairs(site, outcome, status=0):
    assert outcome.status == status, outcome.stdout + outcome.stderr
    assert verified_pairs(outcome.result) == {(a, b) for a in site.nodes for b in site.nodes if a != b}
    wait_until(lambda: not site.ours(), "all processes to end")


def test_ssh_names_the_slow_host_and_those_that_it_cannot_log_in_to(cli, site, through_ssh, slow_node2):
    (cli.folder / "hosts").write_text(f"node[1-3] slots=8\nlogin\n{site.hosts['node1'].ip}\n")
    outcome = through_ssh("hosts").finish()
    check_all_pairs(site, outcome, status=1)
    suspects = {suspect["host"]: suspect for suspect in outcome.result["suspects"]}
    assert suspects.pop("node2")["direction"] == "send"
    assert "Connection refused" in suspects.pop("login")["evidence"]
    assert "Host key verification failed" in suspects.pop(site.hosts["node1"].ip)["evidence"]  # ssh would have asked
    assert not suspects
    assert "; 3 suspects" in outcome.stdout.splitlines()[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_on_any_host_not_even_what_is_frozen(site, through_ssh, number):
    running = through_ssh("node[1-3]", "--repeats", "5")
    wait_for_a_point(running)
    assert not [
        line for line in site.command_lines().values() if any(len(w) == 64 and w.isalnum() for w in line.split())
    ]
    for pid in sorted(site.ours("node3"))[1:]:  # the first keeps the others
        os.kill(pid, signal.SIGSTOP)
    running.process.send_signal(number)
    outcome = running.finish()
    assert outcome.status == {signal.SIGINT: 130, signal.SIGKILL: -signal.SIGKILL}[number]
    assert verified_pairs(outcome.result)
    wait_until(lambda: not site.ours(), "all processes to end")


def test_a_missing_python_is_named(through_ssh):
    outcome = through_ssh("node[1-2]", "--remote-python", Path("/no such/python")).finish()
    assert outcome.status == 1
    assert "/no such/python" in outcome.stdout + outcome.stderr
    assert "--remote-python" in outcome.stdout + outcome.stderr


def test_a_host_files_port_and_user_reach_ssh(cli, through_ssh):
    (cli.folder / "hosts").write_text("[gpu]\nfirst ansible_host=node1\nnode2:2222\nnode3 ansible_user=stranger\n")
    outcome = through_ssh("hosts").finish()
    causes = {suspect["host"]: suspect["evidence"] for suspect in outcome.result["suspects"]}
    assert "port 2222: Connection refused" in causes.pop("node2")
    assert "stranger@node3" in causes.pop("node3")
    assert not causes


def test_srun_needs_the_secret(cli, site, slurm):
    srun = (*site.on("login"), "srun", "--nodes=3")
    refused = cli(*CLUSTER, prefix=srun, env=slurm)
    assert (refused.status, refused.stderr.count("--no-auth")) == (2, 3)
    check_all_pairs(site, cli(*CLUSTER, "--no-auth", prefix=srun, env=slurm))


def test_the_sbatch_script_gives_a_list_that_slurm_excludes(cli, site, slurm, slow_node2):
    env = slurm | {"XFERBENCH": str(Path(sys.executable).with_name("xferbench"))}
    sbatch = ("sbatch", "--wait", "--nodes=3", str(ROOT / "examples/cluster.sbatch"))
    outcome = cli(*OPTIONS, prefix=site.on("login"), program=sbatch, env=env)
    assert outcome.status == 1, outcome.stderr
    (page,), (bad,) = cli.folder.glob("*.html"), cli.folder.glob("*.exclude")
    assert "node2" in page.read_text()
    assert bad.read_text() == "node2\n"
    rest = cli(f"--nodes=2 --exclude={bad.read_text()} hostname", prefix=site.on("login"), program=["srun"], env=slurm)
    assert sorted(rest.stdout.split()) == ["node1", "node3"]


def test_open_mpi(cli, site, mpirun):
    check_all_pairs(site, cli(*CLUSTER, "--rendezvous node1:29501", prefix=mpirun, env=SECRET))


def test_the_ranks_of_open_mpi_in_a_batch_script_meet_on_one_port(cli, site, slurm):
    mpirun = [require_program("mpirun.openmpi"), "--allow-run-as-root", "--pernode", "--bind-to", "none"]
    script = shlex.join([*mpirun, *COMMAND, *CLUSTER])
    sbatch = (*site.on("login"), "sbatch", "--wait", "--nodes=3", "--wrap", script)
    assert cli(program=sbatch, env=slurm | SECRET | {"MASTER_ADDR": "node1"}).status == 0
    assert len(verified_pairs(json.loads((cli.folder / "fleet.json").read_text()))) == 6


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_ctrl_c_at_a_launcher_keeps_the_points_and_blames_nobody(cli, site, slurm, mpirun, launcher):
    prefix = mpirun if launcher == "mpirun" else (*site.on("login"), "srun", "--nodes=3")
    running = cli.start(*CLUSTER, "--rendezvous node1:29501 --repeats 5", prefix=prefix, env=slurm | SECRET)
    wait_for_a_point(running)
    running.process.send_signal(signal.SIGINT)
    if launcher == "srun":
        running.wait_for_stderr("one more within")
        running.process.send_signal(signal.SIGINT)
    outcome = running.finish()
    wait_until(lambda: not site.ours(), "all processes to end")
    assert verified_pairs(outcome.result)
    assert outcome.result["suspects"] == []
    assert outcome.result["status"] in ("interrupted", "running")  # a launcher soon kills what it has signalled


def test_torchrun(cli, site):
    agents = [
        cli.start(*CLUSTER, prefix=(*site.on(node), *TORCHRUN, f"--node-rank={rank}"), env=SECRET)
        for rank, node in enumerate(site.nodes)
    ]
    first, *others = (agent.finish() for agent in agents)
    check_all_pairs(site, first)
    assert [other.status for other in others] == [0, 0]


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_a_collective_runs_across_hosts(cli, site, slurm, launcher):
    if launcher == "srun":
        prefixes, env = [(*site.on("login"), "srun", "--nodes=3")], slurm | SECRET
    else:
        prefixes, env = [(*site.on(node), *TORCHRUN, f"--node-rank={n}") for n, node in enumerate(site.nodes)], SECRET
    command = "collective --device cpu --op all-reduce,sendrecv -b 1K -e 64K -f 64 -n 3 -o ranks.json"
    outcomes = [each.finish() for each in [cli.start(command, prefix=prefix, env=env) for prefix in prefixes]]
    assert [outcome.status for outcome in outcomes] == [0] * len(prefixes), outcomes[0].stderr
    assert [point["ranks"] for point in outcomes[0].verified_points()] == [3] * 4
    assert [host["hostname"] for host in outcomes[0].result["hosts"]] == list(site.nodes)
    wait_until(lambda: not site.ours(), "all processes to end")


def test_mpich_inside_slurm(cli, site, slurm):
    mpiexec = (*site.on("login"), "salloc", "--nodes=3", require_program("mpiexec.hydra"), "-n", "3", "-ppn", "1")
    check_all_pairs(site, cli(*CLUSTER, "--rendezvous node1:29501", prefix=mpiexec, env=slurm | SECRET))


def test_ranks_are_not_taken_for_the_slurm_task_that_started_them(cli, site, slurm):
    code = "from xferbench.control.launchers import launched_size; print(f'size={launched_size()}')"
    probe = [sys.executable, "-P", "-c", code]

    def sizes(*command):
        outcome = cli(prefix=site.on("login"), program=command, env=slurm)
        return re.findall(r"size=\d+", outcome.stdout) or outcome.stdout + outcome.stderr

    assert (
        sizes("salloc", "--nodes=1", "--ntasks=2", require_program("mpiexec.hydra"), "-n", "2", *probe)
        == ["size=2"] * 2
    )
    assert sizes("srun", "--nodes=2", "--mpi=pmi2", *probe) == ["size=2"] * 2
    shell = shlex.join(["srun", "--pty", "sh", "-c", shlex.join(probe) + "; true"])
    assert sizes(require_program("script"), "--quiet", "--command", shell, "/dev/null") == ["size=0"]
    tasks = shlex.join(["srun", "--overlap", "--nodes=2", "--ntasks=2", "sh", "-c", shlex.join(probe) + "; true"])
    nested = shlex.join(["salloc", "--nodes=2", "srun", "--nodes=1", "--ntasks=1", "--pty", "sh", "-c", tasks])
    assert sizes(require_program("script"), "--quiet", "--command", nested, "/dev/null") == ["size=2"] * 2


def test_the_job_manifests_command_and_variables(cli, site):
    import yaml

    _, job = yaml.safe_load_all((ROOT / "examples/cluster-job.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    arguments = [word.replace("xferbench-0.xferbench", "node1") for word in container["args"]]
    pods = []
    for index, node in enumerate(site.nodes):
        values = {"WORLD_SIZE": "3", "NODE_NAME": f"worker-{index}"} | SECRET
        env = {each["name"]: values[each["name"]] for each in container["env"]} | {"JOB_COMPLETION_INDEX": str(index)}
        pods.append(cli.start(*CLUSTER[1:], prefix=site.on(node), program=(*COMMAND, *arguments), env=env))
    outcomes = [pod.finish() for pod in pods]
    assert [outcome.status for outcome in outcomes] == [0, 0, 0], outcomes[0].stderr
    assert {sender for sender, _ in verified_pairs(outcomes[0].result)} == {"worker-0", "worker-1", "worker-2"}

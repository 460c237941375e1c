"""Helpers for the tests of the multi-rank workloads."""

import socket
import sys
from pathlib import Path

PROGRAMS = Path(__file__).with_name("rank_programs")
QUICK = "--num-iter 2 --warmup-iter 0"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun_variables(size):
    """For each rank, what torchrun would set on one host."""
    common = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "MASTER_PORT": str(free_port() - 1)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def run_expert_layer(cli, methods, variables):
    """What each rank printed."""
    program = (sys.executable, "-P", str(PROGRAMS / "expert_layer.py"))
    outcomes = [each.finish() for each in [cli.start(methods, env=env, program=program) for env in variables]]
    assert [outcome.status for outcome in outcomes] == [0] * len(variables), [each.stderr for each in outcomes]
    return [outcome.stdout.splitlines() for outcome in outcomes]

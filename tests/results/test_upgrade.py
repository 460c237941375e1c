"""An older file gets, from its text, the facts that today's backends declare."""

import json

import pytest
from msgspec import structs

import xferbench
from tests.fixtures.harness import SMALL
from tests.fixtures.samples import make_point, make_result
from xferbench.results import store
from xferbench.traits import Traits

ADDED = ("traits", "moves_data", "unstable", "passed_over")


def as_older(result, *also_without):
    document = json.loads(store.encode(result))
    del document["options"]
    for point in document["points"]:
        for name in (*ADDED, *also_without):
            del point[name]
    return store.decode(json.dumps(document), "older")


@pytest.mark.parametrize(
    "options",
    ["--backend shm,tcp,null,file --filepath . --storage-sync", "--backend tcp,cuda-ipc --initiator-seg-type vram"],
)
def test_what_is_read_from_the_text_is_what_the_backends_declare(cli, fake_gpu, options):
    outcome = cli("run", options, "--block-size 4K --target-seg-type dram --no-ceiling", *SMALL, env=fake_gpu)
    result = xferbench.load(outcome.output)
    assert outcome.status == 0 and len({point.traits for point in result.points}) > 1
    for point in result.points:  # No older path tells these two.
        point.traits = structs.replace(point.traits, holds_sms=None, merged_blocks=None)
    assert as_older(result).points == result.points


def test_warnings_become_fields():
    warnings = ["unstable: the rate changed", "auto passed over cuda-ipc: denied"]
    (point,) = as_older(make_result([make_point(traits=Traits(), warnings=warnings)])).points
    assert (point.unstable, point.passed_over) == (True, ["cuda-ipc"])


def test_a_line_rate_from_before_limits_becomes_the_limit():
    point = make_point(backend="tcp")
    point.ceiling_path = "line rate"
    (older,) = as_older(make_result([point]), "limit_gb_s", "limit_path", "ceiling_is_own").points
    assert (older.limit_gb_s, older.limit_path, older.ceiling_is_own) == (12.5, "line rate", False)
    assert older.crosses_network and older.ceiling_gb_s == 12.5


def test_options_are_read_from_the_command_only_if_none_are_recorded():
    command = ["xferbench", "run", "--enable-pt", "--num-files=2", "--backend-param", "a=1", "--backend-param", "b=2"]
    older = as_older(make_result([make_point()], command=command))
    assert older.options == {"enable_pt": ["true"], "num_files": ["2"], "backend_param": ["a=1", "b=2"]}
    assert older.points[0].traits.target_spins
    newer = make_result([make_point()], command=command, options={"num_files": ["3"]})
    assert store.decode(store.encode(newer).decode(), "newer") == newer


@pytest.mark.parametrize("options", [{}, {"enable_vmm": ["True"]}])
def test_a_nixlbench_run_with_vmm_is_not_taken_for_one_without(options):
    result = make_result([make_point()], command=["xferbench", "nixlbench", "--enable_vmm=True"], options=options)
    assert store.decode(store.encode(result).decode(), "older").options == {"vram_allocator": ["vmm"]}

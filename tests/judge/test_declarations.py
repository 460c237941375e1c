"""Findings follow from what backends and kinds declare, whatever they are called."""

from dataclasses import replace

import pytest
from msgspec import structs

import xferbench
from tests.fixtures.findings import AILING, VRAM, findings, line, on_server, placed
from tests.fixtures.harness import SMALL
from tests.fixtures.samples import make_result
from xferbench.judge.verdict import Finding
from xferbench.kinds.sweep import view
from xferbench.present.verdict import word_verdict
from xferbench.traits import Traits
from xferbench.units import MIB


def link(kind, gb_s, reached_gb_s):
    return {"limit_kind": kind, "limit_gb_s": gb_s, "limit_path": "a link", "bandwidth_gb_s": reached_gb_s}


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        (VRAM | link("nvlink", 450, 200) | {"target_device": 1, "ceiling_gb_s": None}, "slow-link"),
        (link("rdma", 50, 25) | {"backend": "nixl", "path": "NIXL UCX, rc_mlx5/mlx5_0:1, zero-copy"}, "slow-link"),
        (link("ethernet", 1.25, 0.6) | {"backend": "tcp"}, "slow-link"),
        ({"backend": "tcp", "bandwidth_gb_s": 4, "placement": placed()}, "core-saturated"),
        ({"backend": "shm", "seconds": 0.1, "placement": placed(0.3)}, "busy-machine"),
    ],
)
def test_another_backend_with_the_same_traits_gets_the_same_findings(fields, code):
    built_in = line([16 * MIB, 32 * MIB, 64 * MIB], **fields)

    def remedies(**changes):
        found = findings(on_server([structs.replace(point, **changes) for point in built_in]))
        return {name: finding.remedy for name, finding in found.items()}

    assert code in remedies()
    assert remedies(backend="mine", path="my own way") == remedies()
    assert code not in remedies(traits=Traits())


def test_an_installed_backends_traits_reach_the_verdict(cli):
    shape = "--block-size 1M --op-type write --num-iter 3"
    outcome = cli("run --backend slow --engine waiting,advising", shape, *SMALL[:2], env=AILING)
    plain, declaring = xferbench.load(outcome.output).points
    assert plain.traits == Traits() and declaring.traits.local_remedy == "wait less"
    assert "(2) wait less" in outcome.stdout


def test_a_kind_brings_its_own_headlines_and_findings(monkeypatch):
    own = Finding("own", "a title", "its evidence", "its remedy")
    declared = replace(view.VIEW, headlines=lambda index: [{"rows": str(len(index.measured))}])
    monkeypatch.setattr(view, "VIEW", replace(declared, findings=lambda _: [own]))
    verdict = word_verdict(make_result(line()))
    assert (verdict.headlines.rows, verdict.verdict.findings) == ([["4"]], [own])

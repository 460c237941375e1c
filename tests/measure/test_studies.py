"""Other code can measure cases of its own, and get the points back."""

import xferbench
from xferbench.errors import RunError
from xferbench.measure.initiator import run_study
from xferbench.measure.point import Measurement
from xferbench.results.kinds import Invocation
from xferbench.sweep.case import Case
from xferbench.sweep.options import PairOptions
from xferbench.sweep.study import Study


class Remarking(Case):
    def reference(self):
        return Case(**vars(self) | {"block_bytes": 2 * self.block_bytes})

    def add_reference(self, point, reference):
        point.warnings.append(f"beside {reference.block_bytes}, verified: {reference.verified}")


class OddSizes(Study):
    def cases(self, hosts):
        return self.combine(Remarking, [{"block_bytes": 1000}, {"block_bytes": 3000}], hosts)


def test_one_process_measures_against_one_target_again_and_again(cli, tmp_path_factory, monkeypatch, capsys):
    address = cli.target().address
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("empty"))
    for backend in ("shm", "tcp", "shm"):
        options = PairOptions(backend=backend, op_type="write", target_seg_type="dram", cache="hot", num_iter=10)
        points = run_study(OddSizes(options), Invocation(target=address)).points
        assert [(point.backend, point.bytes, point.verified, point.warnings[-1]) for point in points] == [
            (backend, 10_000, True, "beside 2000, verified: True"),
            (backend, 30_000, True, "beside 6000, verified: True"),
        ]
    assert not list(folder.iterdir())
    assert capsys.readouterr() == ("", "")


def test_a_verified_point_outlasts_a_failure_while_its_reference_is_timed_again(monkeypatch):
    points, repeat = [], Measurement.repeat

    def with_a_slow_reference(self, pair, references, point, *callbacks):
        if len(points) == 2:
            raise RunError("it broke")
        repeat(self, pair, references, point, *callbacks)
        points.append(point)
        points[0].bandwidth_gb_s = 1e-9

    monkeypatch.setattr(Measurement, "repeat", with_a_slow_reference)
    options = PairOptions(backend="shm", op_type="write", target_seg_type="dram", cache="hot", num_iter=10)
    result = run_study(OddSizes(options), Invocation())
    assert "it broke" in result.error
    assert [(point.status, point.bytes, point.verified) for point in result.points] == [("ok", 10_000, True)]


def test_options_that_apply_to_no_case_are_named(tmp_path):
    def unused(**options):
        brief = {"block_size": "4K", "total_buffer_size": "1M", "num_iter": 2, "initiator_seg_type": "dram"}
        result = xferbench.run(xferbench.Sweep(backend="file", filepath=tmp_path, **brief | options))
        assert result.status == "ok", result.error
        return {warning.split()[0] for warning in result.warnings if "has no effect" in warning}

    assert not unused(cache="cold,hot", hot_slots=2)
    given = {"hot_slots": 2, "initiator_device": 1, "target_device": 1, "vram_allocator": "vmm"}
    given |= {"target_cpus": "0", "target_seg_type": "vram"}
    assert unused(**given) == {f"--{name.replace('_', '-')}" for name in given}

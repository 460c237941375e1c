"""Result files whose fields are each valid, and contradict each other."""

import pytest

from tests.fixtures.judged import healthy_result
from xferbench.errors import UsageError
from xferbench.results import store


@pytest.mark.parametrize(
    ("kind", "index", "fields", "cause"),
    [
        ("check", 1, {"initiator_device": 9}, "H2D names GPU 9"),
        ("check", 1, {"initiator_seg": "dram"}, "H2D names other kinds of parts"),
        ("check", 1, {"batch": 0}, "have no bytes"),
        ("check", -2, {"nic": "mlx5_9"}, "names mlx5_9"),
        ("collective", 0, {"limit_gb_s": None}, "limit_kind and limit_gb_s"),
        ("collective", 0, {"bus_gb_s": None}, "time_us and bus_gb_s"),
        ("gemm-scatter", 0, {"ranks": 0}, "0 ranks"),
    ],
)
def test_the_contradiction_is_named(kind, index, fields, cause):
    result = healthy_result(kind)
    for name, value in fields.items():
        setattr(result.points[index], name, value)
    with pytest.raises(UsageError, match=f"edited.json is not a valid result file: .*{cause}"):
        store.decode(store.encode(result).decode(), "edited.json")


def test_a_check_that_lacks_a_gpus_own_tests_does_not_pass():
    result = healthy_result("check")
    result.points = [point for point in result.points if point.test == "P2P"]
    result.points[0].status = "skipped"
    assert result.verdict.outcome == "inconclusive"

import pytest

from tests.fixtures.findings import retyped
from tests.fixtures.samples import make_point, make_result
from xferbench.kinds.kv.point import KvPoint
from xferbench.present.table import format_table
from xferbench.present.verdict import word_verdict
from xferbench.results.model import Latency, Stream


def point(backend, page_size, per_s, p99_ms=9, **fields):
    stream = Stream(
        offered_per_s=per_s, completed_per_s=per_s, capacity_per_s=2 * per_s, requests=1000, load_percent=50,
        saturated=False, latency_ms=Latency(samples=1000, mean=2, p50=2, p99=p99_ms, max=20), missed_per_s=1.1 * per_s,
    )  # fmt: skip
    shape = {"model": "m", "tokens": 1, "kv_dtype": "bf16", "arrivals": "Poisson arrivals", "max_p99_ms": 10}
    shape |= {"bandwidth_gb_s": 10, "repeats_gb_s": [10], "limit_gb_s": None, "ms_per_request": 1e3 / per_s}
    return retyped(make_point(), KvPoint, backend=backend, page_size=page_size, stream=stream, **shape | fields)


def table(*points):
    return format_table(make_result(list(points), kind="kv"))


def test_the_smallest_page_that_is_as_good_as_the_best_is_taken():
    text = table(point("tcp", 16, 40), point("nixl", 16, 70), point("nixl", 64, 95), point("nixl", 256, 100))
    assert "Take nixl, page size 64: it keeps p99 within 10 ms at 95 requests/s." in text


def test_a_choice_that_misses_the_bound_is_never_taken():
    assert "Take tcp, page size 16" in table(point("tcp", 16, 40), point("nixl", 16, 70, p99_ms=11))
    assert "No choice kept p99 within 10 ms" in table(point("nixl", 16, 70, p99_ms=11))


def test_a_rate_with_too_few_requests_has_not_missed_the_bound():
    points = [point("tcp", 16, 5, p99_ms=None, rate=5), point("tcp", 16, 900, p99_ms=11, rate=900)]
    text = table(*points)
    assert "Too few requests to tell" in text
    assert text.count(" NO ") == 1
    assert word_verdict(make_result(points, kind="kv")).headlines.rows == [["too few requests to tell"]]


def test_each_model_gets_its_own_decision():
    assert table(point("tcp", 16, 40), point("tcp", 16, 70, model="other")).count("Take tcp") == 2


@pytest.mark.parametrize(
    ("fields", "bottleneck"),
    [
        ({"limit_gb_s": 11, "one_piece_gb_s": 10.5}, "the link"),
        ({"limit_gb_s": 50, "request_prepare_ms": 3, "request_latency_ms": 4}, "preparing descriptors"),
        ({"limit_gb_s": 50, "one_piece_gb_s": 45}, "the cost of each block"),
        ({"limit_gb_s": 50, "one_piece_gb_s": 11}, "the transport's bandwidth"),
    ],
)
def test_the_decision_says_what_bounds_it(fields, bottleneck):
    assert f"It is bound by {bottleneck}" in table(point("tcp", 16, 40, **fields))

"""The made-up results of the other tests must be ones that could be stored."""

from tests.fixtures.samples import gpu_sweep, make_result
from xferbench.results import store


def test_the_samples_are_valid_results():
    result = make_result(gpu_sweep())
    assert store.decode(store.encode(result).decode(), "sample") == result

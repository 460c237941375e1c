"""KV transfers that the GPU engines make from page tables, on the stand-in driver and on a GPU."""

import json
import sys

import pytest

OVER_PCIE = "--initiator-seg-type vram --target-seg-type dram"
BRIEF = "--num-iter 3 --warmup-iter 1 --no-ceiling"
LAYERS = 6
# The stand-in driver runs no torch, so this GEMM takes its place. It runs at full speed only beside a kernel on 6 SMs.
WITH_A_STAND_IN_GEMM = """if True:
    import contextlib, runpy, time
    from xferbench.measure import beside, pair
    ends_ns, run = [], pair.Pair.run
    def step_until_now(step_ns):
        ends_ns.extend(range(ends_ns[-1] + step_ns, time.monotonic_ns(), step_ns))
        ends_ns.append(time.monotonic_ns())
    def run_beside(self, *arguments, **options):
        step_until_now(50_000)
        timings = run(self, *arguments, **options)
        step_until_now(50_000 if self.transfers[0].traits.max_sms == 6 else 5_000_000)
        return timings
    class Gemm:
        step_flop = 1
        def __init__(self, *arguments):
            pass
        @contextlib.contextmanager
        def running(self):
            yield ends_ns
            step_until_now(50_000)
    ends_ns.append(time.monotonic_ns())
    pair.Pair.run, beside.Gemm = run_beside, Gemm
    beside._GEMM_TIMING_S = beside._PAUSE_S = beside._TRIAL_S = 0.01
    runpy.run_module("xferbench", run_name="__main__")
"""


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def kv(request, cli):
    """Runs `xferbench kv` on a model whose pages have 32 KiB in each layer."""
    env = request.getfixturevalue("fake_gpu") if request.param == "fake" else {}
    model = cli.folder / "config.json"
    shape = {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "head_dim": 128, "hidden_size": 512}
    model.write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **shape}))
    return lambda *options, **more: cli("kv --model", model, *options, env=env, **more)


def test_every_engine_that_takes_page_tables_moves_slices_of_pages(kv):
    engines = "--engine kernel,bulk,gather,gather-held --pipeline-depth 2 --prefill-tp 1 --decode-tp 2 --kv-layout nhd"
    points = kv("--tokens 100 --total-buffer-size 6M", engines, OVER_PCIE, BRIEF).verified_points()
    assert {point["path"].split(",")[0] for point in points} == {"kernel", "bulk", "gather", "gather-held"}


def test_chunks_lie_in_dram_by_default_and_cross_the_link_whole(kv):
    outcome = kv("--tokens 1100 --chunk-tokens 256 --engine gather --pipeline-depth 2 --total-buffer-size 36M", BRIEF)
    points = outcome.verified_points()
    assert [(point["op"], point["target_seg"], point["chunk_tokens"]) for point in points] == [
        ("write", "dram", 256),
        ("read", "dram", 256),
    ]
    for point in points:  # four full chunks and a part of one, of which neighbours share a copy
        assert point["batch"] == 69 * LAYERS
        assert 3 <= point["batch"] - point["traits"]["merged_blocks"] <= 5
        assert point["new_request_ms"] == pytest.approx(point["request_latency_ms"] + point["request_prepare_ms"])
    assert "merged with a neighbour" in outcome.stdout


def test_a_pool_that_one_transfer_fills_gives_gather_no_neighbours(kv):
    options = "--tokens 512 --op-type write --engine gather --cache hot"
    (point,) = kv(options, OVER_PCIE, BRIEF).verified_points()
    assert point["traits"]["merged_blocks"] == 0


def test_one_set_up_serves_requests_of_several_lengths(kv):
    load = "--tokens 16,100,300 --rate 2000 --num-iter 12 --pipeline-depth 3 --measure-time 0.005s"
    points = kv(load, "--chunk-tokens 32 --op-type write --engine kernel,gather,gather-held --total-buffer-size 10M")
    assert [point["stream"]["requests"] > 0 for point in points.verified_points()] == [True] * 3


@pytest.mark.parametrize("kv", ["fake"], indirect=True)
def test_the_engine_and_its_sms_are_chosen_by_what_they_leave_the_gemm(kv):
    options = "--tokens 800 --op-type write --beside decode --total-buffer-size 12M"
    outcome = kv(options, OVER_PCIE, BRIEF, program=[sys.executable, "-c", WITH_A_STAND_IN_GEMM])
    (point,) = outcome.verified_points()
    trials = point["beside"]["trials"]
    tried = {(trial["max_sms"], bool(trial["pace_gb_s"])) for trial in trials}
    assert tried == {(None, False), (2, False), (4, False), (4, True), (6, True)}
    assert [(trial["engine"], trial["max_sms"]) for trial in trials if trial["is_chosen"]] == [("kernel", 6)]
    assert (point["max_sms"], point["traits"]["max_sms"]) == (None, 6)
    assert "chose kernel on 6 SMs" in outcome.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--chunk-tokens 24", "no multiple of the page size, 16"),
        ("--chunk-tokens 32 --layout strided", "drop --layout"),
    ],
)
def test_chunks_that_cannot_be_made_are_refused(cli, options, cause):
    assert cause in cli("kv --bytes-per-token 1K", options).error

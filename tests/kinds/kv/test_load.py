import json

import pytest

from tests.fixtures.harness import ROOT
from xferbench.present.plot.draw import render_plot
from xferbench.results import store

TINY = (
    "kv --bytes-per-token 1K --total-buffer-size 2M --measure-time 4ms --initiator-seg-type dram --target-seg-type dram"
)


@pytest.mark.long
def test_rates_sweep_and_an_overload_is_cut_short_and_named(cli, plugins):
    # This engine holds every transfer back for 50 ms.
    outcome = cli(
        TINY, "--backend faulty --engine late --op-type write --tokens 64 --rate 2,1e6", "--duration 1", env=plugins
    )
    calm, overloaded = (point["stream"] for point in outcome.verified_points())
    assert (calm["requests"], calm["offered_per_s"], calm["latency_ms"]["p99"]) == (2, 2, None)
    assert calm["latency_ms"]["mean"] >= 50
    assert overloaded["saturated"]
    assert max(overloaded["completed_per_s"], overloaded["capacity_per_s"]) <= 20
    assert 3 <= overloaded["requests"] <= 60
    assert overloaded["latency_ms"]["max"] >= 49 * overloaded["requests"]
    assert "GROWS" in outcome.stdout
    assert "queue starts to grow at about" in outcome.stdout
    assert "adds to the time to first token" in outcome.stdout
    plot = render_plot([store.load(outcome.output)], "svg")
    assert b"Added to time to first token, p50" in plot
    assert b"Bandwidth" not in plot


def test_mixed_lengths_verify_on_one_sided_and_two_sided_backends(cli):
    load = "--tokens 20,300 --rate 2000 --num-iter 100 --prefill-tp 1 --decode-tp 2 --pipeline-depth 3"
    points = cli(TINY, "--backend shm,tcp", load).verified_points()
    assert [(point["backend"], point["op"], point["tokens"]) for point in points] == [
        (backend, op, 300) for backend in ("shm", "tcp") for op in ("write", "read")
    ]
    assert all(point["arrivals"] == "Poisson arrivals of 20 or 300 tokens" for point in points)
    assert all(0 < point["stream"]["latency_ms"]["p50"] <= point["stream"]["latency_ms"]["max"] for point in points)


@pytest.mark.long
def test_a_search_ends_in_a_decision(cli):
    search = "--backend shm --op-type write --tokens 64,256 --num-iter 100 --repeats 2 --max-p99-ms"
    outcome = cli(TINY, search, "1e-6")
    assert "No choice kept p99 within 1e-06 ms" in outcome.stdout
    # These requests take milliseconds, so that waiting for a busy core does not saturate every rate.
    outcome = cli(TINY, search, "60000 --repeats 1 --tokens 32k --total-buffer-size 128M")
    (point,) = outcome.verified_points()
    assert point["stream"]["requests"] == 100 and not point["stream"]["saturated"]
    assert f"at {point['stream']['offered_per_s']:g} requests/s." in outcome.stdout


def test_a_row_of_eight_ranks_multiplies_out_within_120_columns(cli):
    lines = cli(TINY, "--backend shm,tcp --prefill-tp 8 --tokens 64 --num-iter 2 --no-ceiling").stdout.splitlines()
    header = next(number for number, line in enumerate(lines) if "MB/request" in line)
    assert max(len(line) for line in lines[header : lines.index("", header)]) <= 120
    size_mb, time_ms, _, _, _, gb_s = map(float, lines[header + 1].split()[3:9])
    assert size_mb == pytest.approx(64 * 1024 / 1e6, rel=0.01) and size_mb / time_ms == pytest.approx(gb_s, rel=0.02)


def test_a_block_that_only_short_requests_lose_fails_the_run(cli, plugins):
    outcome = cli(TINY, "--backend faulty --engine short --tokens 48,160 --rate 1000 --num-iter 4", env=plugins)
    assert outcome.status == 1
    assert "data check failed after the stream of requests" in outcome.error


@pytest.mark.long
def test_a_pause_longer_than_the_timeout_is_no_stall(cli):
    rows = [{"timestamp": ms, "input_length": tokens} for ms, tokens in ((0, 100), (0, 17), (3200, 33))]
    (cli.folder / "pause.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (point,) = cli(TINY, "--backend tcp --op-type write --trace pause.jsonl --timeout 2").verified_points()
    assert (point["arrivals"], point["tokens"], point["stream"]["requests"]) == ("trace pause.jsonl", 100, 3)


@pytest.mark.long
@pytest.mark.netns
def test_requests_stream_across_hosts(cli, two_hosts):
    near, far = two_hosts
    config = json.loads((ROOT / "examples/llama-3.1-70b/config.json").read_text()) | {"num_hidden_layers": 2}
    (cli.folder / "small.json").write_text(json.dumps(config))
    secret = {"XFERBENCH_TOKEN": "a secret for two", "UCX_TLS": "tcp"}
    cli.target(listen="0.0.0.0:5555", prefix=far.prefix, env=secret)
    command = TINY.replace("--bytes-per-token 1K", "--model small.json")
    load = f"--target {far.ip}:5555 --backend tcp,torch,nixl --tokens 16,100 --rate 200 --num-iter 20"
    points = cli(command, load, prefix=near.prefix, env=secret).verified_points()
    assert len(points) == 6
    assert all(point["crosses_network"] and point["stream"]["requests"] >= 3 for point in points)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rate 0", "--rate: must be above 0"),
        ("--rate 1e-320", "--rate: must be at least 1e-09"),
        ("--rate 5 --requests 2", "drop --requests"),
        ("--max-p99-ms 5 --num-iter 99", "needs at least 100 requests"),
        ("--rate 5 --trace-time-unit s", "goes with --trace"),
        ("--trace absent.csv", "cannot read trace absent.csv"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(cli, options, cause):
    outcome = cli(TINY, options)
    assert outcome.status == 2
    assert cause in outcome.error

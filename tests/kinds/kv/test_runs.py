import csv
import json

import pytest

from tests.fixtures.harness import ROOT
from xferbench.present.plot.series import arrange
from xferbench.results import store

LLAMA = ROOT / "examples/llama-3.1-70b"
QUICK = "--op-type write --cache hot --num-iter 2 --warmup-iter 1 --no-ceiling"


@pytest.fixture
def tiny(tmp_path):
    """Four layers of 64 bytes a token."""
    config = {"n_layer": 4, "n_head": 2, "n_embd": 16, "torch_dtype": "float16"}
    (tmp_path / "tiny.json").write_text(json.dumps(config))
    return "kv --model tiny.json"


def test_plan_prints_the_shape_and_measures_nothing(cli):
    one = cli.start("kv --plan --tp 8 --format json --model", LLAMA)
    several = cli.start("kv --plan --tp 8 --page_size 16,32 --format csv --model", LLAMA / "config.json")
    plan = json.loads(one.finish().stdout)
    assert (plan["block_bytes"], plan["batch"], plan["total_bytes"]) == (8192, 5040, 8192 * 5040)
    assert [row["batch"] for row in csv.DictReader(several.finish().stdout.splitlines())] == ["5040", "2560"]
    assert not (cli.folder / "results").exists()


def test_pages_and_one_piece_go_through_the_same_backend(cli, tiny, plugins):
    # This engine holds every transfer back for 50 ms, which the ceiling's plain copy would not.
    outcome = cli(
        tiny, "--backend faulty --engine late --tokens 1000 --requests 2 --page-size 256,512 --repeats 2",
        QUICK.replace("--no-ceiling", ""), env=plugins,
    )  # fmt: skip
    points = outcome.verified_points()
    assert [(p["block_bytes"], p["batch"], p["layout"]) for p in points] == [
        (16384, 32, "scattered"),
        (32768, 16, "scattered"),
    ]
    for point in points:
        assert point["bytes"] == 4 * point["total_bytes"] == 4 * 524288
        assert point["ms_per_request"] == pytest.approx(1e3 * point["seconds"] / 4 / 2)
        assert point["one_piece_path"] == "late"
        one_piece_gb_s = point["one_piece_gb_s"] or point["bandwidth_gb_s"]  # they tie, so either may win
        assert point["bandwidth_gb_s"] * 0.999 <= one_piece_gb_s <= 524288 / 0.05 / 1e9 < point["ceiling_gb_s"]
    assert "ms/request" in outcome.stdout
    assert outcome.result["command"][:2] == ["xferbench", "kv"]
    assert arrange([store.load(outcome.output)]).axis.title == "page"


def test_400000_scattered_blocks_verify_against_a_separate_target(cli, tiny):
    target = cli.target("--once")
    (point,) = cli(tiny, "--tokens 100000 --page-size 1 --target", target.address, QUICK).verified_points()
    assert (point["batch"], point["layout"]) == (400_000, "scattered")
    assert point["one_piece_path"]


def test_with_gpus_the_cache_is_in_vram(cli, tiny, fake_gpu):
    (point,) = cli(tiny, QUICK, env=fake_gpu).verified_points()
    assert (point["backend"], point["initiator_seg"], point["target_seg"]) == ("cuda-ipc", "vram", "vram")


def test_what_does_not_fit_is_refused_in_the_commands_own_terms(cli):
    too_large = cli.start("kv --tokens 100000000 --page-size 10000 --model", LLAMA)
    too_many = cli.start("kv --tokens 100000 --page-size 1 --model", LLAMA)
    for outcome, message in [(too_large.finish(), "lower --tokens"), (too_many.finish(), "raise --page-size")]:
        assert outcome.status == 2
        assert message in outcome.error


def test_the_model_is_never_overwritten(cli, tiny):
    assert "would overwrite" in cli(tiny, "-o tiny.json").error
    assert "n_layer" in (cli.folder / "tiny.json").read_text()

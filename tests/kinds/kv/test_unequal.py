import json

import numpy as np
import pytest

from xferbench.control import messages as wire
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.planner import read_kv_transfers
from xferbench.kinds.kv.study import KvStudy
from xferbench.measure.initiator import run_study
from xferbench.memory.region import GUARD_BYTES
from xferbench.results.host import describe_host
from xferbench.results.kinds import Invocation
from xferbench.sweep.area import Area
from xferbench.sweep.layout import blocks_of

LAYERS, PAGES, PAGE_SIZE = 2, 3, 4
GQA = {"n_layer": LAYERS, "n_head": 16, "n_kv_heads": 8, "head_dim": 8, "dtype": "bfloat16"}
MLA = {"n_layer": LAYERS, "n_head": 16, "kv_lora_rank": 12, "qk_rope_head_dim": 4, "dtype": "bfloat16"}
MLA |= {"model_type": "deepseek_v3"}
HYBRID = GQA | {
    "model_type": "qwen3_next", "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4,
}  # fmt: skip
QUICK = "--cache hot --hot-slots 2 --num-iter 3 --warmup-iter 1"


@pytest.fixture
def study_of(tmp_path):
    def study_of(config, **options):
        (tmp_path / "m.json").write_text(json.dumps(config))
        given = KvOptions(model=tmp_path / "m.json", cache="hot", **options)
        return KvStudy(given, read_kv_transfers(given, print))

    return study_of


def shard(cache, rank, ranks, order):
    """A rank's pages, cut from the whole cache of (page, token, head, byte) as tensor parallelism cuts it."""
    repeated = np.repeat(cache, max(1, ranks // cache.shape[2]), axis=2)
    own = np.split(repeated, ranks, axis=2)[rank]
    return (own.transpose(0, 2, 1, 3) if order == "hnd" else own).reshape(len(cache), -1)


def page_starts(area, role, page_bytes):
    """A rank's block table, from the same pool holding whole pages."""
    whole = Area(page_bytes, LAYERS * PAGES, area.layout, seed=area.seed, layers=area.layers)
    return blocks_of(whole, role).local[0].tolist()


@pytest.mark.parametrize(("prefill", "decode"), [(1, 4), (4, 1), (2, 16), (8, 8), (16, 2)])
@pytest.mark.parametrize(("config", "heads"), [(GQA, 8), (MLA, 1)], ids=["gqa", "mla"])
def test_each_decode_rank_ends_up_with_its_slice_of_real_arrays(study_of, config, heads, prefill, decode):
    cache = np.random.default_rng(1).integers(1, 256, (LAYERS * PAGES, PAGE_SIZE, heads, 32), np.uint8)
    study = study_of(
        config, prefill_tp=prefill, decode_tp=decode, kv_layout="hnd,nhd", tokens=PAGES * PAGE_SIZE,
        page_size=PAGE_SIZE, layout="scattered,contiguous,strided", backend="shm", initiator_seg_type="dram",
    )  # fmt: skip
    cases = study.cases((describe_host("initiator"),) * 2)
    assert len(cases) == 2 * 3 * 2
    for case in cases:
        order, lanes, is_write = case.kv_transfer.plan.kv_layout, case.lanes(), case.op == "write"
        roles, area = ("initiator", "target") if is_write else ("target", "initiator"), lanes[0].area

        def memories(ranks, role, order=order, area=area):
            memory = np.zeros((ranks, area.end + GUARD_BYTES), np.uint8)
            for rank in range(ranks):
                pages = shard(cache, rank, ranks, order)
                for start, page in zip(page_starts(area, role, pages.shape[1]), pages, strict=True):
                    memory[rank, start : start + len(page)] = page
            return memory

        sources, wanted = memories(prefill, roles[0]), memories(decode, roles[1])
        received, moved_bytes = np.zeros_like(wanted), 0
        for lane in lanes:
            flow, blocks = case.flows[lane.connection], blocks_of(lane.area, roles[0])
            sender, receiver = (flow.initiator_device, flow.target_device)[:: 1 if is_write else -1]
            for source, destination in zip(blocks.local[0].tolist(), blocks.remote[0].tolist(), strict=True):
                size = blocks.block_bytes
                received[receiver, destination : destination + size] = sources[sender, source : source + size]
                moved_bytes += size
        assert (received == wanted).all()
        assert moved_bytes == np.count_nonzero(wanted) == case.kv_transfer.plan.request_bytes
        is_sliced = heads > 1 and prefill != decode
        assert area.batch == LAYERS * PAGES * (PAGE_SIZE if is_sliced and order == "nhd" else 1)


def test_copies_of_a_latent_are_taken_from_different_prefill_ranks(study_of):
    (case,) = study_of(MLA, prefill_tp=2, decode_tp=4, op_type="write").cases((describe_host("initiator"),) * 2)
    assert [(pair.prefill_rank, pair.decode_rank) for pair in case.pairs] == [(0, 0), (0, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize(("backend", "sides"), [("shm", "--prefill-tp 1,4 --decode-tp 2"), ("tcp", "--tp 2")])
def test_slices_and_states_of_several_sizes_move_and_verify(cli, backend, sides):
    (cli.folder / "m.json").write_text(json.dumps(HYBRID))
    outcome = cli("kv --model m.json --tokens 32 --kv-layout nhd --pipeline-depth 2 --backend", backend, sides, QUICK)
    for point in outcome.verified_points():
        # K and V, the convolution's 64 channels, and the matrices.
        assert point["request_bytes"] == 32 * 8 * 32 + 64 * 3 * 2 + 4 * 64 * 2 == 2 * point["total_bytes"]
        assert point["bytes"] == 3 * point["request_bytes" if point["decode_tp"] else "total_bytes"]
        assert point["bytes"] == point["transfers"] * point["total_bytes"]
        assert min(point["request_latency_ms"], point["request_prepare_ms"]) > 0
    assert "latency ms" in outcome.stdout and "prepare ms" in outcome.stdout


@pytest.mark.long
def test_only_engines_that_stay_on_the_gpu_skip_blocks_of_several_sizes(cli, fake_gpu):
    (cli.folder / "m.json").write_text(json.dumps(HYBRID))
    outcome = cli("kv --model m.json --tokens 32 --op-type write --engine copy,kernel,device", QUICK, env=fake_gpu)
    assert [point["status"] for point in outcome.result["points"]] == ["ok", "ok", "skipped"]


def test_blocks_of_several_sizes_keep_their_own_file_queues(study_of, tmp_path):
    study = study_of(HYBRID, prefill_tp=2, kv_layout="nhd", backend="file", filepath=tmp_path, tokens=64, num_iter=2)
    assert [point.verified for point in run_study(study, Invocation()).points] == [True, True]


@pytest.mark.parametrize(("order", "op"), [("hnd", "write"), ("nhd", "read")])
def test_a_swapped_head_fails_the_run(study_of, monkeypatch, order, op):
    from xferbench.measure.side import Side

    def with_the_neighbours_head(side, *arguments, honest=Side.jobs):
        """Decode rank 1 of 8 gets head 0 in place of head 1, in one piece alone."""
        jobs = honest(side, *arguments)
        if len(jobs) > 1 and (blocks := (job := jobs[1][0]).blocks).batch > 1:
            local, remote = blocks.local.copy(), blocks.remote.copy()
            (local if op == "write" else remote)[0, -1] -= np.uint64(blocks.block_bytes)
            jobs[1] = [type(job)(op, type(blocks)(blocks.block_bytes, local, remote), job.depth, job.lane, job.engine)]
        return jobs

    monkeypatch.setattr(Side, "jobs", with_the_neighbours_head)
    study = study_of(GQA, decode_tp=8, kv_layout=order, op_type=op, backend="shm", tokens=16, num_iter=1, warmup_iter=0)
    result = run_study(study, Invocation())
    assert result.status == "failed"
    assert f"wrong data in block {1 if order == 'hnd' else 31} " in result.error


def test_unequal_device_counts_share_one_cache(cli):
    (cli.folder / "m.json").write_text(json.dumps(GQA))
    sides = "--tp 2 --scheme tp --num-initiator-dev 2 --num-target-dev 4"
    write, read = cli("kv --model m.json --tokens 64 --no-ceiling", sides, QUICK).verified_points()
    assert [(point["prefill_tp"], point["decode_tp"]) for point in (write, read)] == [(2, 4), (4, 2)]
    for point in (write, read):
        assert point["bytes"] == 3 * point["request_bytes"] == 3 * LAYERS * 64 * 8 * 32
        assert point["ms_per_request"] == pytest.approx(1e3 * point["seconds"] / 3)


@pytest.mark.parametrize("cut", [[64, 33, 1], [64, 0, 3], [256, 0, 4]])
def test_an_area_whose_blocks_leave_their_pages_is_refused(cut):
    with pytest.raises(wire.BadMessage, match="do not fit its pages"):
        wire.decode(wire.encode([32, 4, "scattered", 1, 0, 0, [[64, 0, 1], cut]]), Area)

import gzip
import tracemalloc

import pytest

from xferbench.errors import UsageError
from xferbench.kinds.kv.load import traced_demand
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.planner import plan_kv
from xferbench.kinds.kv.trace import read_trace

MOONCAKE = (
    '{"timestamp": 1000, "input_length": 40, "output_length": 5, "hash_ids": [0]}\n'
    '{"timestamp": 1250, "input_length": 700, "output_length": 9, "hash_ids": [0, 1]}\n'
    '{"timestamp": 3000, "input_length": 16, "output_length": 1, "hash_ids": []}\n'
)
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2030-01-31 23:59:59.5000000,40,5\n2030-01-31 23:59:59.7500000,700,9\n2030-02-01 00:00:01.5000000,16,1\n"
)


def read(folder, content, unit=None, warn=lambda _: None):
    (path := folder / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(str(path), unit, warn)


@pytest.mark.parametrize(
    "content",
    [
        MOONCAKE,
        MOONCAKE.replace("\n", "\r\n\r\n").encode("utf-16"),
        "".join(reversed(MOONCAKE.splitlines(keepends=True))),
        "timestamp,input_length\n1000,40\n1250,700.0\n2000,0\n3000,16",
        AZURE,
        AZURE.replace("0000,", "0+00:00,"),
        AZURE.lower().encode("utf-8-sig"),
        "Our requests;;\n\n" + AZURE.replace(",", ";").replace(".", ",") + ";;\n",
        AZURE.replace(",", "\t"),
        gzip.compress(AZURE.encode("utf-8-sig"), mtime=0),
        "".join(
            f'{{"chat_id": 1, "parent_chat_id": -1, "timestamp": {seconds}, "input_length": {tokens}}}\n'
            for seconds, tokens in ((1, 40), (1.25, 700), (3, 16))
        ),
        "Timestamp,Model,Request tokens,Total tokens\n5,a,40,41\n5.25,a,700,701\n7,b,16,17\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,40,1\n0.25,700,1\n2.0,16,1\n",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    trace = read(tmp_path, content)
    assert (trace.seconds.tolist(), trace.tokens.tolist()) == ([0, 0.25, 2], [40, 700, 16])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no requests"),
        ("when,size\n1,2\n", "expected Mooncake's JSON Lines"),
        (MOONCAKE[:-9], "line 3: each line must be one object"),
        (MOONCAKE.replace("700", "-7"), "line 2: a prompt has from 0"),
        (MOONCAKE.replace("input_length", "prompt"), "missing required field `input_length`"),
        (MOONCAKE.splitlines()[0], "all its requests come at the same time"),
        ("timestamp,input_length\n0,5\n1e308,5\n", "line 3: the time 1e.308 has no known unit"),
        ("arrived_at,num_prefill_tokens\n0,5\n1e308,5\n", "line 3: 1e.308 is no time"),
        (MOONCAKE.replace("1250", "1000.25"), "line 2: the time 1000.25 has no known unit; give --trace-time-unit"),
        ("timestamp,input_length\n1800000000,5\n1800000001,5\n", "no known unit"),
        ("TIMESTAMP,ContextTokens\n1,5\n2,5\n", "no known unit"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-9], "cannot read trace"),
        ("timestamp,input_length\n0,5\nnan,5\n", "line 3: nan is no time"),
        ("arrived_at,num_prefill_tokens\n0,5\n1e-310,5\n", "all its requests come at the same time"),
        ("timestamp;input_length\n250;5\n2.000;5\n", "line 3: the point in '2.000' may separate thousands"),
        (AZURE.replace("2030-01-31 23:59:59.7500000", "59:59.8"), "line 3: '59:59.8' is no time"),
        (AZURE.replace(",700,", ",7.000,"), "'7.000' is no count of tokens"),
        (AZURE.replace(",700,", ",7,000,"), "line 3: it has 4 cells"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


def test_a_unit_of_time_is_known_or_given_or_said(tmp_path):
    bare, warnings = "timestamp,input_length\n0,5\n2000,5\n", []
    assert read(tmp_path, MOONCAKE, None, warnings.append).seconds[-1] == 2
    assert read(tmp_path, bare, "us", warnings.append).seconds[-1] == 0.002
    assert not warnings
    assert read(tmp_path, bare, None, warnings.append).seconds[-1] == 2
    assert "read as milliseconds" in warnings[0]


def test_a_packed_trace_is_held_to_the_limit_once_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("xferbench.kinds.kv.trace.MAX_TRACE_BYTES", 1024)
    with pytest.raises(UsageError, match="over the limit of 1 KiB"):
        read(tmp_path, gzip.compress(MOONCAKE.encode() * 100))


def test_a_trace_is_replayed_in_its_own_time_or_stretched_to_a_rate(tmp_path):
    trace = read(tmp_path, MOONCAKE)
    start = traced_demand(trace, None, KvOptions(model="any", duration=1, tokens=100))
    assert (start.due_s.tolist(), start.tokens.tolist(), start.per_s) == ([0, 0.25], [40, 100], 1)
    faster = traced_demand(trace, 10, KvOptions(model="any"))
    assert (faster.due_s.tolist(), faster.per_s) == (pytest.approx([0, 0.025, 0.2]), 10)


@pytest.mark.long
def test_a_million_requests_take_memory_in_proportion_to_the_file(tmp_path, monkeypatch):
    content = "".join(f'{{"timestamp": {n}, "input_length": {1 + n % 9000}}}\n' for n in range(1_000_000)).encode()
    monkeypatch.setattr("xferbench.kinds.kv.trace.MAX_TRACE_BYTES", len(content))
    tracemalloc.start()
    trace = read(tmp_path, content)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(trace.tokens), trace.per_s) == (1_000_000, pytest.approx(1000))
    assert peak_bytes < 5 * len(content)


def test_a_plan_counts_every_request_of_a_trace_alike(tmp_path):
    lengths = [160] * 1000 + [16000] * 500
    rows = "".join(f"{second},{tokens}\n" for second, tokens in enumerate(lengths))
    (path := tmp_path / "trace.csv").write_text(f"arrived_at,num_prefill_tokens\n{rows}")
    (plan,) = plan_kv(KvOptions(bytes_per_token=1000, trace=str(path)))
    assert plan.loads[0].rank_gb_s == pytest.approx(1000 * sum(lengths) / len(lengths) / 1e9)

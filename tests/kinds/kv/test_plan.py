import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xferbench.errors import UsageError
from xferbench.kinds.kv.options import KvOptions
from xferbench.kinds.kv.paged_cache import AttentionSpan
from xferbench.kinds.kv.planner import plan_kv, read_kv_transfers, read_models


def sized(model_type, layers, hidden, heads, kv_heads=None, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": model_type, **sizes, "num_key_value_heads": kv_heads, "torch_dtype": "bfloat16", **others}


LLAMA = sized("llama", 80, 8192, 64, 8)
DEEPSEEK = sized("deepseek_v3", 61, 7168, 128, 128, kv_lora_rank=512, qk_rope_head_dim=64, v_head_dim=128)
FALCON = {"model_type": "falcon", "num_hidden_layers": 32, "hidden_size": 4544, "num_attention_heads": 71}
GEMMA_3 = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
GLM = {"num_layers": 28, "num_attention_heads": 32, "kv_channels": 128, "multi_query_group_num": 2}
ALTERNATING = ["sliding_attention", "full_attention"] * 18


def plans_of(**options):
    return [transfer.plan for transfer in read_kv_transfers(KvOptions(**options), lambda _: None)]


@pytest.fixture
def plan(tmp_path):
    def plan(config, **options):
        (tmp_path / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        (only,) = plans_of(model=tmp_path, **options)
        assert only.total_bytes == only.block_bytes * only.batch
        return only.block_bytes, only.batch

    return plan


@pytest.mark.parametrize(
    ("config", "options", "shape"),
    [
        (LLAMA, {"tp": 8}, (8192, 5040)),
        (LLAMA, {"tp": 32}, (8192, 5040)),
        (LLAMA, {"tp": 8, "pp": 3, "requests": 2}, (8192, 63 * 27 * 2)),
        (LLAMA, {"tp": 2, "kv_dtype": "FP8_e4m3", "page_size": 100, "isl": 101}, (100 * 4 * 256, 2 * 80)),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, {"tp": 8}, (4096, 5040)),
        (DEEPSEEK | {"quantization_config": {"quant_method": "fp8"}}, {}, (18432, 3843)),
        (DEEPSEEK, {"tp": 8}, (18432, 3843)),
        (sized("llama", 32, 4096, 32, torch_dtype=None, dtype="float32"), {}, (16 * 32 * 256 * 2, 63 * 32)),
        (LLAMA | {"torch_dtype": None}, {"tp": 8, "tokens": "8K", "kv_dtype": "auto"}, (8192, 512 * 80)),
        (sized("qwen3", 64, 5120, 64, 8, head_dim=128), {}, (65536, 63 * 64)),
    ],
)
def test_a_block_is_a_page_of_one_layer_on_one_rank(plan, config, options, shape):
    assert plan(config, **options) == shape


@pytest.mark.parametrize(
    ("config", "layers", "kv_heads", "head_size"),
    [
        ({"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}, 12, 12, 64),
        ({"model_type": "gpt_bigcode", "n_layer": 40, "n_head": 48, "n_embd": 6144}, 40, 1, 128),
        (FALCON | {"multi_query": True, "num_kv_heads": 71}, 32, 1, 64),
        (FALCON | {"multi_query": False}, 32, 71, 64),
        (sized("falcon", 60, 8192, 128, num_kv_heads=8, multi_query=True, new_decoder_architecture=True), 60, 8, 64),
        ({"model_type": "RefinedWeb", "n_layer": 60, "n_head": 128, "n_head_kv": 8, "hidden_size": 8192}, 60, 8, 64),
        (GLM | {"multi_query_attention": True}, 28, 2, 128),
        (GLM | {"multi_query_attention": False}, 28, 32, 128),
        ({"n_layers": 40, "n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, 40, 8, 128),
        ({"text_config": LLAMA, "vision_config": {"num_hidden_layers": 2}}, 80, 8, 128),
        ({"thinker_config": {"text_config": LLAMA}}, 80, 8, 128),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 32, 32, 128),
        ({"model_type": "gemma3", "text_config": GEMMA_3}, 34, 4, 256),
    ],
)
def test_older_key_names_and_nested_configs(plan, config, layers, kv_heads, head_size):
    assert plan(config, tokens=1, page_size=1, kv_dtype="fp8") == (2 * kv_heads * head_size, layers)


@pytest.mark.parametrize(
    ("config", "batch"),
    [
        (sized("mistral", 32, 4096, 32, 8, sliding_window=4096), 32 * 256),
        (sized("mistral", 32, 4096, 32, 8, sliding_window=None), 32 * 625),
        (sized("mixtral", 32, 4096, 32, 8), 32 * 625),
        (sized("qwen2", 28, 3584, 28, 4, sliding_window=4096, use_sliding_window=False), 28 * 625),
        (sized("qwen2", 30, 3584, 28, 4, sliding_window=4096, use_sliding_window=True), 28 * 625 + 2 * 256),
        (sized("gemma2", 42, 3584, 16, 8, sliding_window=4096), 21 * 625 + 21 * 256),
        ({"torch_dtype": "bfloat16", "text_config": GEMMA_3}, 5 * 625 + 29 * 64),
        (sized("gpt_oss", 36, 2880, 64, 8, sliding_window=128, layer_types=ALTERNATING), 18 * 625 + 18 * 8),
        (sized("exaone4", 8, 512, 4, sliding_window=4096, sliding_window_pattern="LLLG"), 2 * 625 + 6 * 256),
        (sized("llama4_text", 48, 5120, 40, 8, no_rope_layers=[]), 12 * 625 + 36 * 113),
    ],
)
def test_windows_and_chunks_keep_fewer_of_10000_tokens(plan, config, batch):
    assert plan(config, tokens=10_000)[1] == batch


def test_the_fullest_stage_is_the_one_with_most_pages(plan):
    kinds = ["sliding_attention"] * 3 + ["full_attention"] * 2
    assert plan(sized("new", 5, 64, 1, sliding_window=16, layer_types=kinds), tokens=160, pp=2)[1] == 20


@given(st.sampled_from(["sliding", "chunked"]), st.integers(1, 50), st.integers(1, 200), st.integers(1, 20))
def test_pages_are_those_that_the_last_token_attends_to(kind, reach, tokens, page_size):
    last = tokens - 1
    seen = [t for t in range(tokens) if (last - t < reach if kind == "sliding" else t // reach == last // reach)]
    assert AttentionSpan(kind, reach).pages(tokens, page_size) == len({token // page_size for token in seen})


def test_a_window_on_unknown_layers_is_refused_once_it_matters(plan):
    config = sized("new", 4, 64, 1, sliding_window=512)
    assert plan(config, tokens=512)[1] == 4 * 32
    with pytest.raises(UsageError, match="sliding window of 512 tokens, but does not say which layers"):
        plan(config, tokens=513)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (sized("jamba", 32, 4096, 32, 8, mamba_d_state=16), {}, "jamba is not supported: it is a hybrid"),
        (sized("qwen3_next", 48, 2048, 16, 2, full_attention_interval=4), {}, "linear_num_key_heads is missing"),
        (sized("new", 1, 64, 1, layer_types=["linear_attention"]), {}, "'linear_attention' layers"),
        (DEEPSEEK | {"index_head_dim": 128}, {}, r"second cache \(index_head_dim\)"),
        ({"text_config": LLAMA | {"cross_attention_layers": [3]}}, {}, "cross-attention"),
        (LLAMA | {"num_kv_shared_layers": 10}, {}, "share their cache"),
        (LLAMA | {"architectures": ["BertForMaskedLM"]}, {}, "keeps no KV cache"),
        ({"text_config": sized("new", 1, 64, 1)}, {}, "num_key_value_heads is missing"),
        (LLAMA | {"num_hidden_layers": None}, {}, "num_hidden_layers is missing"),
        (LLAMA | {"num_hidden_layers": None, "layer_types": ALTERNATING}, {}, "num_hidden_layers is missing"),
        (LLAMA | {"num_hidden_layers": 0}, {}, "num_hidden_layers: must be from 1 to 4096"),
        (LLAMA | {"num_hidden_layers": True}, {}, "is not a whole number"),
        (LLAMA | {"num_key_value_heads": [8, 4]}, {}, "must be a single value"),
        (LLAMA | {"num_key_value_heads": 7}, {}, "7 KV heads do not divide 64"),
        (LLAMA | {"hidden_size": 100}, {}, "head_dim is missing"),
        (LLAMA | {"layer_types": ["full_attention"]}, {}, "each of the 80 layers"),
        (sized("gemma4_text", 1, 64, 1, per_layer_config={"0": {"skip": ["attention"]}}), {}, "layer 0 its own 'skip'"),
        (sized("gemma4_text", 1, 64, 1, per_layer_config={"1": {"head_dim": 8}}), {}, "'1' is not one of the 1 layers"),
        (sized("new", 1, 64, 1, per_layer_config={"0": {"head_dim": 8}}), {}, "may differ in size .per_layer_config"),
        (sized("new", 1, 64, 1, kv_fold=2), {}, "'kv_fold' may bear on the cache.*--bytes-per-token"),
        (sized("new", 1, 64, 1, attention_window=9), {}, "'attention_window' may bear on the cache"),
        (sized("new", 1, 64, 1, sparse_attention_config={"a": 1}), {}, "second cache"),
        (sized("minimax_m2", 2, 64, 1, attn_type_list=[0, 1]), {}, "only 1, full attention"),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": "fp3"}}, {}, "'fp3' is not understood; give --kv-dtype"),
        (LLAMA | {"sliding_window": [1, 2, 3]}, {}, "divides the 80 layers"),
        (DEEPSEEK, {"kv_dtype": "nvfp4"}, "layout for a latent is not known"),
        (LLAMA, {"decode_tp": 3}, "--decode-tp 3 neither divides"),
        (LLAMA, {"tp": 3}, "--tp 3 neither divides"),
        (LLAMA, {"pp": 81}, "--pp 81 is more than"),
        (LLAMA, {"tokens": 1 << 30, "requests": 1 << 30}, "over the limit of 1 PiB"),
        (LLAMA, {"access_pattern": "block"}, "go with kvbench's model YAML"),
        (b"", {}, "is empty"),
        (b"[1]", {}, "does not hold keys"),
        (b'{"a": 1,}', {}, "not valid JSON.*line 1"),
        (b"[" * 5000, {}, "nested too deeply"),
        (b'{"text_config":' * 9 + b"{}" + b"}" * 9, {}, "nested more than 4 deep"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(plan, config, options, message):
    with pytest.raises(UsageError, match=message):
        plan(config, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_otherwise_reads_the_same(plan, encoding):
    config = {key.upper(): value for key, value in LLAMA.items()} | {"NUM_HIDDEN_LAYERS": 80.0, "HIDDEN_SIZE": "8192"}
    assert plan(json.dumps(config, indent=1).replace("\n", "\r\n").encode(encoding), tp=8) == (8192, 5040)


def test_a_config_of_several_megabytes_reads(plan):
    modules = [f"model.layers.{number // 1000}.mlp.experts.{number % 1000}.gate_proj" for number in range(80_000)]
    assert plan(LLAMA | {"quantization_config": {"ignore": modules}}, tp=8) == (8192, 5040)


def test_a_model_in_the_hubs_cache_is_named_after_its_repository(tmp_path):
    folder = tmp_path / "models--owner--Some-7B/snapshots/0abc"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(LLAMA))
    assert plans_of(model=folder)[0].model == "Some-7B"


def llama_yaml(size, layers, heads):
    return {"model_name": f"LLAMA3.1_{size}", "num_layers": layers, "num_query_heads_with_mha": heads,
            "gqa_num_queries_in_group": heads // 8, "query_head_dimension": 128}  # fmt: skip


R1 = {"model_name": "DEEPSEEK_R1", "num_layers": 61, "rope_mla_dimension": 64, "mla_latent_vector_dimension": 512}
QWEN = {"model_name": "QWEN3_235B_A22B", "num_layers": 94, "num_kv_heads": 4, "query_head_dimension": 128}
GPT_OSS = {"model_name": "GPT_OSS_120B", "num_layers": 36, "num_kv_heads": 8, "query_head_dimension": 64}


@pytest.fixture
def yaml_pair(tmp_path):
    def write(model, config):
        (tmp_path / "model.yaml").write_text("".join(f"{key}: {value!r}\n" for key, value in model.items()))
        (tmp_path / "run.yaml").write_bytes(config.encode())
        return {"model": tmp_path / "model.yaml", "model_config": tmp_path / "run.yaml"}

    return write


@pytest.mark.parametrize(
    ("model", "access", "tp", "pp", "shape"),
    [
        (llama_yaml("8B", 32, 32), "block", 1, 1, (1048576, 625)),
        (llama_yaml("70B", 80, 64), "layer", 8, 4, (4096, 400000)),
        (R1, "block", 1, 16, (36864, 9532)),
        (R1, "block", 8, 8, (9216, 38125)),
        (QWEN, "block", 8, 8, (24064, 40000)),
        (GPT_OSS, "layer", 1, 1, (16384, 22500)),
    ],
)
def test_kvbenchs_own_numbers(yaml_pair, model, access, tp, pp, shape):
    config = (
        f"strategy:\n  tp_size: {tp}\n  pp_size: {pp}\nruntime:\n  isl: 1000\n  num_requests: 10\n"
        f"system:\n  page_size: 16\n  access_pattern: {access}\n"
    )
    overrides = {"tp": tp, "pp": pp, "isl": 1000, "num_requests": 10, "page_size": 16, "access_pattern": access}
    for text, options in [
        (config, {}),
        ("\ufeff# saved on Windows\r\n" + config.upper().replace("\n  ", "\r\n\t"), {}),
        ("strategy:\n  tp_size: 2\nruntime:\n  isl: 5\n", overrides),
    ]:
        (plan,) = plans_of(**yaml_pair(model, text), **options)
        assert (plan.block_bytes, plan.batch) == shape


def test_with_kvbenchs_files_one_rank_needs_its_share_of_a_load(yaml_pair):
    config = "strategy:\n  tp_size: 4\n  pp_size: 2\nruntime:\n  isl: 1024\n"
    (plan,) = plan_kv(KvOptions(**yaml_pair(QWEN, config), rate=100))
    assert plan.loads[0].all_ranks_gb_s == pytest.approx(100 * plan.request_bytes / 1e9)
    assert plan.loads[0].rank_gb_s == pytest.approx(plan.loads[0].all_ranks_gb_s / 8, rel=0.01)


def test_kvbench_sizes_gqa_by_the_weights_type_and_mla_by_the_caches(yaml_pair):
    config = "strategy:\n  model_quant_mode: bfloat16\n  kvcache_quant_mode: fp8\n  tp_sise: 8\n"
    assert plans_of(**yaml_pair(R1, config))[0].block_bytes == 576
    assert plans_of(**yaml_pair(QWEN, config))[0].block_bytes == 2048
    misspelt, odd = read_models(KvOptions(**yaml_pair(QWEN, config)))[0].warnings
    assert "did you mean 'tp_size'" in misspelt
    assert "model_quant_mode (bf16)" in odd


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        (R1 | {"model_name": "other"}, "runtime:\n  isl: 1", "holds none of llama3.1"),
        (R1 | {"rope_mla_dimension": "x"}, "runtime:\n  isl: 1", "rope_mla_dimension: 'x' is not a whole number"),
        (R1, "isl: 1", "none of the sections"),
        (R1, "runtime: 5", "runtime must hold keys"),
        (R1, "runtime:\n  isl: [1\n", "not valid YAML.*line 3"),
        (QWEN, "strategy:\n  tp_size: 2000", "no bytes"),
    ],
)
def test_bad_kvbench_files_name_the_cause(yaml_pair, model, config, message):
    with pytest.raises(UsageError, match=message):
        plans_of(**yaml_pair(model, config))
